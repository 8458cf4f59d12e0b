"""The table of events: a file for each UTC day, with the events that count."""

from collections.abc import Collection, Generator, Iterator
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from meterbook.core.instants import DAY
from meterbook.events.corrections import with_standing
from meterbook.events.erasures import Erasure
from meterbook.events.event import STORED
from meterbook.events.store import chain, changes, rewritten
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.events.store.sorting import Sorter, sorter
from meterbook.events.store.view import View
from meterbook.storage import checked, schema
from meterbook.warehouse.deleted_events import ErasingOfDeleted
from meterbook.warehouse.destination import Destination
from meterbook.warehouse.tables import EVENTS, date_of

_ROWS_IN_A_GROUP, _ROWS_READ_BACK = 100_000, 2_000
_SORTED = STORED.append(pa.field("from_export", pa.bool_()))


def changed_days(view: View, after: int, exported: Collection[int]) -> set[int]:
    """A deletion for retention changes no day: the export keeps what the books let go."""
    if after >= view.cut:
        return set()
    days = {first // DAY for _, _, first, _ in changes.since(view, after, DAY)}
    with view.database.read() as tx:
        lately = schema.erasures.c.seq.between(after + 1, view.cut)
        erased = checked.load(tx, schema.erasures, Erasure, lately) if exported else []
    if theirs := {name: ALWAYS for erasure in erased for name in erasure.names}:
        for events in view.outline(Scope(theirs)):
            days.update(pc.unique(pc.divide(events["occurred_at"], DAY)).to_pylist())
        if _any_deleted(view):  # the books no longer know on which days those were
            days.update(exported)
    return days


def write_days(
    view: View, destination: Destination, days: Collection[int]
) -> Generator[int, None, None]:
    """Gives each day, in order, once it is written."""
    # A compacted segment spans a month, so a month's days are read together.
    for _, of_month in groupby(sorted(days), lambda day: date_of(day).replace(day=1)):
        together = list(of_month)
        with sorter(_SORTED) as events:
            events.add(_marked(part, False) for part in _standing(view, together))
            # Asked after the reading, since a deletion may have come during it.
            any_deleted = _any_deleted(view)
            for day in together:
                name = EVENTS.file_of_day(day)
                on_day = f"occurred_at >= {day * DAY} AND occurred_at < {(day + 1) * DAY}"
                if any_deleted and name in destination.sizes:
                    _add_deleted(view, destination, name, events, on_day)
                parts = events.ordered("customer, occurred_at, seq", _ROWS_IN_A_GROUP, on_day)
                destination.put(EVENTS, name, (part.select(STORED.names) for part in parts))
                yield day


def _standing(view: View, days: list[int]) -> Iterator[pa.Table]:
    wanted = pa.array(days, pa.int64())
    for events in view.standing(Scope(during=(days[0] * DAY, (days[-1] + 1) * DAY)), STORED.names):
        yield events.filter(pc.is_in(pc.divide(events["occurred_at"], DAY), wanted))


def _marked(events: pa.Table, from_export: bool) -> pa.Table:
    flags = pa.repeat(from_export, events.num_rows)
    return events.select(STORED.names).append_column("from_export", flags)


def _any_deleted(view: View) -> bool:
    with view.database.read() as tx:
        return bool(chain.last_decision(tx, rewritten.DELETION))


def _add_deleted(
    view: View, destination: Destination, name: str, events: Sorter, on_day: str
) -> None:
    """The events that only the day's old file still has, less what was voided or erased since."""
    with view.database.read() as tx:
        erasing = ErasingOfDeleted(tx)
    with destination.opened(EVENTS, name) as file:
        old = (pa.table(batch).cast(STORED) for batch in file.iter_batches(_ROWS_READ_BACK))
        standing = (with_standing(view, part).filter(pc.field("standing")) for part in old)
        events.add(_marked(erasing.events(part), True) for part in standing if part.num_rows)
    # By id and not by seq: a deleted event that is sent again may be stored anew.
    events.session.execute(f"""
        DELETE FROM events WHERE from_export AND {on_day} AND (customer, type, id) IN (
            SELECT (customer, type, id) FROM events WHERE NOT from_export AND {on_day})""")
