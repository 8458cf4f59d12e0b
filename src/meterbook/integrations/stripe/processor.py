"""Stripe, through its own SDK."""

import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property, partial
from itertools import chain
from threading import Lock
from typing import Any
from urllib.parse import urlsplit

import stripe

from meterbook.catalog.model import SyncRule
from meterbook.core.addresses import is_loopback
from meterbook.core.decimals import EXACT, plain
from meterbook.core.errors import Refused
from meterbook.core.instants import MICROSECOND, from_micros, to_micros
from meterbook.integrations.payments.processor import (
    Failed,
    Outgoing,
    OutgoingLine,
    Remote,
    Unreachable,
    folded,
)
from meterbook.invoicing.documents.invoice import Invoice

KEY, URL = "METERBOOK_STRIPE_KEY", "METERBOOK_STRIPE_URL"

_MOST_ITEMS = 250
_LONGEST_NUMBER, _LONGEST_DESCRIPTION = 26, 500
_BETWEEN_REQUESTS = 0.05  # seconds; a sandbox, and any one endpoint, takes 25 a second
_BACKOFF = (0.5, 1, 2, 4, 8)
# Stripe's exponents are not ISO's. ISK and UGX have none there, and two here.
_PLACES = {
    **dict.fromkeys("BIF CLP DJF GNF JPY KMF KRW MGA PYG RWF VND VUV XAF XOF XPF".split(), 0),  # noqa: SIM905
    **dict.fromkeys(["BHD", "JOD", "KWD", "OMR", "TND"], 3),
}
_NUMBER, _CHECKSUM, _LINE = "meterbook_number", "meterbook_checksum", "meterbook_line"

Object = dict[str, Any]


class _KeyUsed(Exception):
    """Stripe did nothing: it had seen the idempotency key before."""


