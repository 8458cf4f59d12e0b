"""Up to when the retention period has deleted each customer's events.

That time is sealed. No period that reaches into it is rated again, and the events that are left
in it, such as a level that carries on, can no longer be changed.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

from msgspec import Struct
from sqlalchemy import Connection, select

from meterbook.accounts.account import Membership
from meterbook.accounts.terms import Terms
from meterbook.core import codec
from meterbook.core.errors import Refused
from meterbook.core.instants import from_micros, rfc3339, to_micros
from meterbook.core.periods import Span
from meterbook.events.store.rewritten import DELETION
from meterbook.storage import rows
from meterbook.storage.schema import decisions, deletions


class Deletion(Struct, frozen=True, array_like=True):
    before: int = 0  # it took events that happened before this time
    through: int = 0  # and that had arrived by this cut

    def covers(self, occurred_at: int, seq: int) -> bool:
        return occurred_at < self.before and seq <= self.through


class _Decided(Struct, frozen=True):
    customers: dict[str, Deletion]


class Deletions(dict[str, Deletion]):
    def __missing__(self, customer: str) -> Deletion:
        return Deletion()

    def before(self, customer: str) -> datetime:
        return from_micros(self[customer].before)

    def reaching(
        self, customer: str, span: Span, children: Iterable[Membership] = ()
    ) -> str | None:
        """The customer, or a child whom they then paid for, who has lost events of that time."""
        theirs = ((its.child, its.span.within(span)) for its in children if its.span.overlaps(span))
        spans = ((name, its) for name, its in ((customer, span), *theirs) if name in self)
        return next((name for name, its in spans if to_micros(its.start) < self[name].before), None)

    def seals(self, terms: Terms) -> bool:
        return bool(self.reaching(terms.customer, terms.period, terms.children))

    def in_words(self, customer: str) -> str:
        when = rfc3339(self.before(customer))
        return f"the retention period has deleted the events of {customer} from before {when}"


def load(tx: Connection, customers: Collection[str] | None = None) -> Deletions:
    if customers and len(customers) > 1 and not tx.scalar(select(select(deletions).exists())):
        return Deletions()
    found = rows.among(tx, select(deletions), deletions.c.customer, customers)
    return Deletions({row.customer: Deletion(row.before, row.through) for row in found})


def of_periods(tx: Connection, periods: Iterable[Terms]) -> Deletions:
    return load(tx, {name for terms in periods for name in terms.customers})


def refuse_sealed(tx: Connection, periods: Collection[Terms]) -> None:
    deleted = of_periods(tx, periods)
    for terms in periods:
        if name := deleted.reaching(terms.customer, terms.period, terms.children):
            raise Refused(f"{terms.label} is sealed: {deleted.in_words(name)}")


def save(tx: Connection, changed: Mapping[str, Deletion]) -> None:
    listed = [
        {"customer": name, "before": its.before, "through": its.through}
        for name, its in changed.items()
    ]
    rows.put(tx, deletions, listed)


def as_decided(tx: Connection) -> Deletions:
    """From the chain, for `verify` to check the table against."""
    query = select(decisions.c.detail).where(decisions.c.kind == DELETION).order_by(decisions.c.seq)
    found = Deletions()
    for detail in tx.scalars(query):
        found.update(codec.decode(detail, _Decided).customers)
    return found
