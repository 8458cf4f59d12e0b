"""Which stored events the retention period takes."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial, reduce

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import select

from meterbook.catalog import catalog_store
from meterbook.catalog.model import Meter
from meterbook.core.instants import DAY, from_micros
from meterbook.events.store import chain
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.metering import levels
from meterbook.metering.aggregations.base import CarriedLevel
from meterbook.metering.queries import key_of
from meterbook.storage.schema import revisions, voided_imports

COLUMNS = ["corrects", "import_id"]  # that the choice needs, beside those that every reader gets


class OldEvents:
    """Those from before each customer's time, but for levels. It judges each event alone."""

    def __init__(self, view: View, before: Mapping[str, int], through: int) -> None:
        self._through = through
        self._customers = pa.array(before, pa.string())
        self._times = pa.array(before.values(), pa.int64())
        with view.database.read() as tx:
            meters = (m for its in catalog_store.every_version(tx) for m in its.meters.values())
            self._levels = [*{key_of(m): m for m in meters if m.carries_over}.values()]
        self.scope = Scope({name: (0, time) for name, time in before.items()}, through=through)

    def __call__(self, events: pa.Table) -> pa.Array:
        before = pc.take(self._times, pc.index_in(events["customer"], self._customers))
        return reduce(
            pc.and_,
            [
                pc.less(events["occurred_at"], pc.fill_null(before, 0)),
                pc.less_equal(events["seq"], self._through),
                pc.invert(self._stays(events)),
            ],
        )

    def _stays(self, events: pa.Table) -> pa.Array:
        """Every close reads a level from its beginning."""
        return _is_of(events, self._levels)


class DeletableEvents(OldEvents):
    """Of a level, it also takes the reports that a later one has replaced."""

    def __init__(self, view: View, before: Mapping[str, int], through: int) -> None:
        super().__init__(view, before, through)
        self._sums = [meter for meter in self._levels if not _is_replaced_by_each_report(meter)]
        with view.database.read() as tx:
            revised = tx.execute(select(revisions)).all()
            voided = tx.execute(select(voided_imports)).all()
            cut_at = cache(partial(chain.cut_at, tx))
            # Every document that can still be recomputed has a later cut than this.
            settled = {
                name: (time, min(through, cut_at(from_micros((time // DAY - 1) * DAY))))
                for name, time in (before.items() if self._levels else ())
            }
        self._revised = _seqs({seq for row in revised for seq in (row.seq, row.origin)})
        # An event's versions stay or go together.
        self._with_a_later_version = _seqs(
            {
                row.origin
                for row in revised
                if row.seq > through
                or max(row.previous_at, row.occurred_at or 0) >= before.get(row.customer, 0)
            }
        )
        earliest = min((cut for _, cut in settled.values()), default=0)
        self._voided_lately = _seqs([row.import_id for row in voided if row.seq > earliest])
        replaced = (meter for meter in self._levels if meter not in self._sums)
        in_force = (levels.still_in_force(view, its, settled, self._revised) for its in replaced)
        self._in_force = pa.concat_arrays([self._revised, *in_force])

    def _stays(self, events: pa.Table) -> pa.Array:
        is_needed = pc.or_(
            pc.is_in(events["seq"], self._in_force),
            pc.is_in(events["import_id"], self._voided_lately),
        )
        origins = pc.coalesce(events["corrects"], events["seq"])
        return reduce(
            pc.or_,
            [
                _is_of(events, self._sums),
                pc.and_(_is_of(events, self._levels), is_needed),
                pc.is_in(origins, self._with_a_later_version),
            ],
        )


def _is_replaced_by_each_report(meter: Meter) -> bool:
    return isinstance(meter.aggregator, CarriedLevel) and meter.aggregator.event_replaces_level


def _is_of(events: pa.Table, meters: Sequence[Meter]) -> pa.Array:
    return pc.is_in(events["type"], pa.array({meter.event for meter in meters}, pa.string()))


def _seqs(numbers: Collection[int]) -> pa.Array:
    return pa.array(list(numbers), pa.int64())
