"""As much of Stripe's API as the connector uses, with its keys and its faults.

Each parameter's name is checked against the SDK's own types. `stripe_account.py` has the state.
"""

import hmac
import json
import re
import sys
import threading
import time
from contextlib import contextmanager
from copy import deepcopy
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from stripe import params

from stripe_account import Account, Rejected, require

VERSION = "2026-12-16.endive"
EVENTS_KEPT = 30 * 86_400
_INNER_PAGE = 10  # of a list inside an object

# The method and path; the SDK's type of its parameters; the method here, and its first arguments.
_ROUTES = [
    ("GET invoices", "InvoiceList", "_list", "invoice"),
    ("GET invoiceitems", "InvoiceItemList", "_list", "invoiceitem"),
    ("GET invoice_payments", "InvoicePaymentList", "_list", "invoice_payment"),
    ("GET credit_notes", "CreditNoteList", "_list", "credit_note"),
    ("GET charges", "ChargeList", "_list", "charge"),
    ("GET refunds", "RefundList", "_list", "refund"),
    ("GET disputes", "DisputeList", "_list", "dispute"),
    ("GET events", "EventList", "_list", "event"),
    ("GET (?:invoices|charges|tax_rates|payment_records)/ID", "InvoiceRetrieve", "_retrieve"),
    ("GET invoices/ID/lines", "InvoiceLineItemList", "_lines"),
    ("GET customers/ID", "CustomerRetrieve", "_customer"),
    ("POST customers/ID", "CustomerUpdate", "_customer"),
    ("GET customers/ID/balance_transactions", "CustomerBalanceTransactionList", "_changes"),
    ("POST customers/ID/balance_transactions", "CustomerBalanceTransactionCreate", "_new_change"),
    ("POST invoices", "InvoiceCreate", "_new_invoice"),
    ("POST invoices/ID", "InvoiceUpdate", "_update"),
    ("DELETE invoices/ID", "InvoiceDelete", "_delete"),
    ("POST invoices/ID/update_lines", "InvoiceUpdateLines", "_update_lines"),
    ("POST invoices/ID/finalize", "InvoiceFinalizeInvoice", "_finalize"),
    ("POST invoices/ID/send", "InvoiceSendInvoice", "_send"),
    ("POST invoices/ID/mark_uncollectible", "InvoiceMarkUncollectible", "_give_up"),
    ("POST invoices/ID/attach_payment", "InvoiceAttachPayment", "_attach_payment"),
    ("POST invoiceitems", "InvoiceItemCreate", "_new_item"),
    ("POST credit_notes", "CreditNoteCreate", "_new_credit_note"),
    ("POST payment_records/report_payment", "PaymentRecordReportPayment", "_new_record"),
]


