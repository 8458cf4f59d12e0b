"""Continuous aggregates: a summary for each meter, customer and UTC day, with a checksum.

They serve `usage`, balances and limits, and so set the amount of an interim invoice. A period's
own invoice, which takes that off again, is never made from them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, bindparam, delete, select, update
from xxhash import xxh3_128_hexdigest

from meterbook.catalog import catalog_store
from meterbook.core.instants import DAY
from meterbook.events.store import chain, changes
from meterbook.events.store.scope import ALWAYS
from meterbook.events.store.view import View
from meterbook.metering.queries import key_of
from meterbook.metering.summaries import Piece, Summary, summarize
from meterbook.storage import rows
from meterbook.storage.database import Database
from meterbook.storage.schema import rollup_positions, rollups

_PIECES_AT_ONCE = 8_000
_BUCKETS_IN_A_WRITE = 1_000

# A meter's key, and a whole day of one customer's.
Bucket = tuple[str, Piece]


class Refreshed(Struct, frozen=True):
    cut: int
    buckets: int


def whole_day(customer: str, day: int) -> Piece:
    return customer, day * DAY, (day + 1) * DAY


def changed_days(view: View, customers: Iterable[str], after: int) -> set[Piece]:
    watch = changes.Watch(after, ALWAYS[1])
    touched = changes.touched(view, dict.fromkeys(customers, watch), DAY)
    return {
        whole_day(customer, first // DAY)
        for customer, times in touched.items()
        for first, _ in times
    }


def in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Few enough to hold in memory, and close together in the log, however it is sorted."""
    batch: list[Piece] = []
    for _, same_day in groupby(
        sorted(pieces, key=lambda piece: piece[1]), key=lambda piece: piece[1]
    ):
        batch += same_day
        if len(batch) >= _PIECES_AT_ONCE:
            yield batch
            batch = []
    if batch:
        yield batch


def positions(tx: Connection) -> dict[str, int]:
    """For each meter's key, the cut up to which its rollups are right."""
    return {row.meter: row.seq for row in tx.execute(select(rollup_positions))}


def refresh(database: Database, rebuild: Collection[Piece] = ()) -> Refreshed:
    """Recompute the days that the log has changed, those of a new meter, and those named."""
    with database.write() as tx:
        view = View(database, chain.head_of(tx).seq)
        meters = {
            key_of(meter): meter for meter in catalog_store.current_catalog(tx).meters.values()
        }
        reached = dict.fromkeys(meters, 0) | positions(tx)
        for table in (rollups, rollup_positions):
            tx.execute(delete(table).where(table.c.meter.in_(reached.keys() - meters.keys())))
        _save_positions(tx, {key: reached[key] for key in meters}, view.cut)
    buckets = 0
    for after, keys in groupby(sorted(meters, key=reached.__getitem__), key=reached.__getitem__):
        behind = {key: meters[key] for key in keys}
        changed = changes.since(view, after, DAY) if after < view.cut else ()
        days = {whole_day(customer, first // DAY) for customer, _, first, _ in changed}
        for batch in in_batches(days | set(rebuild)):
            fresh = summarize(view, behind, batch)
            every = [(key, piece) for piece in sorted(batch) for key in behind]
            for start in range(0, len(every), _BUCKETS_IN_A_WRITE):
                if not _replace(
                    database, view.cut, every[start : start + _BUCKETS_IN_A_WRITE], fresh
                ):
                    return Refreshed(view.cut, buckets)
            buckets += len(fresh)
    with database.write() as tx:
        if _is_claimed(tx, view.cut, meters):
            _save_positions(tx, dict.fromkeys(meters, view.cut), view.cut)
    return Refreshed(view.cut, buckets)


def _save_positions(tx: Connection, reached: Mapping[str, int], claim: int) -> None:
    rows.put(
        tx,
        rollup_positions,
        [{"meter": k, "seq": seq, "claim": claim} for k, seq in reached.items()],
    )


def _is_claimed(tx: Connection, cut: int, keys: Collection[str]) -> bool:
    """False once a refresh at a later cut has begun: this one's rows would then be stale."""
    return set(
        tx.scalars(select(rollup_positions.c.claim).where(rollup_positions.c.meter.in_(keys)))
    ) == {cut}


def _replace(
    database: Database, cut: int, buckets: Sequence[Bucket], fresh: Mapping[Bucket, Summary]
) -> bool:
    """False, with nothing written, if a later refresh has taken over."""

    def place(bucket: Bucket) -> dict[str, Any]:
        return {"customer": bucket[1][0], "meter": bucket[0], "day": bucket[1][1] // DAY}

    emptied = [place(bucket) for bucket in buckets if bucket not in fresh]
    bodies = {
        bucket: msgspec.msgpack.encode(fresh[bucket]) for bucket in buckets if bucket in fresh
    }
    filled = [
        place(bucket) | {"body": body, "checksum": _checksum(bucket, body)}
        for bucket, body in bodies.items()
    ]
    with database.write() as tx:
        if not _is_claimed(tx, cut, {key for key, _ in buckets}):
            return False
        if emptied:
            same = [column == bindparam(column.name) for column in rollups.primary_key]
            tx.execute(delete(rollups).where(*same), emptied)
        rows.put(tx, rollups, filled)
    return True


def _checksum(bucket: Bucket, body: bytes) -> str:
    return xxh3_128_hexdigest(msgspec.msgpack.encode(bucket) + body)


_decode = msgspec.msgpack.Decoder(Summary).decode


def stored(tx: Connection, *conditions: Any) -> Iterator[tuple[Bucket, Summary | None, bool]]:
    """Each bucket, with its summary if that can be read, and whether its checksum holds."""
    for row in tx.execute(select(rollups).where(*conditions)):
        bucket = row.meter, whole_day(row.customer, row.day)
        try:
            summary = _decode(row.body)
        except (msgspec.DecodeError, TypeError, ValueError):
            yield bucket, None, False
        else:
            yield bucket, summary, _checksum(bucket, row.body) == row.checksum


def forget(tx: Connection, customers: Collection[str], cut: int) -> None:
    """For an erasure at `cut`. Readers go to the log until the next refresh has made them again."""
    tx.execute(delete(rollups).where(rollups.c.customer.in_(customers)))
    tx.execute(update(rollup_positions), {"seq": 0, "claim": cut})
