"""Why each pair of bills differs. Many are worked out together, so that they share each scan."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace

from meterbook.catalog.model import Meter
from meterbook.core.decimals import ZERO, minus, plain, round_half_up, total, trimmed
from meterbook.core.display import counted, named, shown, some
from meterbook.core.instants import from_micros, to_micros
from meterbook.events.store.scope import Scope
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.measure import measure
from meterbook.metering.queries import Measurement, UsageQuery
from meterbook.rating.period import rate
from meterbook.shadowing import examples
from meterbook.shadowing.as_seen import AsSeen, Deliveries, Repeats, Scenario, arrivals, of_each
from meterbook.shadowing.examples import Example, Wanted
from meterbook.shadowing.fitting import Fit, Fitting, Omission
from meterbook.shadowing.our_bills import OurPeriod
from meterbook.shadowing.pairing import Pair

Reason = Literal[
    "late",
    "repeated",
    "unpriced",
    "tax",
    "fee",
    "discount",
    "minimum",
    "prepaid",
    "manual",
    "rounding",
]

_LEFT_OUT = {
    "fee": "the fee",
    "discount": "the discount",
    "minimum": "the top-up to the minimum",
    "prepaid": "the prepaid credit that we draw",
    "manual": "our one-off charges and credits",
}


class Cause(Struct, kw_only=True):
    reason: Reason
    amount: Decimal  # its part of the difference
    detail: str
    event_count: int = 0
    events: Sequence[Example] = ()  # the first of them


# A cause, and how to find its events.
_Found = tuple[Cause, Wanted | None]


def causes(
    snapshot: Snapshot,
    pairs: Sequence[Pair],
    periods: Mapping[str, Sequence[OurPeriod]],
    most_events: int,
) -> list[list[Cause]]:
    """For each pair. `periods` are all of each customer's."""
    deliveries, found = Deliveries(snapshot.view), [list[Cause]() for _ in pairs]
    for wave in _waves(pairs):
        fittings = [Fitting(pairs[place]) for place in wave]
        fits = _fits(deliveries, fittings)
        unpriced = _not_in_any_plan(snapshot, [its.pair for its in fittings], periods)
        wanted = []
        for place, *its in zip(wave, fittings, fits, unpriced, strict=True):
            for cause, events in _causes(*its):  # type: ignore[arg-type]
                found[place].append(cause)
                wanted += [(cause, events)] if events and most_events else []
        listed = examples.find(deliveries, [events for _, events in wanted], most_events)
        for (cause, _), events_of_it in zip(wanted, listed, strict=True):
            cause.events = events_of_it
    return found


def _waves(pairs: Sequence[Pair]) -> list[list[int]]:
    """The places of pairs that share no customer, since a scan has one scenario for each."""
    waves, next_wave = defaultdict(list), Counter[str]()
    for place, pair in sorted(enumerate(pairs), key=lambda numbered: numbered[1].start):
        if pair.theirs and pair.periods and not any(its.is_sealed for its in pair.periods):
            wave = max(next_wave[name] for name in _customers(pair))
            waves[wave].append(place)
            next_wave |= Counter(dict.fromkeys(_customers(pair), wave + 1))
    return [*waves.values()]


def _customers(pair: Pair) -> list[str]:
    return [*dict.fromkeys(name for period in pair.periods for name in period.terms.customers)]


def _queries(pair: Pair) -> list[UsageQuery]:
    return [UsageQuery.of(period.terms, period.bounds) for period in pair.periods]


