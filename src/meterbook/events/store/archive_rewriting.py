"""Changes files of the stream's archive for an erasure, with the log still provable.

A file that the log holds is first written again under another name, which the books then switch to.
Only after that is the original overwritten, so a crash never leaves a checksum that fails.
"""

from collections.abc import Callable, Iterable
from hashlib import sha256

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace
from sqlalchemy import Connection, delete, func, select, update

from meterbook.core import codec
from meterbook.events.store import archive_files, archived, outlines, samples
from meterbook.events.store.archived import ArchivedBatch, ArchivedFile
from meterbook.storage import schema

_FOLDER = "erased/"
# Gives the same table if it changes nothing. It keeps every row and column.
Change = Callable[[pa.Table], pa.Table]


def changed_file(parquet: pa.Buffer, change: Change) -> bytes | None:
    messages = pq.ParquetFile(pa.BufferReader(parquet)).read(use_threads=False)
    if (new := change(messages)) is messages:
        return None
    sink = pa.BufferOutputStream()
    # Statistics would hold the least and the greatest `data` a second time, to no purpose.
    described = [name for name in new.column_names if name not in ("data", "value", "headers")]
    pq.write_table(new, sink, compression="zstd", write_statistics=described, store_schema=False)
    return bytes(sink.getvalue())


class ArchiveRewriting:
    def __init__(
        self,
        root: str,
        change: Change,
        observe: Callable[[pa.Table, pa.Table], None],
        dry_run: bool,
    ) -> None:
        """`observe` is shown each file's events of the log, before and after the change."""
        self._root, self._change, self._observe, self._dry_run = root, change, observe, dry_run
        self._batches, self._seen = list[ArchivedBatch](), set[str]()
        self.stale: list[str] = []  # the files that still have to be overwritten or deleted
        self._through = 0

    def later_batches(self, tx: Connection) -> list[ArchivedBatch]:
        return archived.listed(tx, schema.archived_batches.c.last_seq > self._through)

    def prepare(self, batches: Iterable[ArchivedBatch], other_files: Iterable[str]) -> None:
        """Other files have only messages that did not enter the log, such as repeats."""
        for batch in batches:
            if (files := tuple(map(self._copied, batch.files))) != batch.files:
                self._batches.append(replace(batch, files=files))
            self._through = batch.last_seq
        for path in other_files:
            parquet = None if path in self._seen else archive_files.fetch(self._root, path)
            if parquet is not None and changed_file(parquet, self._change):
                self.stale.append(path)

    def _copied(self, file: ArchivedFile) -> ArchivedFile:
        def change(messages: pa.Table) -> pa.Table:
            new = self._change(messages)
            self._observe(messages.filter(file.which()), new.filter(file.which()))
            return new

        self._seen.add(file.path)
        if not (parquet := changed_file(archived.intact(self._root, file), change)):
            return file
        path = f"{_FOLDER}{(digest := sha256(parquet).hexdigest())}.parquet"
        if not self._dry_run:
            archive_files.write(self._root, path, parquet)
        self.stale.append(file.path)
        return replace(file, path=path, digest=digest)

    def finish(self, tx: Connection) -> dict[int, str]:
        """Gives the new digests, which a decision in the same transaction must list."""
        table, digests = schema.archived_batches, {}
        for batch in self._batches:
            digests[batch.last_seq] = codec.checksum(body := codec.encode(batch))
            row = {"body": body, "digest": digests[batch.last_seq]}
            tx.execute(update(table).where(table.c.last_seq == batch.last_seq), row)
        _forget_summaries(tx, [*digests])
        return digests

    def remove_originals(self, in_use: set[str]) -> None:
        """Flink reads them to rebuild its state, so they are overwritten, and only copies go."""
        for path in self.stale:
            parquet = None if path.startswith(_FOLDER) else archive_files.fetch(self._root, path)
            if parquet is not None and (new := changed_file(parquet, self._change)):
                archive_files.write(self._root, path, new)
        for name in archive_files.names_in(self._root, _FOLDER):
            if _FOLDER + name not in in_use:
                archive_files.remove(self._root, _FOLDER + name)


def files_in_use(tx: Connection) -> set[str]:
    return {file.path for batch in archived.listed(tx) for file in batch.files}


def _forget_summaries(tx: Connection, last_seqs: list[int]) -> None:
    """Those of the batches, and of their groups. Readers do without until they are made again."""
    table, groups = schema.batch_summaries.c, schema.batch_groups.c
    of_values = table.name.not_in([outlines.NAME, samples.NAME])
    for seq in last_seqs:
        places = select(groups.level, func.min(groups.last_seq)).where(groups.last_seq >= seq)
        for level, last_seq in [(0, seq), *tx.execute(places.group_by(groups.level))]:
            place = (table.level == level) & (table.last_seq == last_seq)
            tx.execute(delete(schema.batch_summaries).where(place, of_values))
