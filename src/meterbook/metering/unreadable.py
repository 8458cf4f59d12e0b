"""Says what is wrong with events that a meter cannot read."""

from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from meterbook.catalog.model import Meter
from meterbook.core import codec, formula
from meterbook.core.errors import did_you_mean
from meterbook.core.runtime.duckdb_sessions import duckdb_session, gathered
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.metering.sql import MISSPELLED, Fields, MeterSql

_EVENTS_AT_ONCE = 10_000


class Unreadable(Struct, frozen=True):
    seq: int
    meter: Meter
    customer: str
    start: int  # the event's time is from this, up to `end`
    end: int


def causes(view: View, events: Sequence[Unreadable]) -> list[str]:
    """For each: which event it is, and what is wrong with it. One scan finds them all."""
    if not events:
        return []
    places: dict[bytes, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    meters = {}
    for place, event in enumerate(events):
        meters[key := codec.encode_sorted(event.meter)] = event.meter
        places[key][event.seq].append(place)
    seqs, found = pa.array([event.seq for event in events], pa.int64()), [""] * len(events)
    times = ((event.customer, event.start, event.end) for event in events)
    hull = Scope.covering(times, {meter.event for meter in meters.values()})
    scope = Scope(hull.times, hull.types, pc.min(seqs).as_py() - 1, pc.max(seqs).as_py())
    scan = view.versions(scope, ["id", "occurred_at", "data"])
    wanted = (
        part.filter(pc.is_in(part["seq"], seqs)).select(["seq", "id", "occurred_at", "data"])
        for part in scan
    )
    with duckdb_session() as session:
        for part in gathered(wanted, _EVENTS_AT_ONCE):
            for key, meter in meters.items():
                its_own = part.filter(pc.is_in(part["seq"], pa.array(places[key], pa.int64())))
                session.register("events", its_own.append_column("whole", its_own["data"]))
                query, inputs = _query(meter)
                for seq, event_id, data, *texts in session.execute(query).fetchall():
                    named = dict(zip(inputs, texts, strict=True))
                    for place in places[key][seq]:
                        found[place] = _cause(meter, event_id, data, named)
    return found


def _query(meter: Meter) -> tuple[str, list[object]]:
    """And which of the meter's inputs each of its last columns is."""
    sql = MeterSql(meter, fields := Fields([meter]))
    inputs: dict[object, str] = {name: sql.text(name) for name in meter.fields}
    for expression in filter(None, [meter.expression, *meter.derivations.values()]):
        inputs |= sql.inputs(expression)
    columns = ", ".join(["seq", "id", "whole", *inputs.values()])
    return f"SELECT {columns} FROM ({fields.added_to('events')})", list(inputs)


def _cause(meter: Meter, event_id: str, data: str, texts: formula.Inputs) -> str:
    for name in meter.text_fields:
        if meter.longest_text and (length := len(texts[name] or "")) > meter.longest_text:
            return (
                f"in the event {event_id}, the field {name} has {length:,} characters, and a"
                f" dimension or a counted value may have {meter.longest_text:,}"
            )
    found = {name: None if text == MISSPELLED else text for name, text in texts.items()}
    try:
        for derivation in meter.derivations.values():
            formula.evaluate_text(derivation, found)
        meter.value_of(found)
    except ValueError as error:
        missing = [name for name in (*meter.value_fields, *meter.number_fields) if not found[name]]
        known = codec.decode_exact(data).keys()
        hint = did_you_mean(missing[0], known - {missing[0]}) if missing else ""
        return f"in the event {event_id}, {error}{hint}"
    if meter.refuses_negative_level:
        return f"the event {event_id} leaves the level below zero, with no allow_negative = true"
    return f"the event {event_id}"
