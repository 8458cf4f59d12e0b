"""What Stripe has now, in our terms. Events are never believed in its place."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from meterbook.core.instants import from_micros
from meterbook.integrations.payments.processor import BalanceChange, Movement, Remote, Snapshot
from meterbook.integrations.stripe.amounts import major
from meterbook.integrations.stripe.client import (
    ADJUSTMENT,
    CHECKSUM,
    HELD,
    NUMBER,
    Client,
    Object,
    made,
    mark,
)


class Reading:
    """Invoices are read first, so that each payment which they count is known by then."""

    def __init__(self, client: Client, since: datetime | None, records: dict[str, bool]) -> None:
        """`records` says of payment records whether they are ours, and is kept between readings."""
        self._records = records
        self._client, self._api, self._since = client, client.api, made(since)
        self._invoices: dict[str, Object] = {}
        self._charges = defaultdict[str, list[Object]](list)  # by the payment's reference
        self._shared = defaultdict[str, int](int)  # of a payment, among the invoices so far
        self._notes: list[Object] = []

    def of_customer(self, customer: str | None, known: Collection[str]) -> Snapshot:
        customers = [customer] if customer else []
        for there in customers:
            self._list_invoices(customer=there)
        # The customer may have been linked anew, and a revision may be another customer's.
        asked = set[str]()
        while missing := self._named(known) - self._invoices.keys() - asked:
            asked.add(invoice_id := min(missing))
            if found := self._client.invoice(invoice_id, expand=["payments"]):
                if found["customer"] not in customers:
                    customers.append(found["customer"])
                    self._list_invoices(customer=found["customer"])
                self._invoices.setdefault(invoice_id, found)
        return self._snapshot(customers, [{"customer": there} for there in customers])

    def of_all(self) -> Snapshot:
        self._list_invoices()
        ours = [invoice for invoice in self._invoices.values() if self._original(invoice)]
        payments = (its for invoice in ours for its in invoice["payments"]["data"])
        if any(its["payment"]["type"] == "payment_record" for its in payments):
            # A hundred to a read. One by one, every transfer ever would cost a read each day.
            expand = ["data.payment.payment_record"]
            for its in self._list(self._api.invoice_payments, status="paid", expand=expand):
                if record := its["payment"].get("payment_record"):
                    self._records[record["id"]] = bool(mark(record, NUMBER))
        return self._snapshot({invoice["customer"] for invoice in ours}, [{}])

    def _named(self, known: Collection[str]) -> set[str]:
        ours = (invoice for invoice in self._invoices.values() if self._original(invoice))
        named = {*known, *(invoice["latest_revision"] or "" for invoice in ours)}
        return {name for name in named if name.startswith("in_")}

    def _list_invoices(self, **whose: str) -> None:
        found = self._list(self._api.invoices, expand=["data.payments"], **whose)
        self._invoices |= {invoice["id"]: invoice for invoice in found}

    def _list(self, api: Any, **wanted: Any) -> list[Object]:
        return list(self._client.listed(api, **self._since, **wanted))[::-1]

    def _snapshot(self, customers: Iterable[str], filters: Sequence[Object]) -> Snapshot:
        api = self._api.customers.balance_transactions
        changes = [its for there in customers for its in self._client.listed(api, there)][::-1]
        ours = [
            (invoice, original)
            for invoice in self._invoices.values()
            if (original := self._original(invoice))
        ]
        for whose in filters if ours else ():
            self._notes += self._list(self._api.credit_notes, **whose)
            for charge in self._list(self._api.charges, expand=["data.refunds"], **whose):
                self._charges[charge["payment_intent"] or charge["id"]].append(charge)
        linked = defaultdict[str, int](int)
        for note in (its for its in self._notes if its["status"] == "issued"):
            linked[note["invoice"]] += _refunded_by(note)
        originals = {invoice["id"]: original for invoice, original in ours}
        remotes = [self._invoice(its, original, linked[its["id"]]) for its, original in ours]
        remotes += (
            _credit_note(note, original)
            for note in self._notes
            if (original := note if mark(note, NUMBER) else originals.get(note["invoice"]))
        )
        remotes += (_balance_credit(its) for its in changes if _is_our_change(its))
        return Snapshot(remotes, [_change(its) for its in changes])

    def _original(self, invoice: Object) -> Object | None:
        """The invoice of ours that it is, or that it is a revision of."""
        source = invoice["from_invoice"] and self._invoices.get(invoice["from_invoice"]["invoice"])
        return (source and self._original(source)) or (invoice if mark(invoice, NUMBER) else None)

    def _all_of(self, page: Object | None, api: Any, **whose: str) -> list[Object]:
        """A list that comes inside an object holds only its first few."""
        if page is None or page["has_more"]:
            return list(self._client.listed(api, **whose))
        return list(page["data"])

    def _invoice(self, invoice: Object, original: Object, linked_refunds: int) -> Remote:
        code, state = invoice["currency"].upper(), _state(invoice)
        payments = self._all_of(
            invoice["payments"], self._api.invoice_payments, invoice=invoice["id"]
        )
        movements: list[Movement] = []
        outside, reported, refunded, is_pending = [], [], 0, False
        for payment in sorted(payments, key=lambda its: (its["created"], its["id"])):
            kind, paid = payment["payment"]["type"], payment["amount_paid"] or 0
            reference, paid_at = payment["payment"][kind], payment["status_transitions"]["paid_at"]
            if kind == "payment_record":
                if payment["status"] == "paid":
                    if self._is_our_record(reference):
                        reported.append(major(paid, code))
                    else:
                        outside.append(_payment(reference, paid, code, paid_at))
                continue
            charges = self._charges_of(kind, reference, payment["status"] == "paid")
            movements += (_failure(its) for its in charges if its["status"] == "failed")
            is_pending |= payment["status"] == "open" and any(
                its["status"] != "failed" for its in charges
            )
            if payment["status"] == "paid":
                movements.append(_payment(reference, paid, code, paid_at))
                for charge in (its for its in charges if its["status"] == "succeeded"):
                    share = _Share(self._shared[reference], paid, charge["amount_captured"])
                    movements += self._returned(charge, share)
                    refunded += share.of(charge["amount_refunded"])
                self._shared[reference] += paid
        paid_at = invoice["status_transitions"]["paid_at"]
        # `amount_paid` counts what was marked as paid, whether or not a payment is listed for it.
        listed = sum(its["amount_paid"] for its in payments if its["status"] == "paid")
        if (marked := invoice["amount_paid"] - listed) > 0:
            outside.append(_payment(invoice["id"], marked, code, paid_at or invoice["created"]))
        credited = sum(invoice[f"{when}_payment_credit_notes_amount"] for when in ("pre", "post"))
        creditable = invoice["total"] - credited - max(refunded - linked_refunds, 0)
        used = (invoice["ending_balance"] or 0) - invoice["starting_balance"]
        return Remote(
            kind="invoice",
            **_identity(invoice, original),
            total=major(invoice["total"], code),
            state=state,
            is_by_hand=original is not invoice,
            to_balance=major(used - invoice["amount_overpaid"], code),
            url=invoice.get("hosted_invoice_url"),
            paid_at=_at(paid_at) if state == "paid" and paid_at else None,
            remaining=major(
                invoice["amount_remaining"] * (state in ("open", "uncollectible")), code
            ),
            creditable=major(max(creditable, 0), code),
            is_pending=is_pending,
            is_held=bool(mark(invoice, HELD)) and not invoice["auto_advance"],
            movements=movements,
            paid_outside=outside,
            reported=reported,
        )

    def _is_our_record(self, record_id: str) -> bool:
        if record_id not in self._records:
            record = self._client.call(self._api.payment_records.retrieve, record_id)
            self._records[record_id] = bool(mark(record, NUMBER))
        return self._records[record_id]

    def _charges_of(self, kind: str, reference: str, is_paid: bool) -> list[Object]:
        if is_paid and not self._charges[reference]:  # it is older, or another customer's
            api, call = self._api.charges, self._client.call
            self._charges[reference] = (
                [call(api.retrieve, reference)]
                if kind == "charge"
                else list(self._client.listed(api, payment_intent=reference))
            )
        return self._charges[reference]

    def _returned(self, charge: Object, share: "_Share") -> Iterator[Movement]:
        code = charge["currency"]
        for refund in self._all_of(charge.get("refunds"), self._api.refunds, charge=charge["id"]):
            if refund["status"] != "requires_action" and share.of(refund["amount"]):
                has_failed = refund["status"] in ("failed", "canceled")
                yield Movement(
                    kind="refund",
                    reference=refund["id"],
                    amount=major(share.of(refund["amount"]), code),
                    at=_at(refund["created"]),
                    reason=refund.get("reason"),
                    undone_at=self._client.now if has_failed else None,
                )
        if charge["disputed"]:
            for dispute in self._client.listed(self._api.disputes, charge=charge["id"]):
                yield from _chargebacks(dispute, share)


class _Share:
    """One invoice's part of a payment that paid several. The parts of any amount add up to it."""

    def __init__(self, before: int, own: int, whole: int) -> None:
        self._start, self._end, self._whole = before, before + own, max(whole, before + own, 1)

    def of(self, units: int) -> int:
        return units * self._end // self._whole - units * self._start // self._whole


