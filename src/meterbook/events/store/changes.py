"""Where in event time the log has changed since it was last looked at."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection, select

from meterbook.core.instants import HOUR
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.storage import rows
from meterbook.storage.schema import imports, revisions, voided_imports


class Watch(Struct, frozen=True):
    """What matters for one customer: entries after a seq, about events before a time."""

    after: int
    before: int


class Move(Struct, frozen=True):
    """A correction that changed its event's time."""

    seq: int
    origin: int
    first_at: int
    occurred_at: int


def touched(
    view: View, watches: Mapping[str, Watch], within: int = HOUR
) -> dict[str, set[tuple[int, int]]]:
    """For each customer, first and last times that between them cover every change.

    No pair crosses a multiple of `within` microseconds.
    """
    found: dict[str, set[tuple[int, int]]] = defaultdict(set)
    after = min((watch.after for watch in watches.values()), default=view.cut)
    if after < view.cut:
        times = {customer: (0, watch.before) for customer, watch in watches.items()}
        for customer, seq, first, last in since(view, after, within, times):
            watch = watches.get(customer)
            if watch and seq > watch.after and first < watch.before:
                found[customer].add((first, last))
    return found


def earliest_by_customer(view: View, after: int) -> dict[str, int]:
    """The time of each customer's earliest event since a seq; -1 if one was voided or corrected."""
    if after >= view.cut:
        return {}
    earliest: dict[str, int] = {}
    for events in view.outline(Scope(after=after)):
        firsts = events.group_by("customer", use_threads=False).aggregate([("occurred_at", "min")])
        for customer, at in zip(*firsts.to_pydict().values(), strict=True):
            earliest[customer] = min(at, earliest.get(customer, at))
    return earliest | dict.fromkeys(revised_since(view, after), -1)


def revised_since(view: View, after: int) -> set[str]:
    """The customers of whose events some have been voided or corrected."""
    with view.database.read() as tx:
        since = revisions.c.seq.between(after + 1, view.cut)
        revised = set(tx.scalars(select(revisions.c.customer).where(since)))
        voided = _voided_imports(tx, after, view.cut)
    for void in voided:
        for events in view.outline(Scope(after=void.first_seq - 1, through=void.last_seq)):
            revised.update(pc.unique(events["customer"]).to_pylist())
    return revised


def streams_since(view: View, after: int, types: Collection[str]) -> set[tuple[str, str]]:
    """Each customer and type that has had an event since a seq."""
    found = set[tuple[str, str]]()
    for events in view.outline(Scope(types=types, after=after)):
        streams = events.group_by(["customer", "type"], use_threads=False).aggregate([])
        found.update(zip(*streams.to_pydict().values(), strict=True))
    return found


def _voided_imports(tx: Connection, after: int, through: int) -> Sequence[Any]:
    return tx.execute(
        select(voided_imports.c.seq, imports.c.id, imports.c.first_seq, imports.c.last_seq)
        .join(imports, imports.c.id == voided_imports.c.import_id)
        .where(voided_imports.c.seq.between(after + 1, through))
    ).all()


def everything(view: View) -> tuple[dict[str, set[tuple[int, int]]], Counter[str]]:
    """As `touched`, for a whole small log; and each customer's number of events."""
    found, counts = defaultdict(set), Counter[str]()
    for events in view.versions(Scope(), []):
        counts.update(events["customer"].to_pylist())
        for customer, _, first, last in _grouped(events, HOUR):
            found[customer].add((first, last))
    return found, counts


def since(
    view: View, after: int, within: int, times: Mapping[str, tuple[int, int]] | None = None
) -> Iterator[tuple[str, int, int, int]]:
    """Each change after a seq: its customer, its seq, and its first and last time.

    No change crosses a multiple of `within`. Only the events in `times` need be read.
    """
    for events in view.outline(Scope(times, after=after)):
        yield from _grouped(events, within)
    with view.database.read() as tx:
        voided = _voided_imports(tx, after, view.cut)
        revised = select(revisions.c.customer, revisions.c.seq, revisions.c.previous_at)
        recent = tx.execute(revised.where(revisions.c.seq.between(after + 1, view.cut))).all()
        # Voiding a correction may bring back any earlier version of its event.
        for void in voided:
            undone = select(revisions.c.origin).where(revisions.c.import_id == void.id)
            restored = tx.execute(revised.where(revisions.c.origin.in_(undone)))
            recent = [*recent, *((customer, void.seq, at) for customer, _, at in restored)]  # type: ignore[list-item]
    for customer, seq, at in recent:
        yield customer, seq, at, at
    for void in voided:
        scope = Scope(times, after=void.first_seq - 1, through=void.last_seq)
        for events in view.versions(scope, ["import_id"]):
            for customer, _, first, last in _grouped(
                events.filter(pc.field("import_id") == void.id), within
            ):
                yield customer, void.seq, first, last


def _grouped(events: pa.Table, within: int) -> Iterator[tuple[str, int, int, int]]:
    placed = events.append_column("place", pc.divide(events["occurred_at"], within))
    ends = [("seq", "max"), ("occurred_at", "min"), ("occurred_at", "max")]
    grouped = placed.group_by(["customer", "place"], use_threads=False).aggregate(ends)
    columns = ("customer", "seq_max", "occurred_at_min", "occurred_at_max")
    return zip(*(grouped[name].to_pylist() for name in columns), strict=True)


def moves(view: View, customers: Collection[str]) -> dict[str, list[Move]]:
    """The customers' corrections that put an event at another time than its first version's."""
    moved = select(revisions.c.origin).where(revisions.c.occurred_at != revisions.c.previous_at)
    query = select(revisions).where(revisions.c.origin.in_(moved), revisions.c.seq <= view.cut)
    found, first_at = defaultdict(list), dict[int, int]()
    with view.database.read() as tx:
        for row in rows.among(tx, query.order_by("seq"), revisions.c.customer, customers):
            first = first_at.setdefault(row.origin, row.previous_at)
            if row.occurred_at not in (None, first):
                found[row.customer].append(Move(row.seq, row.origin, first, row.occurred_at))
    return found
