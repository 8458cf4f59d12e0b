"""The header and the cells of a spreadsheet."""

import io
import re
import zlib
from collections.abc import Collection, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from typing import IO
from zipfile import BadZipFile, ZipFile, is_zipfile

from python_calamine import CalamineError, CalamineWorkbook, CellError

from meterbook.errors import InvalidFile, did_you_mean, quoted
from meterbook.intake import headers
from meterbook.intake.files import InputFile
from meterbook.intake.headers import Cells, Grid

_DIGITS_KEPT = 10**15  # by a spreadsheet
_UNCOMPUTED = re.compile(
    rb'<c (r="\w+")(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def sheet_grid(file: InputFile, known: Collection[str], name: str | None) -> Grid | None:
    try:
        workbook = CalamineWorkbook.from_filelike(_with_uncomputed_as_errors(file))
        if name and name not in workbook.sheet_names:
            hint = did_you_mean(name, workbook.sheet_names)
            raise InvalidFile(f"{file.name}: has no sheet {quoted(name)}{hint}")
        titles = [name] if name else workbook.sheet_names
        sheets = {one: workbook.get_sheet_by_name(one, load_merged_cells=False) for one in titles}
    except (CalamineError, BadZipFile, zlib.error) as error:
        raise InvalidFile(f"{file.name}: cannot be read as a spreadsheet: {error}") from error

    def rows(title: str) -> Iterator[Cells]:
        cells = sheets[title].iter_rows(preserve_errors=True) if sheets[title].height else iter(())
        return enumerate((list(map(_cell, row)) for row in cells), 1)

    found = {one: header for one in sheets if (header := headers.find(rows(one), known))}
    if not found:
        return None
    title, best = max(found.items(), key=lambda option: option[1].merit)
    alike = [
        one
        for one, header in found.items()
        if header.is_sure
        or header.merit == best.merit
        or (header.filled >= best.filled and not header.all_words)
    ]
    if len(alike) > 1:
        listed = ", ".join(map(quoted, alike))
        raise InvalidFile(
            f"{file.name}: the sheets {listed} could each be meant; name one with --sheet"
        )
    return Grid(best, None, lambda: rows(title))


def _with_uncomputed_as_errors(file: InputFile) -> IO[bytes]:
    """A program may save a formula with no value. Read as empty, it would take a default."""
    if not is_zipfile(file.binary()):
        return file.binary()
    with ZipFile(file.binary()) as original, ZipFile(copy := io.BytesIO(), "w") as changed:
        for name in original.namelist():
            changed.writestr(
                name, _UNCOMPUTED.sub(rb'<c \1 t="e"><v>#N/A</v></c>', original.read(name))
            )
    copy.seek(0)
    return copy


def _cell(value: object) -> object:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        # A spreadsheet holds a double; its shortest decimal is what was typed.
        return (
            int(value) if value.is_integer() and abs(value) < _DIGITS_KEPT else Decimal(repr(value))
        )
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, CellError):
        return value.value
    return str(value) if isinstance(value, timedelta) else value
