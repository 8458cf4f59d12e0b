"""The folder that an export writes to. Whenever a run stops, its manifest is still true.

A file is replaced whole. The manifest forgets it first, and records it afterwards, so a file that
the manifest does not list is one to write again.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from meterbook.core import codec
from meterbook.core.errors import Damaged, Refused
from meterbook.core.runtime import temporary
from meterbook.events.store import archive_files
from meterbook.ingest.files import s3_files
from meterbook.warehouse.manifest import FORMAT, NAME, Manifest, Mark, Written
from meterbook.warehouse.tables import TABLES, Table

_FILES_BETWEEN_SAVES = 50


class Destination:
    def __init__(self, place: str, scratch: Path, check_lock: Callable[[], object]) -> None:
        self.place, self._scratch, self._check_lock = place, scratch, check_lock
        self.sizes = {
            f"{table.name}/{name}": size
            for table in TABLES
            for name, size in archive_files.sizes_in(place, table.name).items()
        }
        self._saved = self._stored_manifest()
        self.manifest = self._decoded(self._saved)
        self.written = Counter[str]()  # files, by table
        self._copies: dict[str, str] = {}  # for each table, the file that is in the scratch folder
        self._has_begun, self._has_work = False, not self.manifest.complete

    def plan(self, mark: Mark, pending: Iterable[str]) -> None:
        """Say where this run is going. Nothing is written until some file has to change."""
        for name in [*filter(_is_partial, self.sizes)]:
            archive_files.remove(self.place, name)
        for name in self.sizes:
            if name.endswith(".parquet") and not any(table.has(name) for table in TABLES):
                raise Refused(f"{self.place}/{name} would spoil its table's sums; move it away")
        manifest, lost = self.manifest, self.lost()
        manifest.files = {name: its for name, its in manifest.files.items() if name not in lost}
        manifest.mark, manifest.pending = mark, sorted({*manifest.pending, *pending})
        self._has_work |= bool(manifest.pending)

    def lost(self) -> set[str]:
        """The files that the manifest lists, and that are missing or have another size."""
        listed = self.manifest.files.items()
        return {name for name, written in listed if self.sizes.get(name) != written.size}

    def is_current(self, name: str, inputs: str) -> bool:
        return name in self.manifest.files and self.manifest.files[name].inputs == inputs

    def put(
        self,
        table: Table,
        name: str,
        parts: Iterable[pa.Table],
        inputs: str = "",
        levels: Callable[[], str] = str,
    ) -> None:
        """It leaves a file alone that already has this content. `levels` is asked last."""
        local, rows = self._scratch / table.name, 0
        self._copies[table.name] = name
        with (
            temporary.room_needed(),
            pq.ParquetWriter(local, table.schema, compression="zstd") as file,
        ):
            for part in parts:
                file.write_table(part.cast(table.schema))
                rows += part.num_rows
        new = Written(rows, local.stat().st_size, _sha256(local), inputs, levels())
        old = self.manifest.files.pop(name, None)
        if not (old and old.sha256 == new.sha256):
            if old or not self._has_begun or not self.written.total() % _FILES_BETWEEN_SAVES:
                self._save(complete=False)
            self._check_lock()
            archive_files.upload(self.place, name, local)
            self.sizes[name] = new.size
            self.written[table.name] += 1
        self.manifest.files[name] = new
        self.manifest.pending = [its for its in self.manifest.pending if its != name]
        self._has_work |= new != old

    @contextmanager
    def opened(self, table: Table, name: str) -> Iterator[pq.ParquetFile]:
        """A file that has been exported. Close it before the table's next `put`."""
        local = self._scratch / table.name
        advice = f"{self.place}/{name} is not what was exported; put it back, or delete it"
        if self._copies.get(table.name) != name:
            if archive_files.is_on_s3(self.place):
                self._copies[table.name] = name
                with temporary.room_needed(), local.open("wb") as copy:
                    s3_files.download(f"{self.place}/{name}", copy)
            else:
                local = Path(self.place, name)
            if (known := self.manifest.files.get(name)) and known.sha256 != _sha256(local):
                raise Damaged(advice)
        try:
            file = pq.ParquetFile(local, pre_buffer=False, buffer_size=1 << 20)
        except pa.ArrowInvalid:
            raise Damaged(advice) from None
        with file:
            yield file

    def finish(self) -> None:
        if self._has_work or self._has_begun:
            self._save(complete=True)

    def _save(self, complete: bool) -> None:
        self._check_lock()
        # The lock is in the books, so it does not keep out a run from other books.
        if self._stored_manifest() != self._saved:
            raise Refused(f"other books are exporting to {self.place}; name another folder")
        self.manifest.complete, self._has_begun = complete, True
        self._saved = codec.encode_sorted(self.manifest)
        archive_files.write(self.place, NAME, self._saved)

    def _stored_manifest(self) -> bytes | None:
        content = archive_files.fetch(self.place, NAME)
        return None if content is None else bytes(content)

    def _decoded(self, stored: bytes | None) -> Manifest:
        if stored is None:
            if self.sizes:
                raise Refused(
                    f"{self.place} has {min(self.sizes)} but no {NAME}, so it is not an export"
                    " that can be continued; name another folder"
                )
            return Manifest()
        try:
            fields = msgspec.json.decode(stored, type=dict)
            if fields.get("format") == FORMAT:
                return msgspec.convert(fields, Manifest)
            cause = "it is from another program, or from a newer version of Meterbook"
        except msgspec.DecodeError as error:
            cause = str(error)
        raise Refused(f"{self.place}/{NAME} cannot be read: {cause}")


def _is_partial(name: str) -> bool:
    """Left by a run that was killed. It may hold values that have since been erased."""
    return "/." in name and name.endswith(".parquet.partial")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