class StripeProcessor:
    def __init__(self, settings: Mapping[str, str], rule: SyncRule) -> None:
        self._key, self._url = settings.get(KEY, "").strip(), settings.get(URL)
        self._rule, self._turn, self._next_at = rule, Lock(), 0.0

    def is_live(self) -> bool:
        if not self._key.startswith(("sk_", "rk_")):
            raise Refused(f"set {KEY} to a secret or restricted key of the Stripe account")
        address = urlsplit(self._url or "https://")
        if address.scheme != "https" and not is_loopback(address.hostname or ""):
            raise Refused(f"{URL} must be https, or on this machine")
        return not self._key.startswith(("sk_test_", "rk_test_"))

    @cached_property
    def _api(self) -> Any:
        addresses: Any = {"api": self._url} if self._url else {}
        return stripe.StripeClient(self._key, base_addresses=addresses, max_network_retries=0).v1

    def fit(self, invoice: Invoice, lines: Sequence[OutgoingLine]) -> Sequence[OutgoingLine]:
        code, fitted = invoice.currency, folded(lines, _MOST_ITEMS)
        for line in fitted:
            _minor(line.amount, code)
        if _minor(invoice.total, code) % 10 and _PLACES.get(code) == 3:
            raise Failed(f"Stripe cannot charge exactly {plain(invoice.total)} {code}")
        return fitted

    def send(self, outgoing: Outgoing, begun: Callable[[str], None]) -> Remote | None:
        # First, so that a rival run that credits it meanwhile is found by the look that follows.
        corrected = None
        if outgoing.corrects and outgoing.invoice.total < 0:
            corrected = self._call(self._api.invoices.retrieve, outgoing.corrects)
        credit, found = _minor(outgoing.invoice.total.copy_abs(), outgoing.invoice.currency), None
        if corrected and not (found := self._credit_note(outgoing) or self._invoice(outgoing)):
            if corrected["status"] == "void" and outgoing.invoice.cancels:
                return None
            given = (corrected[f"{when}_payment_credit_notes_amount"] for when in ("pre", "post"))
            if corrected["status"] != "void" and credit <= corrected["total"] - sum(given):
                found = self._credit(outgoing, corrected, credit)
        if found and found["object"] == "credit_note":
            return _remote(found)
        # Where there is no one invoice to credit, a negative one goes to the customer's balance.
        return _remote(self._bill(outgoing, begun))

    def _credit(self, outgoing: Outgoing, corrected: Object, amount: int) -> Object:
        invoice = outgoing.invoice
        what = f"Cancels {invoice.cancels}" if invoice.cancels else f"Adjusts {invoice.period}"
        asked = {
            "invoice": corrected["id"],
            "amount": amount,
            "credit_amount": max(amount - corrected["amount_remaining"], 0) or None,
            "memo": f"{invoice.number}: {what}",
            "metadata": _marks(invoice),
        }
        create = partial(self._call, self._api.credit_notes.create, asked)
        return self._once(invoice, "credit", partial(self._credit_note, outgoing), create)

    def _bill(self, outgoing: Outgoing, begun: Callable[[str], None]) -> Object:
        invoice, number, api = outgoing.invoice, str(outgoing.invoice.number), self._api.invoices
        sent_out = self._rule.collection == "send_invoice"
        asked = {
            "customer": outgoing.customer,
            "currency": invoice.currency.lower(),
            "number": number if len(number) <= _LONGEST_NUMBER else None,
            "description": f"{number}: {invoice.period}",
            "collection_method": self._rule.collection,
            "days_until_due": (invoice.due_date - invoice.issue_date).days if sent_out else None,
            "auto_advance": False,
            "automatic_tax": {"enabled": False},
            "discounts": "",
            "pending_invoice_items_behavior": "exclude",
            "metadata": _marks(invoice),
        }
        create = partial(self._call, api.create, asked)
        draft = self._once(invoice, "draft", partial(self._invoice, outgoing), create)
        if draft["status"] != "draft":
            return draft
        begun(draft["id"])
        if draft["customer"] != outgoing.customer:
            raise Failed(f"its draft {draft['id']} is another customer's; delete it at Stripe")
        self._add_items(outgoing, draft["id"])

        def finalized() -> Object | None:
            found = self._call(api.retrieve, draft["id"])
            if (there := _remote(found).total) != invoice.total:
                raise Failed(
                    f"{draft['id']} comes to {plain(there)} at Stripe, not {plain(invoice.total)};"
                    " take out what was added to it there"
                )
            return None if found["status"] == "draft" else found

        finalize = partial(self._call, api.finalize_invoice, draft["id"], {"auto_advance": True})
        return self._once(invoice, f"{draft['id']}-finalize", finalized, finalize)

    def _add_items(self, outgoing: Outgoing, draft: str) -> None:
        invoice, api = outgoing.invoice, self._api.invoice_items

        def items() -> dict[str | None, Object]:
            return {item["metadata"].get(_LINE): item for item in self._listed(api, invoice=draft)}

        there = items()
        for place, line in enumerate(outgoing.lines, 1):
            asked = {
                "customer": outgoing.customer,
                "invoice": draft,
                "currency": invoice.currency.lower(),
                "amount": _minor(line.amount, invoice.currency),
                "description": line.description[:_LONGEST_DESCRIPTION],
                "discountable": False,
                "period": {  # Stripe's includes its end
                    "start": _seconds(line.period.start),
                    "end": _seconds(line.period.end - MICROSECOND),
                },
                "metadata": {_LINE: (mark := str(place))},
            }
            if mark not in there:
                look = partial(lambda mark: items().get(mark), mark)
                create = partial(self._call, api.create, asked)
                self._once(invoice, f"{draft}-{mark}", look, create, has_looked=True)

    def _once(
        self,
        invoice: Invoice,
        step: str,
        look: Callable[[], Object | None],
        create: Callable[..., Object],
        has_looked: bool = False,
    ) -> Object:
        """Stripe forgets keys, so look first. It replays failures, so go on to the next key.

        Every run tries the same keys in the same order, which keeps two at once from both creating.
        """
        attempt = 0
        while True:
            if (attempt or not has_looked) and (found := look()):
                return found
            try:
                return create(key=f"meterbook-{invoice.checksums.basis[:32]}-{step}-{attempt}")
            except _KeyUsed:
                attempt += 1

    def _invoice(self, outgoing: Outgoing) -> Object | None:
        begun = outgoing.begun and self._fetched(outgoing.begun)
        # Not by search, which can be an hour behind.
        theirs = self._listed(
            self._api.invoices, customer=outgoing.customer, **_made(outgoing.since)
        )
        return _ours(outgoing.invoice, chain([begun] if begun else [], theirs))

    def _credit_note(self, outgoing: Outgoing) -> Object | None:
        return _ours(
            outgoing.invoice, self._listed(self._api.credit_notes, invoice=outgoing.corrects)
        )

    def _fetched(self, invoice_id: str) -> Object | None:
        return self._call(self._api.invoices.retrieve, invoice_id, may_be_missing=True) or None

    def settled(self, ids: Collection[str]) -> Iterator[Remote]:
        still_open = set()
        if len(ids) > 10:  # a page of a hundred costs as much as one
            still_open = {
                stripe_invoice["id"]
                for stripe_invoice in self._listed(self._api.invoices, status="open")
            }
        found = map(self._fetched, (stripe_id for stripe_id in ids if stripe_id not in still_open))
        return map(_remote, filter(None, found))

    def every(self, since: datetime | None) -> Iterator[Remote]:
        for api in (self._api.invoices, self._api.credit_notes):
            found = self._listed(api, **_made(since))
            yield from (
                _remote(stripe_invoice)
                for stripe_invoice in found
                if _NUMBER in (stripe_invoice["metadata"] or {})
            )

    def _listed(self, api: Any, **wanted: object) -> Iterator[Object]:
        # The SDK's own paging would go round the throttle.
        while True:
            page = self._call(api.list, {**wanted, "limit": 100})
            yield from page["data"]
            if not page["has_more"]:
                return
            wanted["starting_after"] = page["data"][-1]["id"]

    def _call(
        self, method: Any, *arguments: object, key: str | None = None, may_be_missing: bool = False
    ) -> Object:
        pauses = iter(_BACKOFF)
        while True:
            self._wait_for_turn()
            try:
                answer = method(*arguments, options={"idempotency_key": key} if key else {})
            except stripe.StripeError as error:
                if _is_replay(error.headers) or isinstance(error, stripe.IdempotencyError):
                    raise _KeyUsed from None
                if may_be_missing and error.http_status == 404:
                    return {}
                if error.http_status not in (None, 409, 429) or not (pause := next(pauses, 0)):
                    raise _explained(error) from None
                time.sleep(pause * random.uniform(0.5, 1))
                continue
            if _is_replay(answer.last_response.headers):  # what it made may since have been deleted
                raise _KeyUsed
            return dict(answer.last_response.data)

    def _wait_for_turn(self) -> None:
        with self._turn:
            time.sleep(max(self._next_at - time.monotonic(), 0))
            self._next_at = time.monotonic() + _BETWEEN_REQUESTS