def _chargebacks(dispute: Object, share: _Share) -> Iterator[Movement]:
    """By the money that moved, and not by the status: an inquiry moves none."""
    moves = sorted(dispute["balance_transactions"], key=lambda its: (its["created"], its["amount"]))
    spells: list[tuple[int, int, int | None]] = []  # the amount that was out, from and until
    out, code = 0, dispute["currency"]
    for move in (its for its in moves if its["amount"]):
        if out:
            spells[-1] = (*spells[-1][:2], move["created"])
        # In another currency, the account's own, only its direction is of use.
        is_same = move["currency"] == code
        out = max(out - move["amount"], 0) if is_same else dispute["amount"] * (move["amount"] < 0)
        if out:
            spells.append((out, move["created"], None))
    for place, (units, start, end) in enumerate(spells, 1):
        if share.of(units):
            yield Movement(
                kind="chargeback",
                reference=dispute["id"] + f" ({place})" * (place > 1),
                amount=major(share.of(units), code),
                at=_at(start),
                reason=dispute.get("reason"),
                undone_at=_at(end) if end else None,
            )


def _payment(reference: str, units: int, code: str, at: int) -> Movement:
    return Movement(kind="payment", reference=reference, amount=major(units, code), at=_at(at))


def _failure(charge: Object) -> Movement:
    return Movement(
        kind="failure",
        reference=charge["id"],
        amount=major(charge["amount"], charge["currency"]),
        at=_at(charge["created"]),
        reason=charge["failure_message"],
    )


