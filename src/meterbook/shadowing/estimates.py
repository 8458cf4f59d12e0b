"""What the invoices would be of periods that have no preview. They draw on no grant."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from meterbook.accounts.account import Customer, Subscription
from meterbook.accounts.terms import Terms, open_periods
from meterbook.core.instants import FOREVER
from meterbook.invoicing.seats import with_seats
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery
from meterbook.rating.adjustments import reversal
from meterbook.rating.advance import lines_of, with_taxes
from meterbook.rating.lines import Line
from meterbook.rating.period import rate
from meterbook.shadowing.parts import Part, key_of

_AHEAD = ("advance", "opening", "within")


def add_estimates(
    snapshot: Snapshot,
    estimated: Sequence[tuple[Customer, Subscription, Terms]],
    parts: Mapping[str, list[Part]],
) -> None:
    """Give each subscription's periods in order. `parts` are by customer."""
    periods, following = (
        [its for *_, its in estimated],
        [_next(snapshot, *its) for its in estimated],
    )
    measured = measure(snapshot.view, [*map(UsageQuery.of, periods)])
    fees, next_fees = _fees_at_start(snapshot, periods), _fees_at_start(snapshot, following)
    keys = {*map(key_of, periods)}
    for place, terms in enumerate(periods):
        own, key = parts[terms.customer], key_of(terms)
        if fees[place] and not any(its.period == key and its.kind in _AHEAD for its in own):
            own.append(Part.of("opening", terms, fees[place]))
        ahead = [
            line for its in own if its.period == key and its.kind in _AHEAD for line in its.lines
        ]
        billed = [reversal(line) for line in ahead if line.kind not in ("prepaid", "manual")]
        rated = with_taxes(terms, rate(terms, measured[place].usage).lines)
        own.append(Part.of("own", terms, [*rated, *billed]))
        if (later := following[place]) and next_fees[place]:
            fee, is_ours = Part.of("advance", later, next_fees[place]), key_of(later) not in keys
            own.append(replace(fee, billed_at=terms.period.start, is_billed_again=is_ours))


def _next(snapshot: Snapshot, customer: Customer, own: Subscription, terms: Terms) -> Terms | None:
    if not snapshot.catalog.bills_ahead:
        return None
    rest = replace(own, bill_from=terms.period.end, progress=None)
    later = next(open_periods(snapshot.catalog, customer, rest, FOREVER), None)
    return later and snapshot.taxes.on(later, customer, terms.period.end)


def _fees_at_start(snapshot: Snapshot, periods: Sequence[Terms | None]) -> list[list[Line]]:
    """As each is billed when it begins: as if its first plan and its first seats were to last."""
    begun = [
        its and replace(its, slices=(replace(its.slices[0], span=its.period),)) for its in periods
    ]
    return [
        lines_of(
            its and replace(its, levels=(*(n for n in its.levels if n.since <= its.period.start),))
        )
        for its in with_seats(snapshot.view, begun)
    ]