def _is_replay(headers: Mapping[str, str] | None) -> bool:
    return any(name.lower() == "idempotent-replayed" for name in headers or {})


def _explained(error: stripe.StripeError) -> Failed:
    if error.http_status is None:
        return Unreachable("Stripe cannot be reached")
    if error.http_status == 401:  # its message would quote the key
        return Unreachable(f"Stripe does not take the key in {KEY}")
    kind = Unreachable if error.http_status in (403, 429) else Failed
    return kind(f"Stripe answered {error.http_status}: {str(error.user_message)[:300]}")


def _marks(invoice: Invoice) -> dict[str, str]:
    return {_NUMBER: str(invoice.number), _CHECKSUM: invoice.checksums.basis}


def _ours(invoice: Invoice, among: Iterator[Object]) -> Object | None:
    found = next(
        (
            stripe_invoice
            for stripe_invoice in among
            if (stripe_invoice["metadata"] or {}).get(_NUMBER) == invoice.number
        ),
        None,
    )
    if found and found["metadata"].get(_CHECKSUM) != invoice.checksums.basis:
        raise Failed(f"Stripe has another document with this number, {found['id']}")
    return found


def _remote(stripe_invoice: Object) -> Remote:
    code, state = stripe_invoice["currency"].upper(), stripe_invoice["status"]
    total = Decimal(stripe_invoice["total"]).scaleb(-_PLACES.get(code, 2), EXACT)
    if stripe_invoice["object"] == "credit_note":
        total, state = total.copy_negate(), "credited" if state == "issued" else state
    elif state == "paid" and (
        total < 0
        or stripe_invoice["pre_payment_credit_notes_amount"] >= stripe_invoice["total"] > 0
    ):
        state = "credited"
    elif state == "paid" and total and (stripe_invoice["ending_balance"] or 0) > 0:
        state = "carried"
    paid_at = stripe_invoice["status_transitions"]["paid_at"] if state == "paid" else None
    return Remote(
        id=stripe_invoice["id"],
        number=stripe_invoice["metadata"].get(_NUMBER, ""),
        checksum=stripe_invoice["metadata"].get(_CHECKSUM, ""),
        currency=code,
        total=total,
        state=state,
        url=stripe_invoice.get("hosted_invoice_url"),
        paid_at=paid_at and from_micros(paid_at * 1_000_000),
    )


def _minor(amount: Decimal, code: str) -> int:
    units = amount.scaleb(_PLACES.get(code, 2), EXACT)
    if units != int(units):
        raise Failed(f"Stripe cannot take exactly {plain(amount)} {code}")
    return int(units)


def _seconds(instant: datetime) -> int:
    return to_micros(instant) // 1_000_000


def _made(since: datetime | None) -> dict[str, object]:
    """With a day to spare, for clocks that differ."""
    return {"created": {"gte": _seconds(since - timedelta(days=1))}} if since else {}
