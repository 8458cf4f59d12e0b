"""What a person needs to see before deciding on a held adjustment."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from meterbook.events.corrections import StoredEvent, current_view, find
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.invoicing import closed_periods
from meterbook.invoicing.late_usage import rerating
from meterbook.invoicing.late_usage.review_decisions import Reviews
from meterbook.invoicing.late_usage.reviews import Review
from meterbook.metering.queries import UsageQuery
from meterbook.metering.readings import billable_events
from meterbook.rating.lines import Line


class Held(Struct, frozen=True):
    review: Review
    # Each line of the period: as it has been billed, and as it now rates.
    lines: Sequence[tuple[Line | None, Line | None]] = ()
    changed: int = 0  # events that have come or gone since it was last billed
    events: Sequence[StoredEvent] = ()  # a page of them; those that have gone are not standing
    outdated: bool = False  # its events have changed since the review was opened


def held(log: Log, review_id: int, skip: int, limit: int) -> Held:
    review = Reviews(log).show(review_id)
    if review.kind != "late_usage" or review.state != "open":
        return Held(review)
    with log.database.read() as tx:
        period = closed_periods.find(tx, review.key)
    view = current_view(log)
    (now,) = rerating.rerate(view, [period])
    query = UsageQuery.of(period.terms, now.bounds)
    before, after = (
        _seqs(view_at_cut, query) for view_at_cut in (View(log.database, period.posted_cut), view)
    )
    changed = pa.concat_arrays(
        [
            mine.filter(pc.invert(pc.is_in(mine, other)))
            for mine, other in ((before, after), (after, before))
        ]
    )
    page = changed.sort()[skip : skip + limit].to_pylist()
    events = []
    if page:
        scope = Scope(
            dict.fromkeys(period.terms.customers, (0, query.edges[-1])),
            after=page[0] - 1,
            through=page[-1],
        )
        events = find(view, scope, pc.field("seq").isin(page))
    old, new = (
        {line.identity: line for line in side} for side in (period.billed, now.rating.lines)
    )
    lines = [(old.get(key), new.get(key)) for key in {**new, **old}]
    return Held(review, lines, len(changed), events, now.signature != review.signature)


def _seqs(view: View, query: UsageQuery) -> pa.Array:
    parts = billable_events(view, query) if query.meters else ()
    return pa.chunked_array(
        [chunk for part in parts for chunk in part["seq"].chunks], pa.int64()
    ).combine_chunks()
