"""Takes a batch of lines into the archive: two Flink jobs, and then one transaction."""

import base64
from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, Protocol, get_args
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection, func, select

from meterbook.catalog.external_ids import Directory
from meterbook.errors import Refused, Unavailable
from meterbook.event import FURTHEST_AHEAD, Chunk, request_identity
from meterbook.flink.script import Script, check_whole, workplace
from meterbook.instants import MICROSECOND, to_micros
from meterbook.intake import plain_lines, repeats
from meterbook.intake.messages import Consumed, record_of
from meterbook.intake.options import FileOptions, Wanted
from meterbook.intake.validation import Validator
from meterbook.log import sources
from meterbook.log.archive import Archive, Kind, Part
from meterbook.log.attribution import attribute
from meterbook.log.chain import Log
from meterbook.log.manifests import Findings, add_batch
from meterbook.storage.folders import Folder
from meterbook.storage.schema import shared_keys

_AT_ONCE = 5_000


class Lines(Protocol):
    """Where a batch's lines come from."""

    def copy(self, script: Script, raw: Folder) -> Sequence[Part]:
        """See that the lines get into `raw`, and that the script has them as `raw_lines`."""

    def move(self, tx: Connection, part: Part, now: datetime, reach: datetime | None) -> None:
        """In the batch's transaction."""


def archive(log: Log, lines: Lines, linked: Collection[str] = ()) -> Consumed:
    """Lines that name `linked` customers go through one process, which knows whose they are."""
    with log.database.read() as tx:
        before = Archive.of(tx)
        keys = [dict(row) for row in tx.execute(select(shared_keys)).mappings()]
    if not before.rule.types:
        raise Refused("the catalog gives no event type to Flink; list them in [flink]")
    batch, started, written = (
        f"{log.now():%Y%m%dT%H%M%S}-{uuid4().hex[:12]}",
        to_micros(log.now()),
        False,
    )
    try:
        with workplace(before) as work:
            sorting = Script("sort lines", work / "sort")
            if not (parts := lines.copy(sorting, before.folder("raw", batch))):
                return Consumed()
            plain_lines.sort(sorting, before.rule.types, started + FURTHEST_AHEAD, linked)
            sorting.lines_into("plain", work / "candidates", "SELECT * FROM plain_lines")
            sorting.lines_into("odd", work / "odd", "SELECT * FROM odd_lines")
            sorting.run()
            others = _validate_odd_lines(log, work, before.rule.types, started)

            judging, believed = (
                Script("find repeats", work / "judge"),
                started + sources.SKEW // MICROSECOND,
            )
            for manifest in before.manifests:
                before.check(manifest, "aliases")
            repeats.find(
                judging,
                before,
                work / "candidates",
                parts,
                keys,
                before.folder("events", batch),
                believed,
            )
            judging.run()
            check_whole(judging, before)
            findings = Findings(
                batch,
                parts,
                repeats.UNCOMMITTED,
                started,
                others,
                *([*judging.rows(one)] for one in ("outcomes", "doubtful", "copies", "hours")),
            )
        if not linked and (
            found := _linked_among(log, {one["customer"] for one in findings.hours})
        ):
            return archive(log, lines, found)
        files = {kind: before.folder(kind, batch).sealed() for kind in ("raw", "events")}
        with log.database.write() as tx:
            now = Archive.of(tx)
            if (
                now.rule,
                len(now.manifests),
                tx.scalar(select(func.count()).select_from(shared_keys)),
            ) != (before.rule, len(before.manifests), len(keys)):
                raise Unavailable("the archive changed while this batch was read; run it again")
            counts = add_batch(log, tx, before, findings, files, lines.move)
            written = (
                True  # if the commit fails it may still have been made, so the files must stay
            )
    finally:
        for kind in () if written else get_args(Kind):
            before.folder(kind, batch).remove()
    (tally := Consumed()).count(counts)
    return tally


def _linked_among(log: Log, names: Collection[str]) -> set[str]:
    with log.database.read() as tx:
        directory = Directory(tx, names)
    return {
        name
        for name in names
        if directory.owners(name, None) != [name] or directory.earlier_owners(name, name)
    }


def _validate_odd_lines(log: Log, work: Folder, types: Sequence[str], now: int) -> list[Chunk]:
    """Flink's events join the candidates. Gives the rejects, and the events of other types."""
    others, lines = [], (work / "odd").lines()
    validator = Validator(FileOptions(), Wanted(), now, live=True)
    with (work / "candidates").writing("validated") as file:
        while some := [one.split(b"\t", 2) for one in islice(lines, _AT_ONCE)]:
            chunk = validator.chunk(
                (int(n), record_of(base64.b64decode(text) if form == b"b" else text, ()))
                for n, form, text in some
            )
            theirs = pc.is_in(chunk.events["type"], pa.array(types))
            with log.database.read() as tx:
                whose = attribute([tx], chunk.events)
            # What could be several customers' goes with the others, to be rejected among them.
            clear = pa.array([at not in whose.ambiguous for at in range(len(theirs))], pa.bool_())
            theirs = pc.and_(theirs, clear)
            file.write("".join(map(_line, whose.batch.filter(theirs).to_pylist())).encode())
            others.append(Chunk(chunk.events.filter(pc.invert(theirs)), chunk.rejects))
    return others


def _line(event: dict[str, Any]) -> str:
    second = event["request_key"] and request_identity(event["request_id"], event["occurred_at"])
    cells = [event[name] for name in ("row", "customer", "type", "occurred_at", "id", "request_id")]
    return "\t".join(str(one or "") for one in (*cells, second, event["data"])) + "\n"
