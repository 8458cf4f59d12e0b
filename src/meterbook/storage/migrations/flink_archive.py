"""Copies the events that format 0001 kept in Flink's archive into the log, with their seqs.

Each `archive.add` decision holds the manifest of one batch: its files, with their checksums, and
the imports that its lines came from. The files have tab-separated lines, in three folders. `events`
are those that were accepted, `aliases` are further ids under which they were delivered, and
`repeats` says which import delivered which of them again. The archive itself is left as it is.
"""

import io
import json
import os
from collections.abc import Iterator
from decimal import Decimal
from hashlib import file_digest
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import asdict
from pyarrow import csv, fs
from sqlalchemy import Connection, column, insert, table, text
from xxhash import xxh3_128_hexdigest

from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.core.instants import from_micros, instant_of, to_micros
from meterbook.events.event import LARGEST_EVENT, STORED, fingerprint_of, key_of, texts_of
from meterbook.events.store import key_index, segment_files
from meterbook.events.store.sorting import sorter

_MOVED_TO = "METERBOOK_ARCHIVE"
_TEXT, _NUMBER = pa.string(), pa.int64()
_COLUMNS = {
    # `n` is a line's number in its batch. `request_key` is empty unless it is a second key.
    "events": pa.schema(
        {"n": _NUMBER, "customer": _TEXT, "type": _TEXT, "occurred_at": _NUMBER}
        | dict.fromkeys(["id", "request_id", "request_key", "data"], _TEXT)
    ),
    "aliases": pa.schema({"seq": _NUMBER, "customer": _TEXT, "type": _TEXT, "id": _TEXT}),
    "repeats": pa.schema({"import_id": _NUMBER, "seq": _NUMBER}),
}
_decode_lines = msgspec.json.Decoder(float_hook=Decimal).decode_lines

Manifest = dict[str, Any]


def bring_in(tx: Connection) -> list[tuple[int, str]]:
    """Gives the last seq and the checksum of each batch that it adds to the log."""
    query = "SELECT at, detail FROM decisions WHERE kind = 'archive.add' ORDER BY seq"
    if not (decisions := tx.execute(text(query)).all()):
        return []
    rule = json.loads(tx.execute(text("SELECT flink FROM head")).scalar_one())
    archive, keys, added = _Archive(os.environ.get(_MOVED_TO) or rule["archive"]), _Keys(tx), []
    for committed_at, detail in decisions:
        manifest = json.loads(detail)
        for lines in archive.events_in_order(manifest):
            events = _as_stored(lines, manifest)
            added.append(_store(tx, events, committed_at))
            keys.claim_own(events, lines["request_key"])
        for aliases in archive.lines(manifest, "aliases"):
            keys.claim_aliases(aliases)
        for repeats in archive.lines(manifest, "repeats"):
            _keep_repeats(tx, repeats)
    return added


class _Archive:
    def __init__(self, address: str) -> None:
        self._address = address.rstrip("/")

    def events_in_order(self, manifest: Manifest) -> Iterator[pa.Table]:
        with sorter(_COLUMNS["events"]) as lines:
            lines.add(self.lines(manifest, "events"))
            yield from lines.ordered("n", segment_files.SEGMENT_ROWS)

    def lines(self, manifest: Manifest, kind: str) -> Iterator[pa.Table]:
        columns = _COLUMNS[kind]
        options = (
            csv.ReadOptions(column_names=columns.names, block_size=8 * LARGEST_EVENT),
            csv.ParseOptions(delimiter="\t", quote_char=False),
            csv.ConvertOptions(column_types=columns, null_values=[""], strings_can_be_null=True),
        )
        for name, checksum in manifest["files"][kind].items():
            address = f"{self._address}/{kind}/batch={manifest['batch']}/{name}"
            try:
                with io.BufferedReader(_open(address)) as file:
                    is_empty = not file.peek(1)
                    if file_digest(file, "sha256").hexdigest() != checksum:
                        raise _refusal(address, "is not as it was archived")
                if not is_empty:
                    with _open(address) as file:
                        yield from map(pa.table, csv.open_csv(file, *options))
            except (OSError, pa.ArrowException) as error:
                raise _refusal(address, f"cannot be read ({error})") from None


def _open(address: str) -> Any:
    is_remote = "://" in address
    system, path = fs.FileSystem.from_uri(address) if is_remote else (fs.LocalFileSystem(), address)
    return system.open_input_stream(path, compression=None)


