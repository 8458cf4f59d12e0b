"""Live usage: a streaming job keeps summaries of the archive, and these feed the rollups.

It is given only committed batches. So it needs no memory of keys, and since the books know how
many events each customer's day has, they know when its summary of that day is whole.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from decimal import Decimal
from itertools import pairwise
from threading import Event
from typing import Any

from sqlalchemy import select

from meterbook import codec
from meterbook.catalog import store
from meterbook.catalog.model import Meter
from meterbook.decimals import EXACT, ZERO, total
from meterbook.errors import Refused, Unavailable
from meterbook.flink.runner import Runner
from meterbook.flink.script import Script, split, workplace
from meterbook.instants import DAY
from meterbook.log import chain, changes
from meterbook.log.archive import EVENT_COLUMNS, Archive
from meterbook.log.scope import Scope
from meterbook.log.view import View
from meterbook.metering import flink_sql, rollups
from meterbook.metering.rollups import Bucket, Refreshed
from meterbook.metering.summaries import Piece, Series, Summary, summarize
from meterbook.sql_text import literal
from meterbook.storage.database import Database
from meterbook.storage.folders import Folder
from meterbook.storage.schema import archived

_POLL_SECONDS = 0.5
_GROUP = "m, customer, `day`, kind, dims, item"


class _Stopped(Exception):
    pass


def _meters(database: Database) -> tuple[Archive, dict[str, Meter]]:
    with database.read() as tx:
        catalog = store.current_catalog(tx)
    theirs = (one for one in catalog.meters.values() if one.event in catalog.flink.types)
    if not (meters := {rollups.key_of(one): one for one in theirs}):
        raise Refused("the catalog gives no meter to Flink; list their event types in [flink]")
    return Archive(catalog.flink), meters


def shown(database: Database) -> str:
    archive, meters = _meters(database)
    return str(_script(archive.root / "work" / "live", list(meters.values())))


def follow(database: Database, until_end: bool, stop: Event) -> Refreshed:
    refreshed, buckets = Refreshed(0, 0), 0
    while not stop.is_set():
        archive, meters = _meters(database)
        with workplace(archive) as work, _streaming(work, meters, stop) as stream:
            while not stop.is_set() and _meters(database) == (archive, meters):
                with database.read() as tx:
                    cut = chain.head_of(tx).seq
                try:
                    if cut != refreshed.cut:
                        refreshed = rollups.refresh(database, streamed=stream.summarize)
                        buckets += refreshed.buckets
                    if until_end:
                        return Refreshed(refreshed.cut, buckets)
                    stream.wait()
                except _Stopped:
                    break
    return Refreshed(refreshed.cut, buckets)


def _script(work: Folder, meters: Sequence[Meter]) -> Script:
    job = Script("live usage", work)
    job.files("lines", work / "in", **{"source.monitor-interval": "1 s"})
    job.view("events", f"SELECT {split(EVENT_COLUMNS)} FROM lines")
    flink_sql.read(job, "events", meters)

    numbered = flink_sql.numbered(meters)
    readings = flink_sql.by_meter(
        numbered, "event_readings", lambda n: f"type = {literal(meters[n].event)}"
    )
    items = {"unique_count": "v", "time_weighted": "CAST(occurred_at AS STRING)"}
    item = " ".join(
        f"WHEN {n} THEN {items.get(it.aggregation, repr(''))}" for n, it in numbered.items()
    )
    job.view(
        "grouped",
        f"""SELECT *, occurred_at / {DAY} AS `day`, CASE m {item} END AS item,
            CASE WHEN NOT plain THEN 'odd' WHEN is_read THEN 'read' ELSE 'other' END AS kind
        FROM ({readings})""",
    )
    job.wanted(
        "summaries",
        "m INT, customer STRING, `day` BIGINT, kind STRING, dims STRING, item STRING, seen BIGINT, "
        + flink_sql.TALLY_COLUMNS,
        f"SELECT {_GROUP}, COUNT(*), {flink_sql.TALLY} FROM grouped GROUP BY {_GROUP}",
        format="debezium-json",
        **{f"sink.rolling-policy.{name}-interval": "1 s" for name in ("rollover", "check")},
    )
    return job


@contextmanager
def _streaming(work: Folder, meters: Mapping[str, Meter], stop: Event) -> Iterator["_Stream"]:
    (work / "in").make()
    job = _script(work, list(meters.values()))
    config = {
        "execution.runtime-mode": "streaming",
        "execution.checkpointing.interval": "2 s",
        "execution.checkpointing.dir": (work / "checkpoints").uri,
        "restart-strategy.type": "fixed-delay",
        "table.exec.mini-batch.enabled": "true",
        "table.exec.mini-batch.allow-latency": "1 s",
        "table.exec.mini-batch.size": "50000",
    }
    with ThreadPoolExecutor(1) as beside, closing(Runner()) as runner:
        yield _Stream(work, meters, stop, beside.submit(job.run, runner, **config))


class _Stream:
    def __init__(self, work: Folder, meters: Mapping[str, Meter], stop: Event, job: Any) -> None:
        self._work, self._meters, self._stop, self._job = work, meters, stop, job
        self._keys, self._given = list(meters), set[str]()
        self._rows: dict[Bucket, dict[tuple[str, ...], Any]] = defaultdict(dict)

    def wait(self) -> None:
        if self._stop.wait(_POLL_SECONDS):
            raise _Stopped
        if self._job.done():
            raise self._job.exception() or Unavailable("the live job has ended")

    def summarize(
        self, view: View, meters: Mapping[str, Meter], pieces: Collection[Piece]
    ) -> dict[Bucket, Summary]:
        if meters.keys() - self._meters.keys():
            raise _Stopped  # the catalog has changed
        expected = self._give(view, set(pieces))
        waiting = {(key, piece) for key in meters for piece in pieces}
        while waiting := {
            it for it in waiting if self._seen(it) < expected[meters[it[0]].event, it[1]]
        }:
            self.wait()
            self._collect()
        # The job knows nothing of voids, backfills and corrections, nor what odd events read.
        by_hand = _beyond_the_archive(view, pieces, {one.event for one in meters.values()})
        by_hand |= {
            piece
            for key in meters
            for piece in pieces
            if any(row["kind"] == "odd" for row in self._rows[key, piece].values())
        }
        found = {
            (key, piece): Summary(series)
            for key, meter in meters.items()
            for piece in set(pieces) - by_hand
            if (series := _series(meter, piece, self._rows[key, piece].values()))
        }
        return found | summarize(view, meters, by_hand)

    def _seen(self, bucket: Bucket) -> int:
        return sum(row["seen"] for row in self._rows[bucket].values())

    def _give(self, view: View, pieces: set[Piece]) -> Counter[tuple[str, Piece]]:
        """Hand the job each batch that has events of those days. Gives their number, by type."""
        hull = min(one[1] for one in pieces), max(one[2] for one in pieces) - 1
        query = select(archived).where(
            archived.c.first_at.between(*hull), archived.c.seq <= view.cut
        )
        expected, needed = Counter[tuple[str, Piece]](), set()
        with view.database.read() as tx:
            for row in tx.execute(query):
                if (piece := rollups.whole_day(row.customer, row.first_at // DAY)) in pieces:
                    expected[row.type, piece] += row.events
                    needed.add(row.seq)
        for manifest in (archive := view.archive(Scope())).manifests:
            if manifest.seq in needed and manifest.batch not in self._given:
                archive.check(manifest, "events")
                self._given.add(manifest.batch)
                for name in manifest.files["events"]:
                    with (
                        archive.folder("events", manifest.batch).open(name) as file,
                        (self._work / "in").writing(f"{manifest.batch}-{name}") as copy,
                    ):
                        shutil.copyfileobj(file, copy)
        return expected

    def _collect(self) -> None:
        """A group's count only grows, so its latest version is known in any order."""
        folder = self._work / "summaries"
        for name in folder.names():
            for row in filter(
                None, (codec.decode_exact(it).get("after") for it in folder.lines(name))
            ):
                known = self._rows[
                    self._keys[row["m"]], rollups.whole_day(row["customer"], row["day"])
                ]
                group = row["kind"], row["dims"], row["item"]
                if row["seen"] > known.get(group, {"seen": 0})["seen"]:
                    known[group] = row


