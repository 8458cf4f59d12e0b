"""What past periods would have cost under another catalog."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account
from meterbook.accounts.catalog_file import CatalogFile
from meterbook.accounts.checks import problems_of
from meterbook.accounts.families import with_children
from meterbook.accounts.listing import as_listed
from meterbook.accounts.terms import Terms, reported_periods
from meterbook.catalog.model import Catalog
from meterbook.core.decimals import minus
from meterbook.core.errors import InvalidTerms
from meterbook.core.instants import EARLIEST, When, instant_of
from meterbook.core.money import Currency
from meterbook.events import deletions
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery
from meterbook.rating.period import rate


class PriceEffect(Struct, frozen=True):
    """Both sides are before tax, and rate every event that now stands, however late it was."""

    customer: str
    currency: str
    periods: int
    current: Decimal
    simulated: Decimal
    difference: Decimal
    left_out: Sequence[str]  # meters with usage that the other catalog cannot read or price


def simulate_prices(
    log: Log, file: CatalogFile, start: When | None, end: When | None
) -> list[PriceEffect]:
    """Over the periods that began at or after `start`, and had ended by `end`."""
    snapshot = Snapshot.take(log)
    view, since = snapshot.view, instant_of(start) if start else EARLIEST
    until = min(instant_of(end), snapshot.now) if end else snapshot.now
    with log.database.read() as tx:
        frozen = [period.terms for period in closed_periods.each(tx)]
        deleted = deletions.load(tx)
    served = snapshot.accounts(until)
    old = [*frozen, *_periods(snapshot.catalog, served, until)]
    supposed = snapshot.supposing(file.catalog, _from_scratch(snapshot, file))
    new = _periods(file.catalog, supposed.accounts(until), until)
    sides = [
        [terms for terms in side if since <= terms.period.start and terms.period.end <= until]
        for side in (old, new)
    ]
    sides = _over_the_same_time([[its for its in side if not deleted.seals(its)] for side in sides])
    amounts: dict[tuple[str, Currency], list[list[Decimal]]] = defaultdict(lambda: [[], []])
    left_out: dict[str, set[str]] = defaultdict(set)
    measured = iter(measure(view, [UsageQuery.of(terms) for side in sides for terms in side]))
    for place, side in enumerate(sides):
        for terms in side:
            rating = rate(terms, usage := next(measured).usage)
            amounts[terms.customer, terms.currency][place].append(rating.amount)
            if place:
                left_out[terms.customer].update(
                    rating.unpriced, (k for k, v in usage.items() if v.unreadable)
                )
    effects = []
    for (customer, currency), both in amounts.items():
        was, would = map(currency.total, both)
        periods = max(map(len, both))
        effects.append(
            PriceEffect(
                customer,
                currency.code,
                periods,
                was,
                would,
                minus(would, was),
                sorted(left_out[customer]),
            )
        )
    return sorted(effects, key=lambda effect: (effect.customer, effect.currency))


def _over_the_same_time(sides: list[list[Terms]]) -> list[list[Terms]]:
    """Where a customer's periods differ in length, keep those between shared boundaries."""
    edges: list[dict[str, set[datetime]]] = [defaultdict(set) for _ in sides]
    for its, side in zip(edges, sides, strict=True):
        for terms in side:
            its[terms.customer] |= {terms.period.start, terms.period.end}
    lengths = {(terms.customer, terms.slices[-1].plan.interval) for side in sides for terms in side}
    differing = Counter(customer for customer, _ in lengths)

    def is_shared(terms: Terms) -> bool:
        shared = edges[0][terms.customer] & edges[1][terms.customer]
        within = bool(shared) and min(shared) <= terms.period.start < terms.period.end <= max(
            shared
        )
        return differing[terms.customer] == 1 or within

    return [list(filter(is_shared, side)) for side in sides]


def _from_scratch(snapshot: Snapshot, file: CatalogFile) -> dict[str, Account]:
    """The accounts under the other catalog, as if nothing had been invoiced."""
    if file.problems:
        raise InvalidTerms(file.problems)
    default, accounts = file.catalog.default_subscription, {}
    for name, account in snapshot.stored_accounts.items():
        held = [replace(subscription, progress=None) for subscription in account.subscriptions]
        held = [
            replace(subscription, plan=default.plan)
            if default and subscription.default_start
            else subscription
            for subscription in held
        ]
        accounts[name] = replace(account, subscriptions=tuple(held))
    listed = {
        its.customer.id: as_listed(accounts.get(its.customer.id), its) for its in file.listings
    }
    accounts |= with_children(accounts, listed)
    if problems := [
        problem
        for account in accounts.values()
        for problem in problems_of(file.catalog, account, None)
    ]:
        raise InvalidTerms(problems)
    return accounts


def _periods(catalog: Catalog, accounts: Mapping[str, Account], until: datetime) -> Iterator[Terms]:
    for account in accounts.values():
        for subscription in account.subscriptions:
            yield from reported_periods(catalog, account.customer, subscription, until)