class Stripe(Account):
    def __init__(self):
        super().__init__()
        self.keys, self.requests, self.lock = {}, [], threading.Lock()
        # From a request's place among the POSTs to "lose", "500 before", "500 after" or "429".
        self.faults = {}
        self.emailed = []  # what each invoice asked for as it went out

    @property
    def posts(self):
        return sum(method == "POST" for method, _ in self.requests)

    @property
    def reads(self):
        return sum(method == "GET" for method, _ in self.requests)

    def answer(self, method, path, asked, key, version):
        """The status, the body and whether it is a replay; or None to hang up."""
        self.requests.append((method, path))
        fault = self.faults.pop(self.posts, None) if method == "POST" else None
        if version != VERSION:
            return *Rejected(400, f"This fake knows only {VERSION}").answer, False
        if fault == "429":
            return *Rejected(429, "Too many requests").answer, False
        if key in self.keys:
            if self.keys[key][0] != (path, asked):
                return *Rejected(400, "Other parameters", "idempotency_error").answer, False
            return *self.keys[key][1], True
        try:
            done = None if fault == "500 before" else (200, self._do(method, path, deepcopy(asked)))
        except Rejected as error:
            done = error.answer
        if fault and fault.startswith("500"):
            done = Rejected(500, "Something went wrong", "api_error").answer
        if key:
            self.keys[key] = (path, asked), deepcopy(done)
        return None if fault == "lose" else (*done, False)

    def _do(self, method, path, asked):
        for route, kind, name, *first in _ROUTES:
            pattern = route.replace(" ", " /v1/").replace("ID", r"(\w+)")
            if found := re.fullmatch(pattern, f"{method} {path}"):
                _check_names(asked, getattr(params, f"{kind}Params"))
                return getattr(self, name)(*first, *found.groups(), asked)
        raise Rejected(404, f"Unrecognized request: {method} {path}")

    def _shown(self, found, expand):
        shown = {key: value for key, value in found.items() if not key.startswith("_")}
        for name in expand:
            if name == "data.payment.payment_record":
                record = self.objects.get(found["payment"].get("payment_record"))
                shown["payment"] = found["payment"] | {"payment_record": record}
                continue
            kind = {"payments": "invoice_payment", "refunds": "refund"}[name.removeprefix("data.")]
            inner = self.every(kind, **{found["object"]: found["id"]})[::-1]
            page = {"data": inner[:_INNER_PAGE], "has_more": len(inner) > _INNER_PAGE}
            shown[name.removeprefix("data.")] = {"object": "list", **page}
        return shown

    def _retrieve(self, name, asked):
        return self._shown(self.find(name), asked.get("expand", ()))

    def _list(self, kind, asked):
        limit, after = int(asked.pop("limit")), asked.pop("starting_after", None)
        since, expand = int(asked.pop("created", {"gte": 0})["gte"]), asked.pop("expand", ())
        types = asked.pop("types", None)
        require(len(types or ()) <= 20, "At most 20 types")
        since = max(since, self.now - EVENTS_KEPT) if kind == "event" else since
        self._check_customer(asked.get("customer", "cus_acme"))
        found = [
            its
            for its in reversed(self.every(kind, **asked))
            if its["created"] >= since and (not types or its["type"] in types)
        ]
        found = found[found.index(self.objects[after]) + 1 :] if after else found
        page = [self._shown(its, expand) for its in found[:limit]]
        return {"object": "list", "data": page, "has_more": len(found) > limit}

    def _check_customer(self, customer):
        require(customer in self.emails, f"No such customer: '{customer}'")

    def _customer(self, name, asked):
        self._check_customer(name)
        self.emails[name] = asked.get("email", self.emails[name])
        return {"id": name, "object": "customer", "email": self.emails[name]}

    def _changes(self, customer, asked):
        return self._list("customer_balance_transaction", asked | {"customer": customer})

    def _new_change(self, customer, asked):
        return self.change_balance(int(asked.pop("amount")), customer, **asked)

    def _new_invoice(self, asked):
        self._check_customer(asked["customer"])
        is_sent = asked["collection_method"] == "send_invoice"
        require(len({"due_date", "days_until_due"} & asked.keys()) == is_sent, "When is it due?")
        require(not is_sent or self.emails[asked["customer"]], "Missing email")
        days = int(asked.get("days_until_due", 0))
        due = int(asked.get("due_date", self.now + days * 86_400)) if is_sent else None
        require("due_date" not in asked or due > self.now, "due_date must be in the future")
        require(int(asked.get("effective_at", 0)) <= self.now, "effective_at is in the future")
        return self.draft(**asked | {"due_date": due, "auto_advance": False})

    def _update(self, name, asked):
        invoice = self.find(name)
        marks = invoice["metadata"] | asked.get("metadata", {})
        invoice["metadata"] = {key: value for key, value in marks.items() if value}
        if asked.get("auto_advance") == "true":
            invoice["auto_advance"] = True
            self.advance(invoice)
        return invoice

    def _delete(self, name, _):
        require(self.find(name)["status"] == "draft", "Only a draft can be deleted")
        return self.objects.pop(name) | {"deleted": True}

    def _finalize(self, name, asked):
        invoice = self.finalize(self.find(name), asked["auto_advance"] == "true")
        if invoice["auto_advance"] and invoice["collection_method"] == "send_invoice":
            self._send(name, {})
        return invoice

    def _send(self, name, _):
        invoice = self.find(name)
        require(invoice["collection_method"] == "send_invoice", "It is charged automatically")
        self.emailed.append(invoice["amount_remaining"])
        return invoice

    def _give_up(self, name, _):
        invoice = self.find(name)
        require(invoice["status"] == "open" and not self.is_pending(invoice), "Not now")
        invoice["status"] = "uncollectible"
        self.tell("invoice.marked_uncollectible", invoice)
        return invoice

    def _new_record(self, asked):
        require(asked["outcome"] in asked, "The outcome needs its details")
        return self.make("payment_record", "pr", **asked)

    def _attach_payment(self, name, asked):
        return self.attach_record(self.find(name), self.find(asked["payment_record"]))

    def _new_item(self, asked):
        invoice, period, amount = self.find(asked["invoice"]), asked["period"], int(asked["amount"])
        has_room = len(self.every("invoiceitem", invoice=invoice["id"])) < 250
        require(invoice["status"] == "draft" and has_room, "An item needs a draft with room")
        require(asked["currency"] == invoice["currency"], "Wrong currency")
        require(int(period["start"]) <= int(period["end"]), "Wrong period")
        require(asked["currency"] not in ("isk", "ugx") or not amount % 100, "It has no fractions")
        # Every customer has a coupon for half off, to catch what lets it in.
        halved = invoice.get("discounts") != "" and asked.get("discountable") != "false"
        invoice["total"] += amount // 2 if halved else amount
        item = self.make("invoiceitem", "ii", **asked | {"amount": amount})
        parent = {"invoice_item_details": {"invoice_item": item["id"]}}
        self.make("line_item", "il", invoice=invoice["id"], amount=amount, parent=parent, taxes=[])
        return item

    def _lines(self, name, asked):
        return self._list("line_item", asked | {"invoice": name})

    def _update_lines(self, name, asked):
        invoice = self.find(name)
        require(invoice["status"] == "draft", "Only a draft's lines can be changed")
        for change in asked["lines"]:
            line = self.find(change["id"])
            invoice["total"] -= _added(line["taxes"])
            line["taxes"] = [self._tax(its) for its in change["tax_amounts"]]
            invoice["total"] += _added(line["taxes"])
        taxes = [tax for line in self.every("line_item", invoice=name) for tax in line["taxes"]]
        by_rate = {}
        for tax in taxes:
            rate = tax["tax_rate_details"]["tax_rate"]
            so_far = by_rate.get(rate, {"amount": 0, "taxable_amount": 0})
            by_rate[rate] = tax | {
                key: so_far[key] + tax[key] for key in ("amount", "taxable_amount")
            }
        invoice["total_taxes"] = list(by_rate.values())
        return invoice

    def _tax(self, asked):
        if data := asked.get("tax_rate_data"):
            require(len(data["percentage"].partition(".")[2]) <= 4, "At most 4 decimal places")
            data |= {
                "inclusive": data["inclusive"] == "true",
                "percentage": float(data["percentage"]),
            }
            (rate,) = self.every("tax_rate", **data) or [self.make("tax_rate", "txr", **data)]
        else:
            rate = self.find(asked["tax_rate"])
        return {
            **{key: int(asked[key]) for key in ("amount", "taxable_amount")},
            "tax_behavior": "inclusive" if rate["inclusive"] else "exclusive",
            "tax_rate_details": {"tax_rate": rate["id"]},
            "taxability_reason": asked.get("taxability_reason", "not_available"),
        }

    def _new_credit_note(self, asked):
        require(("amount" in asked) != ("lines" in asked), "Give an amount, or lines")
        lines = asked.get("lines", ())
        taxes = [self._tax(its) for line in lines for its in line["tax_amounts"]]
        net = sum(int(line["unit_amount"]) * int(line["quantity"]) for line in lines)
        amount = int(asked.get("amount", net + _added(taxes)))
        more = {"metadata": asked["metadata"], "total_taxes": taxes}
        to_balance = int(asked.get("credit_amount", 0))
        return self.credit(self.find(asked["invoice"]), amount, to_balance, **more)


