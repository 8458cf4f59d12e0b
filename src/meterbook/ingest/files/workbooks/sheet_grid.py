"""The header and the cells of a spreadsheet.

Another process reads it, since calamine aborts the one it is in when memory runs out.
"""

from collections.abc import Collection
from contextlib import closing
from functools import partial
from pathlib import Path

from meterbook.core.runtime import temporary
from meterbook.core.runtime.worker import Worker, WorkerDied
from meterbook.ingest.files.headers import Grid
from meterbook.ingest.files.input_files import InputFile
from meterbook.ingest.files.workbooks import sheet_table
from meterbook.ingest.files.workbooks.sheet_limits import MIB, Limits


def sheet_grid(file: InputFile, known: Collection[str], name: str | None) -> Grid | None:
    limits = Limits(file.name, file.size)
    with temporary.folder() as folder:
        workbook, saved = folder / "workbook", folder / "rows"
        _copy(file, workbook, limits)
        try:
            with closing(Worker()) as worker:
                table = worker.call(partial(sheet_table.save, workbook, saved, known, name, limits))
        except WorkerDied as error:
            raise limits.exhausted() from error
        if table is None:
            return None
        with saved.open("rb") as rows:
            return Grid(table.header, None, partial(table.rows, file.kept(rows)))


def _copy(file: InputFile, path: Path, limits: Limits) -> None:
    content = file.binary()
    with path.open("wb") as copy:
        while block := content.read(MIB):
            copy.write(block)
            limits.check_unpacked(copy.tell())  # the file may be gzipped