def _fits(deliveries: Deliveries, fittings: Sequence[Fitting]) -> list[Fit]:
    late, fits = _late_arrivals(deliveries, [its.pair for its in fittings]), dict[int, Fit]()
    searches = [
        its.search(times, deliveries.kinds) for its, times in zip(fittings, late, strict=True)
    ]
    asked = {place: next(search) for place, search in enumerate(searches)}
    while asked:
        pairs = {place: fittings[place].pair for place in asked}
        scenarios = {name: asked[n] for n, pair in pairs.items() for name in _customers(pair)}
        queries = [query for pair in pairs.values() for query in _queries(pair)]
        measured = iter(measure(AsSeen(deliveries, scenarios), queries))
        for place, pair in pairs.items():
            try:
                asked[place] = searches[place].send([next(measured) for _ in pair.periods])
            except StopIteration as ended:
                fits[place] = ended.value
                del asked[place]
    return [fits[place] for place in range(len(fittings))]


def _late_arrivals(deliveries: Deliveries, pairs: Sequence[Pair]) -> list[list[int]]:
    """For each pair, the times at which its events came after its end, in order."""
    places = {name: place for place, pair in enumerate(pairs) for name in _customers(pair)}
    starts = {name: to_micros(pairs[place].start) for name, place in places.items()}
    ends = {name: to_micros(pairs[place].end) for name, place in places.items()}
    types = {m.event for pair in pairs for its in pair.periods for m in its.terms.meters.values()}
    scope, found = Scope({name: (starts[name], ends[name]) for name in places}, types), []
    for events in deliveries.view.standing(scope, ["ingested_at", "data"]):
        at, end, arrived = events["occurred_at"], of_each(events, ends), arrivals(events)
        is_in = pc.and_(pc.greater_equal(at, of_each(events, starts)), pc.less(at, end))
        late = pa.table({"place": of_each(events, places), "at": arrived})
        late = late.filter(pc.and_(is_in, pc.greater(arrived, end)))
        found.append(late.group_by(["place", "at"]).aggregate([]))
    times = [list[int]() for _ in pairs]
    if found:
        for its in (
            pa.concat_tables(found).group_by("place").aggregate([("at", "distinct")]).to_pylist()
        ):
            times[its["place"]] = sorted(its["at_distinct"])
    return times


def _not_in_any_plan(
    snapshot: Snapshot, pairs: Sequence[Pair], periods: Mapping[str, Sequence[OurPeriod]]
) -> list[tuple[UsageQuery, Measurement]]:
    """For each pair, the usage of meters that no plan of theirs prices, and of types with none."""
    streams, queries = snapshot.view.streams({n for its in pairs for n in _customers(its)}), []
    meters = snapshot.catalog.meters
    for pair in pairs:
        terms = pair.periods[0].terms
        beside = (its.terms for its in periods[pair.customer])
        priced = {
            name for its in beside if its.period.overlaps(terms.period) for name in its.meters
        }
        types = {kind for name in terms.customers for kind in streams.get(name, ())}
        others = {kind: Meter(kind, "count") for kind in types - {m.event for m in meters.values()}}
        others |= {
            name: meter
            for name, meter in meters.items()
            if meter.billable and meter.event in types and name not in priced
        }
        queries.append(UsageQuery(terms.customer, [terms.period], others, children=terms.children))
    return [*zip(queries, measure(snapshot.view, queries), strict=True)]


