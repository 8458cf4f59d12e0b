"""Makes one of our documents into an invoice at Stripe."""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from functools import partial
from itertools import chain
from zoneinfo import ZoneInfo

from meterbook.core.decimals import plain
from meterbook.core.instants import MICROSECOND
from meterbook.integrations.payments.processor import Failed, Outgoing
from meterbook.integrations.stripe.amounts import major, minor, tax_amount
from meterbook.integrations.stripe.client import (
    CHECKSUM,
    HELD,
    LINE,
    NUMBER,
    Client,
    Object,
    made,
    mark,
    marks,
    seconds,
    step_of,
)

_LONGEST_NUMBER, _LONGEST_DESCRIPTION = 26, 500
_LEAST_NOTICE = timedelta(hours=1)


class Billing:
    def __init__(self, client: Client, outgoing: Outgoing, collection: str) -> None:
        self._client, self._api, self._collection = client, client.api, collection
        self._outgoing, self._invoice = outgoing, outgoing.invoice

    def run(self, begun: Callable[[str], None]) -> None:
        client, outgoing = self._client, self._outgoing
        draft = client.once(step_of(self._invoice, "draft"), self._found, self._create)
        if draft["status"] != "draft":
            return
        begun(draft["id"])
        if draft["customer"] != outgoing.customer:
            raise Failed(f"its draft {draft['id']} is another customer's; delete it at Stripe")
        self._add_taxes(draft["id"], self._add_items(draft["id"]))
        if outgoing.is_held and not mark(draft, HELD):
            client.call(self._api.invoices.update, draft["id"], {"metadata": {HELD: "yes"}})
        asked = {"auto_advance": not outgoing.is_held}
        finalize = partial(client.call, self._api.invoices.finalize_invoice, draft["id"], asked)
        name = step_of(self._invoice, f"{draft['id']}-finalize")
        client.once(name, partial(self._finalized, draft["id"]), finalize)

    def _found(self) -> Object | None:
        client, outgoing = self._client, self._outgoing
        begun = outgoing.begun and client.invoice(outgoing.begun)
        # Not by search, which can be an hour behind.
        theirs = client.listed(
            self._api.invoices, customer=outgoing.customer, **made(outgoing.since)
        )
        for found in chain([begun] if begun else [], theirs):
            if mark(found, NUMBER) == self._invoice.number:
                if mark(found, CHECKSUM) != self._invoice.checksums.basis:
                    raise Failed(f"Stripe has another document with this number, {found['id']}")
                return found
        return None

    def _create(self, key: str) -> Object:
        invoice, number, now = self._invoice, str(self._invoice.number), self._client.now
        asked = {
            "customer": self._outgoing.customer,
            "currency": invoice.currency.lower(),
            "number": number if len(number) <= _LONGEST_NUMBER else None,
            "description": f"{number}: {invoice.period}",
            "collection_method": self._collection,
            "effective_at": seconds(invoice.issued_at) if invoice.issued_at <= now else None,
            "auto_advance": False,
            "automatic_tax": {"enabled": False},
            "discounts": "",
            "pending_invoice_items_behavior": "exclude",
            "metadata": marks(invoice),
        }
        if self._collection == "send_invoice":
            self._see_to_email()
            # Stripe takes no date in the past. A whole day is the same for two runs at once.
            zone = ZoneInfo(invoice.timezone)
            day = max(invoice.due_date, (now + _LEAST_NOTICE).astimezone(zone).date())
            asked["due_date"] = _last_second(day, zone)
            if day != invoice.due_date:
                asked["description"] = f"{asked['description']}. It was due on {invoice.due_date}."
        return self._client.call(self._api.invoices.create, asked, key=key)

    def _see_to_email(self) -> None:
        outgoing, api = self._outgoing, self._api.customers
        if self._client.call(api.retrieve, outgoing.customer).get("email"):
            return
        if not outgoing.email:
            raise Failed(
                f"Stripe sends invoices by email, and {outgoing.customer} has no address; give"
                f" {self._invoice.customer} an email, here or at Stripe"
            )
        self._client.call(api.update, outgoing.customer, {"email": outgoing.email})

    def _add_items(self, draft: str) -> list[str]:
        """Gives the id of each line's item."""
        client, api, code = self._client, self._api.invoice_items, self._invoice.currency

        def items() -> dict[str, Object]:
            return {mark(item, LINE): item for item in client.listed(api, invoice=draft)}

        there, ids = items(), []
        for place, line in enumerate(self._outgoing.lines, 1):
            asked = {
                "customer": self._outgoing.customer,
                "invoice": draft,
                "currency": code.lower(),
                "amount": minor(line.amount, code),
                "description": line.description[:_LONGEST_DESCRIPTION],
                "discountable": False,
                "period": {  # Stripe's includes its end
                    "start": seconds(line.period.start),
                    "end": seconds(line.period.end - MICROSECOND),
                },
                "metadata": {LINE: (name := str(place))},
            }
            item = there.get(name) or client.once(
                step_of(self._invoice, f"{draft}-{name}"),
                partial(lambda name: items().get(name), name),
                partial(client.call, api.create, asked),
                has_looked=True,
            )
            ids.append(item["id"])
        return ids

    def _add_taxes(self, draft: str, items: list[str]) -> None:
        """Only a line takes a tax amount, and an item does not. Setting one twice does no harm."""
        pairs = zip(items, self._outgoing.lines, strict=True)
        if not (taxes := {item: line.taxes for item, line in pairs if line.taxes}):
            return
        api, code = self._api.invoices, self._invoice.currency
        lines = [
            {"id": line["id"], "tax_amounts": [tax_amount(tax, code) for tax in its]}
            for line in self._client.listed(api.line_items, draft)
            if (its := taxes.get(_item_of(line)))
        ]
        try:
            self._client.call(api.update_lines, draft, {"lines": lines})
        except Failed:
            if (self._client.invoice(draft) or {}).get("status", "draft") == "draft":
                raise  # or another run has been quicker

    def _finalized(self, draft: str) -> Object | None:
        found, invoice = self._client.call(self._api.invoices.retrieve, draft), self._invoice
        if (there := major(found["total"], found["currency"])) != invoice.total:
            raise Failed(
                f"{draft} comes to {plain(there)} at Stripe, not {plain(invoice.total)};"
                " take out what was added to it there"
            )
        return None if found["status"] == "draft" else found


def _item_of(line: Object) -> str:
    return str(((line["parent"] or {}).get("invoice_item_details") or {}).get("invoice_item"))


def _last_second(day: date, zone: ZoneInfo) -> int:
    return seconds(datetime.combine(day + timedelta(days=1), time(), zone)) - 1