def _beyond_the_archive(
    view: View, pieces: Collection[Piece], types: Collection[str]
) -> set[Piece]:
    hull = min(one[1] for one in pieces), max(one[2] for one in pieces)
    scope = Scope({one[0]: hull for one in pieces}, types)
    times = changes.beyond_archive(view, scope)
    return {rollups.whole_day(customer, at // DAY) for customer, at in times}.intersection(pieces)


def _series(meter: Meter, piece: Piece, rows: Collection[Any]) -> list[Series]:
    grouped = defaultdict(list)
    for row in (one for one in rows if one["kind"] == "read"):
        grouped[tuple(codec.decode_exact(row["dims"]))].append(row)
    found = []
    for dims in sorted(grouped, key=lambda dims: [(one is None, one or "") for one in dims]):
        own = grouped[dims]
        events = sum(row["events"] for row in own)
        if meter.aggregation == "unique_count":
            found.append(Series(dims, events, ZERO, 0, distinct=sorted(it["item"] for it in own)))
        elif meter.carries_over:
            steps = sorted((int(row["item"]), Decimal(row["highest"])) for row in own)
            lasting = pairwise([*steps, (piece[2], ZERO)])
            area = total(EXACT.multiply(level, end - at) for (at, level), (end, _) in lasting)
            found.append(Series(dims, events, steps[-1][1].normalize(EXACT), steps[0][0], area))
        else:
            tally = flink_sql.tally_of(meter, own[0])
            found.append(Series(dims, events, tally.value.normalize(EXACT), tally.latest_at))
    return found
