"""The archive: events that Flink keeps in files, each batch of them one entry in the log.

A batch has four folders of tab-separated lines. `raw` is what was delivered. `events` are those
that were accepted. `aliases` are the keys that its repeats claimed for other events, and
`repeats` says which import delivered which event again.
"""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection, func, select

from meterbook import codec
from meterbook.catalog.model import FlinkRule
from meterbook.errors import Damaged
from meterbook.event import LARGEST_EVENT, STORED, texts_of
from meterbook.instants import to_micros
from meterbook.log import chain, segments
from meterbook.log.scope import ALWAYS, Scope
from meterbook.storage.folders import Folder
from meterbook.storage.schema import archived, decisions

ENTRY = "archive.add"
Kind = Literal["raw", "events", "aliases", "repeats"]

_TEXT, _NUMBER = pa.string(), pa.int64()
# `n` is a line's number in its batch, from 1. `request_key` is empty unless it is a second key.
EVENT_COLUMNS = {
    "n": _NUMBER,
    **dict.fromkeys(["customer", "type"], _TEXT),
    "occurred_at": _NUMBER,
    **dict.fromkeys(["id", "request_id", "request_key", "data"], _TEXT),
}
ALIAS_COLUMNS = {"seq": _NUMBER, **dict.fromkeys(["customer", "type", "id"], _TEXT)}
_COLUMNS = {
    "events": EVENT_COLUMNS,
    "aliases": ALIAS_COLUMNS,
    "repeats": {"import_id": _NUMBER, "seq": _NUMBER},
}

_decode_lines = msgspec.json.Decoder(float_hook=Decimal).decode_lines

# A customer, a type, and an id or the identity of a request.
Key = tuple[str, str, str]


class Part(Struct, frozen=True):
    """The lines of a batch that came from one file or partition."""

    name: str
    source: str | None
    first: int
    last: int
    first_row: int  # in its file; for a partition, the offset
    import_id: int = 0


class Manifest(Struct, frozen=True, kw_only=True):
    batch: str
    base: int  # an event's seq is this, and its `n`
    at: datetime
    parts: Sequence[Part]
    files: dict[str, dict[str, str]]  # each one's SHA-256
    events: int
    digest: int  # the sum of a hash of each event's line, which a job checks as it reads
    first_at: int
    last_at: int

    @property
    def seq(self) -> int:
        return self.base + self.parts[-1].last + 1


