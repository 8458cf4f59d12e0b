"""Holds validated files on disk, so that a file is judged whole before any of it is stored."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128

from meterbook.events.event import INCOMING, Chunk, Reject
from meterbook.ingest.files.content_ids import ContentIds

# One chunk is one transaction: large enough to be quick, small enough to let other writers in.
CHUNK_ROWS = 250_000
_CHUNK_BYTES = 96 << 20
_IN_MEMORY = 8 << 20
_MOST_NOTED = 10_000
_SAMPLE = 100
REJECTS_SHOWN = 10

_Place = tuple[int, int, int]  # where a piece starts, and the sizes of its events and its rejects


class ImportSpool:
    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(max_size=_IN_MEMORY)  # noqa: SIM115
        self._content_ids: ContentIds | None = None
        self._import_files = 0

    def import_file(self, name: str, is_file: bool) -> "SpooledFile":
        self._import_files += 1
        return SpooledFile(name, is_file, self, self._import_files)

    @property
    def content_ids(self) -> ContentIds:
        self._content_ids = self._content_ids or ContentIds()
        return self._content_ids

    def write(self, events: pa.Buffer, rejects: bytes) -> _Place:
        start = self._file.seek(0, 2)
        return start, self._file.write(events), self._file.write(rejects)

    def read(self, place: _Place) -> tuple[bytes, bytes]:
        self._file.seek(place[0])
        return self._file.read(place[1]), self._file.read(place[2])

    def close(self) -> None:
        self._file.close()
        if self._content_ids:
            self._content_ids.close()


class SpooledFile:
    """One file in a spool."""

    def __init__(self, name: str, is_file: bool, spool: ImportSpool, number: int) -> None:
        self.name, self.is_file, self.events, self.rejects = name, is_file, 0, 0
        self.has_arrivals = False
        self.timezone: str | None = None  # in which its times were read
        # Enough of what it names to notice a slip: its customers, and some data of each type.
        self.customers: set[str] = set()
        self.samples: dict[str, list[str]] = {}
        self.first_rejects: list[Reject] = []
        self._spool, self._number = spool, number
        self._chunks: list[list[_Place]] = [[]]
        self._rows_in_last = 0
        self._digest = xxh3_128()

    def add(self, piece: Chunk) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, piece.events.schema) as stream:
            stream.write_table(piece.events)
        events, rejects = sink.getvalue(), msgspec.msgpack.encode(piece.rejects)
        self._digest.update(events)
        self._digest.update(rejects)
        size = sum(place[1] + place[2] for place in self._chunks[-1])
        if self._rows_in_last >= CHUNK_ROWS or size >= _CHUNK_BYTES:
            self._chunks.append([])
            self._rows_in_last = 0
        self._chunks[-1].append(self._spool.write(events, rejects))
        self._rows_in_last += piece.events.num_rows + len(piece.rejects)
        if "ingested_at" in piece.events.column_names:
            self.has_arrivals |= piece.events["ingested_at"].null_count < piece.events.num_rows
        if self.is_file:
            self._note_names(piece.events)
        self.events += piece.events.num_rows
        self.rejects += len(piece.rejects)
        self.first_rejects += piece.rejects[: REJECTS_SHOWN - len(self.first_rejects)]

    def _note_names(self, events: pa.Table) -> None:
        if self.events < 20 * _MOST_NOTED:
            self.customers.update(pc.unique(events["customer"]).to_pylist())
        for kind in pc.unique(events["type"]).to_pylist():
            if kind not in self.samples and len(self.samples) < _SAMPLE:
                its = events["data"].filter(pc.equal(events["type"], kind))
                self.samples[kind] = [
                    text for text in its[:_SAMPLE].to_pylist() if len(text) < _MOST_NOTED
                ]

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return len(self._chunks)

    def chunk(self, number: int) -> Chunk:
        tables, rejects = [], []
        for events, kept in map(self._spool.read, self._chunks[number]):
            tables.append(pa.ipc.open_stream(events).read_all())
            rejects += msgspec.msgpack.decode(kept, type=list[Reject])
        return Chunk(pa.concat_tables(tables) if tables else INCOMING.empty_table(), rejects)

    def chunks(self) -> Iterator[Chunk]:
        return map(self.chunk, range(len(self)))

    def content_id(self, customer: str, kind: str, occurred_at: int, data: str) -> str:
        return self._spool.content_ids.next_id(self._number, customer, kind, occurred_at, data)

    def carries(self, customer: str, kind: str, at: int, data: str, event_id: str) -> bool:
        return self._spool.content_ids.has(self._number, customer, kind, at, data, event_id)