def _causes(fitting: Fitting, fit: Fit, others: tuple[UsageQuery, Measurement]) -> Iterator[_Found]:
    """Each has the amount that it adds to those before it."""
    scenario, omission, queries = fit.scenario, fit.omission, _queries(fitting.pair)
    missing = Scenario(scenario.cutoff)
    steps = [Fit(), Fit(missing), Fit(scenario), Fit(scenario, replace(omission, tax=False)), fit]
    late, repeated, omitted, tax = (
        minus(fitting.rest(before), fitting.rest(after)) for before, after in pairwise(steps)
    )
    every, in_time, seen = (
        sum(sum(its.events.values()) for its in fitting.measured[step.scenario])
        for step in steps[:3]
    )
    if late:
        when = shown(from_micros(scenario.cutoff))
        detail = f"They have missed {counted(every - in_time, 'event')} that arrived after {when}."
        cause = Cause(reason="late", amount=late, detail=detail, event_count=every - in_time)
        yield cause, Wanted(queries, arrived_after=scenario.cutoff)
    if repeated:
        detail = f"They have counted {counted(seen - in_time, 'repeat')} as new usage."
        cause = Cause(reason="repeated", amount=repeated, detail=detail, event_count=seen - in_time)
        yield cause, Wanted(queries, repeats=Repeats(scenario.repeats))
    if omitted and omission.kind:
        detail = f"Their total is ours without {_LEFT_OUT[omission.kind]}."
        yield Cause(reason=omission.kind, amount=omitted, detail=detail), None
    elif omitted:
        yield _unpriced_there(fitting, fit, omitted)
    if tax:
        yield Cause(reason="tax", amount=tax, detail="Their total has no tax in it."), None
    if ZERO < (rest := fitting.rest(fit)).copy_abs() <= fitting.rounding:
        detail = "Billers round each line in their own way."
        yield Cause(reason="rounding", amount=rest, detail=detail), None
    elif rest < 0:
        yield from _unpriced_here(fitting, others, rest)


def _unpriced_there(fitting: Fitting, fit: Fit, amount: Decimal) -> _Found:
    omission, counts = fit.omission, [0]
    for period, measured in zip(fitting.pair.periods, fitting.measured[fit.scenario], strict=True):
        for name, usage in measured.usage.items():
            meter = period.terms.meters[name]
            cells = [cell for cell in usage.tallies if omission.takes(name, meter, cell[1])]
            counts.append(usage.events(cells))
    what = omission.meter or f"usage with {named(dict(filter(None, [omission.dimension])))}"
    detail = f"They have billed nothing for {what}."
    cause = Cause(reason="unpriced", amount=amount, detail=detail, event_count=max(counts))
    return cause, Wanted(_queries(fitting.pair), among=[omission])


def _unpriced_here(
    fitting: Fitting, others: tuple[UsageQuery, Measurement], rest: Decimal
) -> Iterator[_Found]:
    """Nothing says what it is worth, so it is taken to be the rest, and the price is shown."""
    found: list[tuple[str, Decimal, int, Omission]] = []
    for period, measured in zip(fitting.pair.periods, fitting.measured[Scenario()], strict=True):
        whole = period.terms.whole_period.micros
        for name, cells in rate(period.terms, measured.usage).unpriced.items():
            usage, meter = measured.usage[name], period.terms.meters[name]
            for values in dict.fromkeys(values for _, values in cells):
                own = [cell for cell in cells if cell[1] == values]
                what = f"{name} with {named(meter.named(values))}"
                found.append(
                    (
                        what,
                        usage.quantity(own, whole),
                        usage.events(own),
                        Omission(cell=(name, values)),
                    )
                )
    query, beside = others
    queries = _queries(fitting.pair) if found else [query]
    for name, usage in () if found else beside.usage.items():
        if quantity := usage.quantity(usage.tallies, query.slices[0].micros):
            found.append((name, quantity, usage.events(usage.tallies), Omission(meter=name)))
    if not found:
        return
    listed = some([f"{shown(quantity)} of {what}" for what, quantity, *_ in found])
    detail = f"We have no price for {listed}."
    if len(found) == 1 and (quantity := found[0][1]):
        price = trimmed(round_half_up(-Fraction(rest) / Fraction(quantity), 9))
        detail += f" They seem to charge {plain(price)} each, with any tax."
    by_meter = defaultdict[str | None, list[int]](list)
    for *_, events, omission in found:
        by_meter[omission.cell[0] if omission.cell else omission.meter].append(events)
    events = max(map(sum, by_meter.values()))
    cause = Cause(reason="unpriced", amount=rest, detail=detail, event_count=events)
    yield cause, Wanted(queries, among=[omission for *_, omission in found])


def unexplained(difference: Decimal, found: Sequence[Cause]) -> Decimal:
    return minus(difference, total(cause.amount for cause in found))
