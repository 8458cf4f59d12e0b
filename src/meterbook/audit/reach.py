"""Which rating a line is part of, and which events its price takes."""

from bisect import bisect_right
from collections.abc import Callable
from datetime import datetime
from functools import cache

from meterbook.accounts.terms import Terms
from meterbook.core.periods import Span
from meterbook.invoicing.documents.inputs import InvoiceInputs, RatedPeriod
from meterbook.metering.billability import Bounds
from meterbook.rating.advance import lines_of
from meterbook.rating.lines import Line
from meterbook.rating.routing import router_of
from meterbook.rating.usage import Dimensions


def rated_period_of(inputs: InvoiceInputs, line: Line) -> RatedPeriod | None:
    """The rating that a line is part of. Seats in advance are rated as far as they are known."""
    if line.grant:
        return None
    if line.advance_for_period:
        ahead = inputs.advance_after
        is_rated = ahead and line.identity in {own.identity for own in lines_of(ahead)}
        return RatedPeriod(ahead, Bounds(), (), None, {}, {}) if ahead and is_rated else None
    for rated in inputs.rated_periods:
        if line.adjustment_for_period == (
            None if rated.billed is None else rated.terms.period.start
        ):
            return rated
    return None


def reach_of(terms: Terms, line: Line) -> tuple[Span, Callable[[Dimensions, datetime], bool]]:
    """The time whose events make a usage line's quantity, and which of them its price takes."""
    part, meter = terms.slices[line.slice or 0], terms.meters[line.meter or ""]
    router, starts = router_of(terms, line.slice or 0), [span.start for _, span in terms.steps]

    @cache
    def takes_from(dimensions: Dimensions, start: datetime) -> bool:
        route = router.route(line.meter or "", dimensions, start)
        return route is not None and route.ref == line.ref

    def takes(dimensions: Dimensions, at: datetime) -> bool:
        if at < starts[0]:  # a level that carries in may last into any step
            return any(takes_from(dimensions, start) for start in filter(part.span.holds, starts))
        step = starts[bisect_right(starts, at) - 1]
        return takes_from(dimensions, step if part.span.holds(step) else part.span.start)

    return terms.period if meter.is_level else part.span, takes
