"""The periods, closed or open, that bill one customer's usage."""

from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account
from meterbook.accounts.terms import Terms, reported_periods
from meterbook.core.periods import Span
from meterbook.events import deletions
from meterbook.invoicing import closed_periods
from meterbook.invoicing.closed_periods import ClosedPeriod
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.billability import Billability, Bounds
from meterbook.metering.queries import UsageQuery
from meterbook.storage.schema import periods


class PayerPeriod(Struct, frozen=True):
    terms: Terms
    bounds: Bounds = Bounds()
    closed: ClosedPeriod | None = None
    is_sealed: bool = False

    def query(self, up_to: Billability = Billability.BILLABLE) -> UsageQuery:
        return replace(UsageQuery.of(self.terms, self.bounds), up_to=up_to)


def periods_in(
    snapshot: Snapshot,
    accounts: Mapping[str, Account],
    span: Span,
    wanted: Callable[[Terms], bool] = lambda terms: True,
) -> list[PayerPeriod]:
    """Of those that overlap the span. A customer has one at a time for each subscription."""
    overlaps = periods.c.starts_at < span.end, periods.c.ends_at > span.start
    with snapshot.view.database.read() as tx:
        found = closed_periods.load(tx, *overlaps, customers=accounts).values()
        closed = [period for period in found if wanted(period.terms)]
        deleted = deletions.of_periods(tx, (period.terms for period in closed))
    every = [
        PayerPeriod(period.terms, bounds, period, deleted.seals(period.terms))
        for period, bounds in zip(
            closed, closed_periods.bounds_of(snapshot.view, closed), strict=True
        )
    ]
    return every + [
        PayerPeriod(terms)
        for account in accounts.values()
        for subscription in account.subscriptions
        for terms in reported_periods(snapshot.catalog, account.customer, subscription, span.end)
        if terms.period.overlaps(span) and wanted(terms)
    ]