def _added(taxes):
    return sum(tax["amount"] for tax in taxes if tax["tax_behavior"] == "exclusive")


def _check_names(asked, kind):
    for name, value in asked.items():
        require(name in kind.__annotations__, f"Received unknown parameter: {name}")
        inner = re.search(r"\w+Params\w+", str(kind.__annotations__[name]))
        for part in value if isinstance(value, list) else [value]:
            if inner and isinstance(part, dict):
                _check_names(part, getattr(sys.modules[kind.__module__], inner[0]))


def _nested(form):
    asked = {}
    for name, value in parse_qsl(form, keep_blank_values=True):
        *outer, last = re.findall(r"\w+", name)
        place = asked
        for key in outer:
            place = place.setdefault(key, {})
        place[last] = value
    return _with_lists(asked)


def _with_lists(value):
    if not isinstance(value, dict):
        return value
    inner = {key: _with_lists(its) for key, its in value.items()}
    return list(inner.values()) if "0" in inner else inner


def webhook(event, secret, age=0):
    """The body and the headers with which Stripe would deliver an event."""
    body, at = json.dumps(event).encode(), int(time.time()) - age
    signature = hmac.new(secret.encode(), b"%d.%b" % (at, body), "sha256").hexdigest()
    return {"content": body, "headers": {"Stripe-Signature": f"t={at},v1={signature}"}}


@contextmanager
def running():
    stripe = Stripe()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            key = self.headers["Idempotency-Key"] if self.command == "POST" else None
            asked, version = _nested(form or address.query), self.headers["Stripe-Version"]
            with stripe.lock:
                found = stripe.answer(self.command, address.path, asked, key, version)
                body = found and json.dumps(found[1]).encode()
            if found:
                self.send_response(found[0])
                self.send_header("Content-Length", str(len(body)))
                if found[2]:
                    self.send_header("Idempotent-Replayed", "true")
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_DELETE = do_GET

        def date_time_string(self, _=None):
            return formatdate(stripe.now, usegmt=True)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        stripe.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield stripe
        server.shutdown()
