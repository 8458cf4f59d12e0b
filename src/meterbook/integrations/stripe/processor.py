"""Stripe, through its own SDK."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from urllib.parse import urlsplit

from meterbook.catalog.model import SyncRule
from meterbook.core.addresses import is_loopback
from meterbook.core.errors import Refused
from meterbook.integrations.payments.lines import OutgoingLine, folded
from meterbook.integrations.payments.processor import Hint, Outgoing, Remote, Snapshot
from meterbook.integrations.stripe import amounts, events, settling
from meterbook.integrations.stripe.billing import Billing
from meterbook.integrations.stripe.client import HELD, KEY, URL, Client
from meterbook.integrations.stripe.reading import Reading
from meterbook.invoicing.documents.invoice import Invoice

_MOST_ITEMS = 250


class StripeProcessor:
    def __init__(self, settings: Mapping[str, str], rule: SyncRule) -> None:
        self._key, self._url = settings.get(KEY, "").strip(), settings.get(URL)
        self._secret = settings.get(events.SECRET, "").strip()
        self._rule, self._client = rule, Client(self._key, self._url)
        self._records: dict[str, bool] = {}

    def is_live(self) -> bool:
        if not self._key.startswith(("sk_", "rk_")):
            raise Refused(f"set {KEY} to a secret or restricted key of the Stripe account")
        address = urlsplit(self._url or "https://")
        if address.scheme != "https" and not is_loopback(address.hostname or ""):
            raise Refused(f"{URL} must be https, or on this machine")
        return not self._key.startswith(("sk_test_", "rk_test_"))

    def fit(self, invoice: Invoice, lines: Sequence[OutgoingLine]) -> Sequence[OutgoingLine]:
        amounts.check_total(invoice)
        return amounts.in_whole_units(invoice, folded(lines, _MOST_ITEMS))

    def read(
        self, customer: str | None, known: Collection[str], since: datetime | None
    ) -> Snapshot:
        return Reading(self._client, since, self._records).of_customer(customer, known)

    def read_all(self, since: datetime | None) -> Snapshot:
        return Reading(self._client, since, self._records).of_all()

    def bill(self, outgoing: Outgoing, begun: Callable[[str], None]) -> None:
        Billing(self._client, outgoing, self._rule.collection).run(begun)

    def credit(self, note: Invoice, against: Remote, amount: Decimal, turn: int) -> None:
        settling.credit(self._client, note, against, amount, turn)

    def waive(self, cause: Invoice, invoice: Remote, amount: Decimal, turn: int) -> None:
        settling.waive(self._client, cause, invoice, amount, turn)

    def change_balance(
        self, cause: Invoice, customer: str, amount: Decimal, turn: int, is_adjustment: bool
    ) -> None:
        settling.change_balance(self._client, cause, customer, amount, turn, is_adjustment)

    def report_payment(self, invoice: Remote, amount: Decimal) -> None:
        settling.report_payment(self._client, invoice, amount)

    def release(self, invoice: Remote) -> None:
        client, api = self._client, self._client.api.invoices
        if self._rule.collection == "send_invoice":  # Stripe's own email goes as it finalizes
            client.call(api.send_invoice, invoice.id)
        client.call(api.update, invoice.id, {"auto_advance": True, "metadata": {HELD: ""}})

    def give_up(self, invoice: Remote) -> None:
        self._client.call(self._client.api.invoices.mark_uncollectible, invoice.id)

    def discard(self, draft: Remote) -> None:
        self._client.call(self._client.api.invoices.delete, draft.id, may_be_missing=True)

    def events(self, cursor: str | None) -> tuple[Sequence[Hint] | None, str]:
        return events.since(self._client, cursor)

    def has_webhooks(self) -> bool:
        return bool(self._secret)

    def webhook(self, body: bytes, signature: str) -> Hint | None:
        return events.signed(body, signature, self._secret)
