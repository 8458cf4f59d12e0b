"""The state of a Stripe account, and what a customer or a person in the Dashboard can do to it.

The rules are from the docstrings of Stripe's SDK and from docs.stripe.com. Amounts are minor units.
"""

import time
from copy import deepcopy
from itertools import count

LEAST_CHARGE = 50
UNPAID = ("open", "uncollectible")


class Rejected(Exception):
    def __init__(self, status, message, kind="invalid_request_error"):
        self.answer = status, {"error": {"type": kind, "message": message}}


def require(condition, message):
    if not condition:
        raise Rejected(400, message)


class Account:
    def __init__(self):
        self.objects, self._ids, self.clock = {}, count(1), time.time
        self.emails = {"cus_acme": "ap@acme.example", "cus_other": "ap@other.example"}

    @property
    def now(self):
        return int(self.clock())

    def every(self, kind, **wanted):
        found = [its for its in list(self.objects.values()) if its["object"] == kind]
        return [its for its in found if all(its.get(k) == v for k, v in wanted.items())]

    def find(self, name):
        if name not in self.objects:
            raise Rejected(404, f"No such object: {name}")
        return self.objects[name]

    def invoice(self, number):
        """By our number: its last revision."""
        (found,) = self.every("invoice", number=number)
        return self.objects[found["latest_revision"] or found["id"]]

    def documents(self):
        """Each one's number, kind, state and total."""
        return [
            (its["metadata"].get("meterbook_number"), its["object"], its["status"], its["total"])
            for its in self.objects.values()
            if its["object"] in ("invoice", "credit_note")
        ]

    def balance(self, customer="cus_acme"):
        """Positive is owed by the customer."""
        changes = self.every("customer_balance_transaction", customer=customer)
        return sum(change["amount"] for change in changes)

    def asked(self):
        """All that Stripe would still collect."""
        unpaid = (its for its in self.every("invoice") if its["status"] in UNPAID)
        return sum(invoice["amount_remaining"] for invoice in unpaid) + self.balance()

    def cash(self):
        """What has come into the account, less what has left it."""
        charges = self.every("charge", status="succeeded")
        moves = (
            its for dispute in self.every("dispute") for its in dispute["balance_transactions"]
        )
        kept = sum(charge["amount_captured"] - charge["amount_refunded"] for charge in charges)
        return kept + sum(move["amount"] for move in moves)

    def make(self, kind, prefix, **fields):
        name = f"{prefix}_{next(self._ids):04}"
        self.objects[name] = {"metadata": {}, **fields, "id": name, "object": kind}
        self.objects[name]["created"] = self.now
        return self.objects[name]

    def tell(self, kind, about):
        self.make("event", "evt", type=kind, data={"object": deepcopy(about)})

    def change_balance(self, amount, customer="cus_acme", currency="usd", **more):
        fields = {"type": "adjustment", "invoice": None, "credit_note": None} | more
        if amount:
            whose = {"customer": customer, "currency": currency}
            return self.make(
                "customer_balance_transaction", "cbtxn", amount=amount, **whose, **fields
            )
        return None

    def _to_balance(self, invoice, amount, kind, **more):
        more = more or {"invoice": invoice["id"]}
        self.change_balance(amount, invoice["customer"], invoice["currency"], type=kind, **more)

    # Invoices

    def draft(self, **asked):
        amounts = ("total", "amount_due", "amount_paid", "amount_remaining", "amount_overpaid")
        fields = {
            **dict.fromkeys([*amounts, "starting_balance"], 0),
            **{f"{when}_payment_credit_notes_amount": 0 for when in ("pre", "post")},
            **dict.fromkeys(["ending_balance", "from_invoice", "latest_revision"]),
            "status": "draft",
            "status_transitions": {"paid_at": None},
            "total_taxes": [],
        }
        return self.make("invoice", "in", **asked | fields)

    def finalize(self, invoice, auto_advance=True):
        require(invoice["status"] == "draft", "This invoice is already finalized")
        require(invoice["currency"] != "kwd" or invoice["total"] % 10 == 0, "It must end in 0")
        before = self.balance(invoice["customer"])
        due = invoice["total"] + before
        charged = due if due >= LEAST_CHARGE else 0
        kind = "invoice_too_small" if 0 < due < LEAST_CHARGE else "applied_to_invoice"
        self._to_balance(invoice, due - charged - before, kind)
        invoice |= {
            "status": "open",
            "auto_advance": auto_advance,
            "amount_due": charged,
            "starting_balance": before,
            "ending_balance": due - charged,
            "hosted_invoice_url": f"https://pay.example/{invoice['id']}",
        }
        if charged:
            self._attach(invoice, "payment_intent", f"pi_{next(self._ids):04}", is_default=True)
        self.tell("invoice.finalized", invoice)
        self._recount(invoice)
        if auto_advance:
            self.advance(invoice)
        return invoice

    def advance(self, invoice):
        """Every customer has a card on file that works."""
        if invoice["status"] == "open" and invoice["collection_method"] == "charge_automatically":
            self.settle(self._attempt(invoice, None))

    def _recount(self, invoice):
        over = max(invoice["amount_paid"] - invoice["amount_due"], 0)
        self._to_balance(invoice, invoice["amount_overpaid"] - over, "invoice_overpaid")
        invoice["amount_overpaid"] = over
        invoice["amount_remaining"] = invoice["amount_due"] - invoice["amount_paid"] + over
        self.tell("invoice.updated", invoice)
        if not invoice["amount_remaining"] and invoice["status"] != "paid":
            invoice |= {"status": "paid", "status_transitions": {"paid_at": self.now}}
            self.tell("invoice.paid", invoice)

    def is_pending(self, invoice):
        return bool(self.every("charge", status="pending", _invoice=invoice["id"]))

    def void(self, number):
        invoice = self.invoice(number)
        require(invoice["status"] in UNPAID, "Only an open invoice can be voided")
        require(not (invoice["amount_paid"] or self.is_pending(invoice)), "It has payments")
        invoice["status"] = "void"
        given_back = invoice["starting_balance"] - invoice["ending_balance"]
        self._to_balance(invoice, given_back, "unapplied_from_invoice")
        self.tell("invoice.voided", invoice)
        return invoice

    def revise(self, number, total=None, keeps_metadata=True):
        """An edit in the Dashboard. Whether it copies metadata is not documented."""
        require(not self.invoice(number)["pre_payment_credit_notes_amount"], "It has credit notes")
        old = self.void(number)
        new = self.draft(**{key: old[key] for key in ("customer", "currency", "collection_method")})
        new |= {
            "total": old["total"] if total is None else total,
            "from_invoice": {"action": "revision", "invoice": old["id"]},
            "metadata": dict(old["metadata"]) if keeps_metadata else {},
        }
        for earlier in [*self.every("invoice", latest_revision=old["id"]), old]:
            earlier["latest_revision"] = new["id"]
        return self.finalize(new)

    def credit(self, invoice, amount, to_balance=0, refund=0, outside=0, **more):
        """Without our metadata, it is one that was made by hand."""
        invoice = self.invoice(invoice) if isinstance(invoice, str) else invoice
        require(invoice["status"] not in ("draft", "void"), "This invoice cannot be credited")
        require(not self.is_pending(invoice), "The invoice has a payment that is pending")
        require(0 < amount <= self.creditable(invoice), "That is more than can be credited")
        before = min(amount, invoice["amount_remaining"])
        require(amount - before == to_balance + refund + outside, "What was paid must go somewhere")
        refunds = [self.refund(self._paid_charges(invoice)[0], refund)] if refund else []
        note = self.make(
            "credit_note",
            "cn",
            **{key: invoice[key] for key in ("customer", "currency")},
            **more,
            invoice=invoice["id"],
            status="issued",
            total=amount,
            pre_payment_amount=before,
            post_payment_amount=amount - before,
            out_of_band_amount=outside or None,
            refunds=[{"refund": its["id"], "amount_refunded": refund} for its in refunds],
        )
        invoice["pre_payment_credit_notes_amount"] += before
        invoice["post_payment_credit_notes_amount"] += amount - before
        invoice["amount_due"] -= before
        self._to_balance(invoice, -to_balance, "credit_note", credit_note=note["id"])
        self.tell("credit_note.created", note)
        self._recount(invoice)
        return note

    def creditable(self, invoice):
        """Refunds lower it, unless a credit note has counted them."""
        notes = self.every("credit_note", invoice=invoice["id"], status="issued")
        linked = sum(refund["amount_refunded"] for note in notes for refund in note["refunds"])
        refunded = sum(charge["amount_refunded"] for charge in self._paid_charges(invoice))
        return invoice["total"] - sum(note["total"] for note in notes) - max(refunded - linked, 0)

    def void_credit(self, note):
        invoice = self.objects[note["invoice"]]
        require(invoice["status"] == "open", "Only an open invoice's credit note can be voided")
        note["status"] = "void"
        invoice["pre_payment_credit_notes_amount"] -= note["total"]
        invoice["amount_due"] += note["total"]
        self.tell("credit_note.voided", note)
        self._recount(invoice)

    # Payments

    def _attach(self, invoice, kind, name, is_default=False):
        return self.make(
            "invoice_payment",
            "inpay",
            invoice=invoice["id"],
            is_default=is_default,
            status="open",
            amount_paid=None,
            payment={"type": kind, kind: name},
            status_transitions={"paid_at": None},
        )

    def _count(self, payment, amount):
        invoice = self.objects[payment["invoice"]]
        payment |= {"status": "paid", "amount_paid": amount}
        payment["status_transitions"]["paid_at"] = self.now
        invoice["amount_paid"] += amount
        self._recount(invoice)

    def _paid_charges(self, invoice):
        return self.every("charge", status="succeeded", _invoice=invoice["id"])

    def _attempt(self, invoice, amount):
        require(invoice["status"] in UNPAID, "This invoice cannot be paid")
        default = self.every("invoice_payment", invoice=invoice["id"], is_default=True)
        if amount is None and default and not self.is_pending(invoice):
            (payment,) = default
        else:
            payment = self._attach(invoice, "payment_intent", f"pi_{next(self._ids):04}")
        return self.make(
            "charge",
            "ch",
            **{key: invoice[key] for key in ("customer", "currency")},
            **dict.fromkeys(["amount_captured", "amount_refunded"], 0),
            amount=amount or invoice["amount_remaining"],
            payment_intent=payment["payment"]["payment_intent"],
            status="pending",
            disputed=False,
            failure_message=None,
            _invoice=invoice["id"],  # not in the API, which has dropped it
            _payment=payment["id"],
        )

    def debit(self, number, amount=None):
        """A bank debit, which is pending for days."""
        return self._attempt(self.invoice(number), amount)

    def settle(self, charge):
        charge |= {"status": "succeeded", "amount_captured": charge["amount"]}
        self.tell("charge.succeeded", charge)
        self._count(self.objects[charge["_payment"]], charge["amount"])
        return charge

    def decline(self, charge):
        charge |= {"status": "failed", "failure_message": "Your card was declined."}
        self.tell("charge.failed", charge)
        self.tell("invoice.payment_failed", self.objects[charge["_invoice"]])
        return charge

    def pay(self, number, amount=None):
        return self.settle(self.debit(number, amount))

    def pay_together(self, *numbers):
        """One payment for several invoices."""
        invoices = [self.invoice(number) for number in numbers]
        charge = self.debit(numbers[0], sum(its["amount_remaining"] for its in invoices))
        charge |= {"status": "succeeded", "amount_captured": charge["amount"]}
        payments = [self.objects[charge["_payment"]]]
        payments += (
            self._attach(its, "payment_intent", charge["payment_intent"]) for its in invoices[1:]
        )
        for invoice, payment in zip(invoices, payments, strict=True):
            self._count(payment, invoice["amount_remaining"])
        return charge

    def attach_record(self, invoice, record):
        require(invoice["status"] in UNPAID, "This invoice cannot be paid")
        amount = int(record["amount_requested"]["value"])
        require(amount <= invoice["amount_remaining"], "That is more than remains")
        self._count(self._attach(invoice, "payment_record", record["id"]), amount)
        return invoice

    def mark_paid(self, number, amount=None):
        """Out of band. All of it may be marked with no payment listed; a part has a record."""
        invoice = self.invoice(number)
        if amount:
            record = self.make("payment_record", "pr", amount_requested={"value": amount})
            return self.attach_record(invoice, record)
        require(invoice["status"] in UNPAID, "This invoice cannot be paid")
        invoice["amount_paid"] += invoice["amount_remaining"]
        return self._recount(invoice)

    def refund(self, charge, amount):
        """The invoice stays paid."""
        require(0 < amount <= charge["amount_captured"] - charge["amount_refunded"], "Too much")
        require(not charge["disputed"], "This charge has been disputed")
        charge["amount_refunded"] += amount
        self.tell("charge.refunded", charge)
        return self.make("refund", "re", **self._about(charge), amount=amount, status="succeeded")

    def fail_refund(self, refund):
        refund["status"] = "failed"
        self.objects[refund["charge"]]["amount_refunded"] -= refund["amount"]
        self.tell("refund.failed", refund)

    def _about(self, charge):
        """Neither a refund nor a dispute need name its customer."""
        return {
            "charge": charge["id"],
            **{key: charge[key] for key in ("payment_intent", "currency")},
        }

    def dispute(self, charge, is_inquiry=False):
        amount = charge["amount_captured"] - charge["amount_refunded"]
        require(amount and not charge["disputed"], "There is nothing to dispute")
        charge["disputed"] = True
        fields = {"amount": amount, "reason": "fraudulent", "balance_transactions": []}
        dispute = self.make("dispute", "du", **self._about(charge), **fields)
        if not is_inquiry:
            self._move(dispute, -amount, "charge.dispute.funds_withdrawn")
        return dispute

    def win(self, dispute, amount=None):
        self._move(dispute, amount or dispute["amount"], "charge.dispute.funds_reinstated")

    def _move(self, dispute, amount, event):
        move = {"amount": amount, "currency": dispute["currency"], "created": self.now, "fee": 1500}
        dispute["balance_transactions"].append(move)
        self.tell(event, dispute)
