"""Whether an edit changes the charge for time that has already passed."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account
from meterbook.accounts.terms import Terms, elapsed_terms
from meterbook.catalog.model import Catalog, Meter
from meterbook.core.decimals import plain, total
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery
from meterbook.rating.period import Rating, rate
from meterbook.rating.routing import Router
from meterbook.rating.usage import Cell, Usage


class Repricing(Struct, frozen=True):
    customer: str
    period: str
    charge: str
    before: str
    after: str

    def __str__(self) -> str:
        where = f"{self.customer}, {self.period} so far"
        return f"{where}: {self.before} would become {self.after}, for {self.charge}"


def served(
    snapshot: Snapshot,
    catalog: Catalog,
    edited: Mapping[str, Account],
    among: Collection[str] | None = None,
) -> tuple[dict[str, Account], dict[str, Account]]:
    """The accounts that an edit may concern, with their defaults: before it, and after."""
    affected = among if catalog != snapshot.catalog else set(edited)
    supposed = snapshot.supposing(catalog, {**snapshot.stored_accounts, **edited})
    old, new = (side.accounts(snapshot.now, affected) for side in (snapshot, supposed))
    if catalog != snapshot.catalog:
        return old, new
    return {k: v for k, v in old.items() if k in edited}, {name: new[name] for name in edited}


def repricings(
    snapshot: Snapshot,
    catalog: Catalog,
    edited: Mapping[str, Account],
    old: Mapping[str, Account],
    new: Mapping[str, Account],
) -> list[Repricing]:
    """How the charge for open periods, up to now, differs under the new catalog and accounts."""
    view, now, pairs = snapshot.view, snapshot.now, []
    for name in old:
        for subscription in old[name].subscriptions:
            if subscription.id is None and name in edited and not edited[name].is_by_default:
                continue  # a customer is being added
            account = new.get(name)
            held = account.subscriptions if account else ()
            kept = [stored for stored in held if stored.id == subscription.id]
            before = elapsed_terms(snapshot.catalog, old[name], subscription, now)
            after = elapsed_terms(catalog, account, kept[0], now) if account and kept else []
            if before != after:
                pairs.append((before, [_reading_as(terms, snapshot.catalog) for terms in after]))
    queries = [UsageQuery.of(terms) for before, after in pairs for terms in (*before, *after)]
    usage = (measurement.usage for measurement in measure(view, queries))
    return [found for before, after in pairs for found in _compared(before, after, usage)]


def _reading_as(terms: Terms, old: Catalog) -> Terms:
    """The terms without new defaults for values, which only make unreadable events readable."""

    def without_new_defaults(name: str, meter: Meter) -> Meter:
        if not (earlier := old.meters.get(name)):
            return meter
        mended = {*earlier.value_fields, *earlier.number_fields} - earlier.default.keys()
        return replace(meter, default={k: v for k, v in meter.default.items() if k not in mended})

    return replace(terms, meters={k: without_new_defaults(k, v) for k, v in terms.meters.items()})


def _compared(
    before: Sequence[Terms], after: Sequence[Terms], usage: Iterator[Usage]
) -> Iterator[Repricing]:
    old = {terms.whole_period.start: (terms, rate(terms, next(usage))) for terms in before}
    new = {}
    for terms in after:
        measured, key = next(usage), terms.whole_period.start
        if key in old and old[key][1].unpriced:
            terms = _without_unpriced(old[key][0], terms, measured)
        new[key] = terms, rate(terms, measured)
    for key, (terms, _) in (old | new).items():
        # Line by line: a minimum can hide a new price until more usage comes.
        was, now = (_charges(*side[key]) if key in side else {} for side in (old, new))
        if changed := [what for what in was | now if was.get(what) != now.get(what)]:
            amounts = (side.get(changed[0], "0") for side in (was, now))
            yield Repricing(terms.customer, terms.label, changed[0], *amounts)


def _charges(terms: Terms, rating: Rating) -> dict[str, str]:
    amounts: dict[str, list[Decimal]] = defaultdict(list)
    for line in rating.lines:
        amounts[line.meter or f"the {line.kind}"].append(line.amount)
    sums = {what: total(its) for what, its in amounts.items()}
    return {
        what: f"{plain(amount)} {terms.currency.code}" for what, amount in sums.items() if amount
    }


def _without_unpriced(old: Terms, new: Terms, usage: Usage) -> Terms:
    """Take out what the old terms had no price for, and any new price that only it would pay."""

    steps, old_routers = new.steps, [Router(old, place) for place in range(len(old.slices))]

    def old_place(at: datetime) -> int | None:
        return next((place for place, part in enumerate(old.slices) if part.span.holds(at)), None)

    def had_no_price(meter: str, cell: Cell) -> bool:
        place = old_place(at := steps[cell[0]][1].start)
        if place is None or meter not in old.slices[place].plan.meters:
            return False
        values = tuple(map(named(meter, cell).get, old.meters[meter].dimensions))
        return old_routers[place].route(meter, values, at) is None

    def named(meter: str, cell: Cell) -> dict[str, str | None]:
        return new.meters[meter].named(cell[1])

    mended = set()
    for meter in new.meters:
        for cell in [cell for cell in usage[meter].tallies if had_no_price(meter, cell)]:
            del usage[meter].tallies[cell]
            mended.add(meter)
    slices = []
    for part in new.slices:
        known = (
            () if (place := old_place(part.span.start)) is None else old.slices[place].plan.prices
        )
        paid = {part.plan.price_for(m, named(m, cell)) for m in mended for cell in usage[m].tallies}
        prices = tuple(
            price
            for number, price in enumerate(part.plan.prices)
            if price.meter not in mended or price in known or number in paid
        )
        slices.append(replace(part, plan=replace(part.plan, prices=prices)))
    return replace(new, slices=tuple(slices))