def _state(invoice: Object) -> Any:
    total = invoice["total"]
    if invoice["status"] != "paid":
        return invoice["status"]
    if total < 0 or invoice["pre_payment_credit_notes_amount"] >= total > 0:
        return "credited"
    return "carried" if total and (invoice["ending_balance"] or 0) > 0 else "paid"


def _identity(stripe_object: Object, original: Object) -> dict[str, Any]:
    return {
        "id": stripe_object["id"],
        "customer": stripe_object["customer"],
        "currency": stripe_object["currency"].upper(),
        "number": mark(original, NUMBER),
        "checksum": mark(original, CHECKSUM),
    }


def _refunded_by(note: Object) -> int:
    return sum(refund["amount_refunded"] for refund in note["refunds"])


def _credit_note(note: Object, original: Object) -> Remote:
    elsewhere = _refunded_by(note) + (note["out_of_band_amount"] or 0)
    return Remote(
        kind="adjustment" if mark(note, ADJUSTMENT) else "credit_note",
        **_identity(note, original),
        total=major(-note["total"], note["currency"]),
        state="credited" if note["status"] == "issued" else "void",
        is_by_hand=original is not note,
        to_balance=major(elsewhere - note["post_payment_amount"], note["currency"]),
    )


def _is_our_change(change: Object) -> bool:
    return change["type"] == "adjustment" and bool(mark(change, NUMBER))


def _balance_credit(change: Object) -> Remote:
    amount = major(change["amount"], change["currency"])
    return Remote(
        kind="adjustment" if mark(change, ADJUSTMENT) else "credit",
        **_identity(change, change),
        total=amount,
        state="credited",
        to_balance=amount,
    )


def _change(change: Object) -> BalanceChange:
    code, cause = change["currency"].upper(), change["credit_note"] or change["invoice"]
    return BalanceChange(
        change["customer"], code, major(change["amount"], code), cause or change["id"]
    )


def _at(seconds: int) -> datetime:
    return from_micros(seconds * 1_000_000)