class Archive(Struct, frozen=True):
    """Some of its batches."""

    rule: FlinkRule = FlinkRule()
    manifests: Sequence[Manifest] = ()

    @classmethod
    def of(cls, tx: Connection, scope: Scope = Scope()) -> "Archive":
        """The batches that may hold events in the scope."""
        rule = chain.head_of(tx).flink
        if not rule.types or (scope.types is not None and not set(scope.types) & {*rule.types}):
            return cls(rule)
        query = select(decisions.c.detail).where(
            decisions.c.kind == ENTRY, decisions.c.seq > scope.after
        )
        times = list((scope.times or {}).values()) or [ALWAYS]
        start, end = min(one[0] for one in times), max(one[1] for one in times)
        found = (codec.decode(one, Manifest) for one in tx.scalars(query.order_by("seq")))
        return cls(
            rule,
            [
                it
                for it in found
                if it.base < scope.through and start <= it.last_at and it.first_at < end
            ],
        )

    @property
    def root(self) -> Folder:
        return Folder(self.rule.archive)

    @property
    def is_small(self) -> bool:
        """Whether this process is quicker than starting a job."""
        return sum(one.events for one in self.manifests) <= self.rule.local_up_to

    def folder(self, kind: Kind, batch: str) -> Folder:
        return self.root / kind / f"batch={batch}"

    def check(self, manifest: Manifest, kind: Kind) -> None:
        folder, listed = self.folder(kind, manifest.batch), manifest.files[kind]
        if (found := folder.checksums()) != listed:
            name = min(set(found.items()) ^ set(listed.items()))[0]
            raise Damaged(f"{folder.address}/{name} is missing, or is not as it was archived")

    def _tables(self, manifest: Manifest, kind: Kind) -> Iterator[pa.Table]:
        from pyarrow import csv

        self.check(manifest, kind)
        columns, folder = _COLUMNS[kind], self.folder(kind, manifest.batch)
        options = (
            csv.ReadOptions(column_names=list(columns), block_size=8 * LARGEST_EVENT),
            csv.ParseOptions(delimiter="\t", quote_char=False),
            csv.ConvertOptions(column_types=columns, null_values=[""], strings_can_be_null=True),
        )
        for name in manifest.files[kind]:
            if next(folder.lines(name), None):
                with folder.open(name) as file:
                    for lines in map(pa.table, csv.open_csv(file, *options)):
                        if kind == "events":
                            lines = lines.append_column("seq", pc.add(lines["n"], manifest.base))
                        yield lines

    def read(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The events in the scope, as the database's segments would give them."""
        sieve = segments.Sieve(scope, columns)
        for manifest in self.manifests:
            for lines in filter(len, map(sieve.sift, self._tables(manifest, "events"))):
                yield _as_stored(lines, manifest, sieve.columns)

    def owners(self, keys: Collection[Key]) -> dict[Key, int]:
        """The seq of the event that has each key, for those that one has. It reads every file."""
        ids, found = pa.array({key[2] for key in keys}, _TEXT), {}
        for lines, column in self._claims():
            lines = lines.filter(pc.is_in(lines[column], ids))
            for row in lines.select(["customer", "type", column, "seq"]).to_pylist():
                found[row["customer"], row["type"], row[column]] = row["seq"]
        return {key: seq for key, seq in found.items() if key in keys}

    def repeated_by_others(self, import_id: int, seqs: range) -> Iterator[tuple[int, list[int]]]:
        """Other imports, each with events among the seqs that it delivered again."""
        wanted = (pc.field("seq") >= seqs.start) & (pc.field("seq") < seqs.stop)
        for lines in (it for one in self.manifests for it in self._tables(one, "repeats")):
            theirs = lines.filter(wanted & (pc.field("import_id") != import_id))
            for row in theirs.group_by("import_id").aggregate([("seq", "list")]).to_pylist():
                yield row["import_id"], row["seq_list"]

    def _claims(self) -> Iterator[tuple[pa.Table, str]]:
        for manifest in self.manifests:
            yield from ((lines, "id") for lines in self._tables(manifest, "aliases"))
            for lines in self._tables(manifest, "events"):
                yield from ((lines, "id"), (lines, "request_key"))


def canonical(data: Sequence[str]) -> pa.Array:
    """As intake stores it: with sorted keys, and fractions in quotes."""
    return texts_of(codec.encode_sorted_lines(_decode_lines("\n".join(data))).split(b"\n")[:-1])


def _as_stored(lines: pa.Table, manifest: Manifest, columns: Sequence[str]) -> pa.Table:
    size, parts = lines.num_rows, manifest.parts
    which = pa.repeat(0, size)
    for place, part in enumerate(parts[1:], 1):
        which = pc.if_else(pc.greater_equal(lines["n"], part.first), place, which)
    made = {
        "ingested_at": pa.repeat(to_micros(manifest.at), size),
        "source": pa.array([one.source for one in parts], _TEXT).take(which),
        "import_id": pa.array([one.import_id for one in parts], _NUMBER).take(which),
        "corrects": pa.nulls(size, _NUMBER),
        "backfill": pa.repeat(False, size),
    }
    if "data" in columns:
        made["data"] = canonical(lines["data"].to_pylist())
    found = {name: made[name] if name in made else lines[name] for name in columns}
    return pa.table(found, pa.schema(map(STORED.field, columns)))


def count(tx: Connection) -> int:
    return int(tx.scalar(select(func.sum(archived.c.events))) or 0)