def _refusal(address: str, problem: str) -> Damaged:
    return Damaged(
        f"the upgrade must copy Flink's archive into the books, and {address} {problem}."
        f" The books are unchanged. Put the file back, or set {_MOVED_TO} to the archive's address"
    )


def _as_stored(lines: pa.Table, manifest: Manifest) -> pa.Table:
    size, parts = lines.num_rows, manifest["parts"]
    part_of_line = pa.repeat(0, size)
    for place, part in enumerate(parts):
        part_of_line = pc.if_else(pc.greater_equal(lines["n"], part["first"]), place, part_of_line)
    # The log has data with sorted keys, and with fractions in quotes.
    data = codec.encode_sorted_lines(_decode_lines("\n".join(lines["data"].to_pylist())))
    made = {
        "seq": pc.add(lines["n"], manifest["base"]),
        "data": texts_of(data.split(b"\n")[:-1]),
        "ingested_at": pa.repeat(to_micros(instant_of(manifest["at"])), size),
        "source": pa.array([part["source"] for part in parts], _TEXT).take(part_of_line),
        "import_id": pa.array([part["import_id"] for part in parts], _NUMBER).take(part_of_line),
        "corrects": pa.nulls(size, _NUMBER),
        "backfill": pa.repeat(False, size),
    }
    return pa.table([made[name] if name in made else lines[name] for name in STORED.names], STORED)


def _store(tx: Connection, events: pa.Table, at: int) -> tuple[int, str]:
    for ranges, parquet in segment_files.pack(events):
        number, digest = _next_id(tx, "segments"), xxh3_128_hexdigest(parquet)
        file = {"id": number, "size": len(parquet), "digest": digest}
        _insert(tx, "segments", asdict(ranges) | file | {"live": True, "changed_at": at})
        _insert(tx, "segment_files", {"id": number, "parquet": parquet})
    batch = {
        "first_seq": events["seq"][0].as_py(),
        "last_seq": events["seq"][-1].as_py(),
        "events": events.num_rows,
        "digest": segment_files.digest_of(events),
    }
    checksum = codec.checksum(batch | {"at": from_micros(at)})
    _insert(tx, "batches", batch | {"at": at, "checksum": checksum})
    tx.execute(text("UPDATE head SET events = events + :more"), {"more": events.num_rows})
    return batch["last_seq"], checksum


class _Keys:
    def __init__(self, tx: Connection) -> None:
        self._tx = tx
        streams = tx.execute(text("SELECT id, customer, type FROM streams"))
        self._suffixes = {(row.customer, row.type): row.id.to_bytes(4) for row in streams}

    def claim_own(self, events: pa.Table, request_keys: pa.ChunkedArray) -> None:
        claims = {}
        for event, request_key in zip(events.to_pylist(), request_keys.to_pylist(), strict=True):
            fingerprint = fingerprint_of(event["occurred_at"], event["data"].encode())
            for name in filter(None, [event["id"], request_key]):
                claims[self._key(event, name)] = event["seq"], fingerprint
        self._claim(claims)

    def claim_aliases(self, aliases: pa.Table) -> None:
        """With a fingerprint that matches nothing, a repeat is compared with the event itself."""
        self._claim({self._key(row, row["id"]): (row["seq"], 0) for row in aliases.to_pylist()})

    def _key(self, row: dict[str, Any], name: str) -> bytes:
        suffix: bytes = self._suffixes[row["customer"], row["type"]]
        return key_of(name) + suffix

    def _claim(self, claims: dict[bytes, tuple[int, int]]) -> None:
        for key, _, _ in key_index.find(self._tx, pa.array(sorted(claims), pa.binary())):
            del claims[key]
        if new := [(key, *claim) for key, claim in sorted(claims.items())]:
            columns = list(map(list, zip(*new, strict=True)))
            key_index.claim(self._tx, pa.table(columns, names=["key", "seq", "fingerprint"]))


def _keep_repeats(tx: Connection, repeats: pa.Table) -> None:
    for row in repeats.group_by("import_id").aggregate([("seq", "list")]).to_pylist():
        seqs = sorted(row["seq_list"])
        kept = {"first_seq": seqs[0], "last_seq": seqs[-1], "seqs": msgspec.msgpack.encode(seqs)}
        _insert(
            tx, "repeats", kept | {"id": _next_id(tx, "repeats"), "import_id": row["import_id"]}
        )


def _next_id(tx: Connection, name: str) -> int:
    return int(tx.scalar(text(f"SELECT max(id) FROM {name}")) or 0) + 1


def _insert(tx: Connection, name: str, row: dict[str, Any]) -> None:
    tx.execute(insert(table(name, *map(column, row))), row)
