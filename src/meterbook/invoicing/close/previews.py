"""Holds a close for some customers to the documents that a person last previewed for them."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct
from sqlalchemy import Connection

from meterbook.core import codec
from meterbook.core.errors import Fields, Refused
from meterbook.events import shown
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents.invoice import Invoice

CHANGED = "what is due has changed since you looked, so nothing was issued; look at it again"


class _Previewed(Struct, frozen=True):
    totals: str
    checksum: str

    @classmethod
    def of(cls, documents: Sequence[Invoice]) -> "_Previewed":
        """By all that the customer will read, apart from numbers and the day of issue."""
        said = [
            (
                *(its.kind, its.period_start, its.seller, its.bill_to, its.taxes, its.total),
                [
                    (n.description, n.quantity, n.unit_price, n.amount, n.breakdown)
                    for n in its.lines
                ],
            )
            for its in documents
        ]
        totals = " and ".join(f"{its.total:,f} {its.currency}" for its in documents)
        return cls(totals or "nothing", codec.checksum(said))


def checksum_of(documents: Sequence[Invoice]) -> str:
    """For a caller who keeps their own preview, such as one page among several that are open."""
    return codec.checksum(_Previewed.of(documents))


def check_against(reviewed: str, documents: Sequence[Invoice]) -> None:
    if checksum_of(documents) != reviewed:
        raise Refused(CHANGED)


def _by_customer(customers: Iterable[str], documents: Iterable[Invoice]) -> dict[str, _Previewed]:
    theirs = {name: list[Invoice]() for name in customers}
    for document in documents:
        theirs.setdefault(document.customer, []).append(document)
    return {name: _Previewed.of(own) for name, own in theirs.items()}


def _subject(customer: str) -> str:
    return f"close {customer}"


def remember(log: Log, named: Collection[str], documents: Sequence[Invoice]) -> None:
    if found := _by_customer(named, documents):
        shown.remember_all(log, {_subject(name): its for name, its in found.items()})


def check(tx: Connection, actor: str, named: Collection[str], documents: Sequence[Invoice]) -> None:
    for name, now in _by_customer(named, documents).items():
        if (seen := shown.last(tx, _subject(name), actor, _Previewed)) and seen != now:
            change = (
                f"from {seen.totals} to {now.totals}"
                if seen.totals != now.totals
                else "in its details"
            )
            raise Refused(
                f"what is due has changed since the preview, {change}; look at it again with ",
                Fields("dry_run"),
            )


def forget(tx: Connection, issued: Iterable[Invoice]) -> None:
    shown.forget(tx, *{_subject(invoice.customer) for invoice in issued})
