"""As much of Stripe's invoicing as the connector uses, with its state, its keys and its faults."""

import json
import re
import threading
import time
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlsplit


class Rejected(Exception):
    def __init__(self, status, message, kind="invalid_request_error"):
        self.answer = status, {"error": {"type": kind, "message": message}}


class Stripe:
    def __init__(self):
        self.objects, self.keys, self.requests = {}, {}, []
        self.balances = {"cus_acme": 0, "cus_other": 0}  # positive is owed by the customer
        # From a request's place among the POSTs to "lose", "500 before", "500 after" or "429".
        self.faults = {}
        self.lock, self._ids = threading.Lock(), count(1)

    def every(self, kind, **wanted):
        found = [one for one in self.objects.values() if one["object"] == kind]
        return [one for one in found if all(one.get(k) == v for k, v in wanted.items())]

    def documents(self):
        """Each one's number, kind, state and total."""
        return [
            (one["metadata"]["meterbook_number"], one["object"], one["status"], one["total"])
            for one in self.objects.values()
            if one["object"] != "invoiceitem"
        ]

    def pay(self, number):
        (one,) = self.every("invoice", number=number)
        one |= {"status": "paid", "amount_remaining": 0}
        one["status_transitions"]["paid_at"] = 1_776_000_000

    @property
    def posts(self):
        return sum(method == "POST" for method, _ in self.requests)

    def answer(self, method, path, asked, key):
        """The status, the body and whether it is a replay; or None to hang up."""
        self.requests.append((method, path))
        fault = self.faults.pop(self.posts, None) if method == "POST" else None
        if fault == "429":
            return *Rejected(429, "Too many requests").answer, False
        if key in self.keys:
            if self.keys[key][0] != (path, asked):
                return *Rejected(400, "Other parameters", "idempotency_error").answer, False
            return *self.keys[key][1], True
        try:
            done = None if fault == "500 before" else (200, self._do(method, path, asked))
        except Rejected as error:
            done = error.answer
        if fault and fault.startswith("500"):
            done = Rejected(500, "Something went wrong", "api_error").answer
        if key:
            self.keys[key] = (path, asked), deepcopy(done)
        return None if fault == "lose" else (*done, False)

    def _do(self, method, path, asked):
        _, _, kinds, *rest = path.split("/")
        kind = {"invoices": "invoice", "invoiceitems": "invoiceitem"}.get(kinds, "credit_note")
        if method == "GET":
            return self._find(rest[0]) if rest else self._list(kind, dict(asked))
        if rest:
            return self._finalize(self._find(rest[0]), asked)
        made = getattr(self, f"_new_{kind}")(asked)
        made |= {"id": f"{kind[:2]}_{next(self._ids)}", "object": kind, "created": int(time.time())}
        self.objects[made["id"]] = {"metadata": {}} | asked | made
        return self.objects[made["id"]]

    def _find(self, name):
        if name not in self.objects:
            raise Rejected(404, f"No such object: {name}")
        return self.objects[name]

    def _list(self, kind, asked):
        limit, after = int(asked.pop("limit")), asked.pop("starting_after", None)
        since = int(asked.pop("created", {"gte": 0})["gte"])
        self._check_customer(asked)
        found = [one for one in reversed(self.every(kind, **asked)) if one["created"] >= since]
        found = found[found.index(self.objects[after]) + 1 :] if after else found
        return {"object": "list", "data": found[:limit], "has_more": len(found) > limit}

    def _check_customer(self, asked):
        if asked.get("customer", "cus_acme") not in self.balances:
            raise Rejected(400, f"No such customer: '{asked['customer']}'")

    def _new_invoice(self, asked):
        self._check_customer(asked)
        if ("days_until_due" in asked) != (asked["collection_method"] == "send_invoice"):
            raise Rejected(400, "days_until_due goes with send_invoice")
        return {
            **dict.fromkeys(["pre_payment_credit_notes_amount", "total", "amount_remaining"], 0),
            "post_payment_credit_notes_amount": 0,
            "status": "draft",
            "ending_balance": None,
            "status_transitions": {"paid_at": None},
        }

    def _new_invoiceitem(self, asked):
        invoice, period = self._find(asked["invoice"]), asked["period"]
        if (
            invoice["status"] != "draft"
            or len(self.every("invoiceitem", invoice=invoice["id"])) >= 250
        ):
            raise Rejected(400, "An item needs a draft with fewer than 250")
        if asked["currency"] != invoice["currency"] or int(period["end"]) < int(period["start"]):
            raise Rejected(400, "Wrong currency or period")
        amount = int(asked["amount"])
        if asked["currency"] in ("isk", "ugx") and amount % 100:
            raise Rejected(400, "This currency has no fractions")
        # Every customer has a coupon for half off, to catch what lets it in.
        halved = invoice.get("discounts") != "" and asked.get("discountable") != "false"
        invoice["total"] += amount // 2 if halved else amount
        return {"amount": amount}

    def _finalize(self, invoice, asked):
        if invoice["status"] != "draft":
            raise Rejected(400, "This invoice is already finalized")
        due = invoice["total"] + self.balances[invoice["customer"]]
        charged = due if due >= 50 else 0
        self.balances[invoice["customer"]] = due - charged
        invoice |= asked | {
            "status": "open" if charged else "paid",
            "amount_remaining": charged,
            "ending_balance": due - charged,
            "hosted_invoice_url": f"https://pay.example/{invoice['id']}",
        }
        return invoice

    def _new_credit_note(self, asked):
        invoice, amount = self._find(asked["invoice"]), int(asked["amount"])
        given = sum(invoice[f"{when}_payment_credit_notes_amount"] for when in ("pre", "post"))
        if invoice["status"] in ("draft", "void") or not 0 < amount <= invoice["total"] - given:
            raise Rejected(400, "That is more than this invoice can be credited")
        before = min(amount, invoice["amount_remaining"])
        if amount - before != int(asked.get("credit_amount", 0)):
            raise Rejected(400, "What was already paid must be refunded or credited")
        invoice["pre_payment_credit_notes_amount"] += before
        invoice["post_payment_credit_notes_amount"] += amount - before
        invoice["amount_remaining"] -= before
        invoice["status"] = invoice["status"] if invoice["amount_remaining"] else "paid"
        self.balances[invoice["customer"]] -= amount - before
        return {"status": "issued", "total": amount, "currency": invoice["currency"]}


def _nested(form):
    asked = {}
    for name, value in parse_qsl(form, keep_blank_values=True):
        if inner := re.fullmatch(r"(\w+)\[(\w+)\]", name):
            asked.setdefault(inner[1], {})[inner[2]] = value
        else:
            asked[name] = value
    return asked


@contextmanager
def running():
    stripe = Stripe()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            key = self.headers["Idempotency-Key"] if self.command == "POST" else None
            with stripe.lock:
                found = stripe.answer(
                    self.command, address.path, _nested(form or address.query), key
                )
                body = found and json.dumps(found[1]).encode()
            if found:
                self.send_response(found[0])
                self.send_header("Content-Length", str(len(body)))
                if found[2]:
                    self.send_header("Idempotent-Replayed", "true")
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        stripe.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield stripe
        server.shutdown()
