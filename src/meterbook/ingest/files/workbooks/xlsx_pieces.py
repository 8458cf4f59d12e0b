"""Cuts the XML of a sheet into small sheets.

Calamine holds the whole rectangle between a sheet's outermost cells. So a piece whose cells may be
far apart has them stacked in column A, where calamine still reads every value.
"""

import re
from array import array
from collections.abc import Iterator
from functools import cache
from html import escape
from typing import IO

from meterbook.ingest.files.workbooks.sheet_limits import BATCH_BYTES, MIB, Limits

_BLOCK = 1 << 17
_PREFIX = rb"(?:[\w.-]++:)?"
_START = re.compile(rb"<%bsheetData(?:\s[^>]*?)?(/?)>" % _PREFIX)
_END = re.compile(rb"</%bsheetData\s*>" % _PREFIX)
_UP_TO_LAST_ROW = re.compile(rb".*(?=<%brow[\s/>])" % _PREFIX, re.DOTALL)
_COMMENT_OR_CDATA = re.compile(rb"<!--.*?-->|<!\[CDATA\[(.*?)]]>", re.DOTALL)
# A cell with no address follows the one before, so that one has to stay.
_ONLY_FORMATTED = re.compile(rb'<c r="[^<>/]*+/>(?:<c r="[^<>/]*+/>)*(?=</row>|<c r=)')
_ROW_OR_CELL = re.compile(
    rb"""(<%b(?:c|row))(?=[\s/>])(?:([^>]*?)\sr\s*=\s*["']([A-Za-z]*)([^"']*)["'])?""" % _PREFIX
)
_UNCOMPUTED = re.compile(
    rb"""<(%b)c (r="\w+")(?![^>]*t=["']str["'])[^>]*+(?<!/)>\s*"""
    rb"<\1f(?:[^>]*/>|[^>]*>[^<]*</\1f>)\s*(?:<\1v ?/>|<\1v></\1v>)?\s*</\1c>" % _PREFIX
)
_PREFIXED = re.compile(rb":(?:c|row)[\s/>]")
_OTHER_CELL = re.compile(rb'<c(?! r="[A-Z]{1,2}[0-9])')
_NEAR_ROWS = 2_000
_ROW_NUMBER = re.compile(rb'<row r="([0-9]+)"')


def pieces(sheet: IO[bytes], limits: Limits) -> Iterator[tuple[bytes, bytes]]:
    """Each piece's XML and, if its cells are stacked, an array of each one's row and column."""
    row = 0
    for rows in _runs_of_rows(sheet, limits):
        plain = _COMMENT_OR_CDATA.sub(_as_text, rows) if b"<!" in rows else rows
        xml, places = _ONLY_FORMATTED.sub(b"", plain), b""
        if last := _last_row_if_compact(xml):
            row = last
        else:
            xml, places, row = _stacked(xml, row)
        if b"<f" in xml or b":f" in xml:
            # A program may save a formula with no value. Read as empty, it would take a default.
            xml = _UNCOMPUTED.sub(rb'<c \2 t="e"><v>#N/A</v></c>', xml)
        yield b"<worksheet><sheetData>%b</sheetData></worksheet>" % xml, places


def _runs_of_rows(sheet: IO[bytes], limits: Limits) -> Iterator[bytes]:
    held, has_started = b"", False
    # The reads grow with what is held, so that a long row is not searched over and over.
    while block := sheet.read(max(_BLOCK, len(held) // 2)):
        held += block
        if not has_started and (start := _START.search(held)):
            if start[1]:
                return
            held, has_started = held[start.end() :], True
        if has_started and b"sheetData" in held and (end := _END.search(held)):
            yield held[: end.start()]
            # The checksum is checked only at the very end.
            while sheet.read(_BLOCK):
                pass
            return
        if has_started and (rows := _UP_TO_LAST_ROW.match(held)) and rows.end():
            yield rows[0]
            held = held[rows.end() :]
        if len(held) > BATCH_BYTES:
            raise limits.refusal(f"has a row of more than {BATCH_BYTES // MIB} MiB")
    if has_started or b"<" not in held or b"\0" in held:
        raise ValueError("a sheet is cut short, or is not UTF-8")


def _as_text(found: re.Match[bytes]) -> bytes:
    return escape((found[1] or b"").decode(), quote=False).encode()


def _last_row_if_compact(rows: bytes) -> int | None:
    """Compact rows are near each other and narrow, and all of their cells have an address."""
    numbers = list(map(int, _ROW_NUMBER.findall(rows)))
    if not numbers or max(numbers) - min(numbers) > _NEAR_ROWS or _PREFIXED.search(rows):
        return None
    is_addressed = len(numbers) == rows.count(b"<row") and not _OTHER_CELL.search(rows)
    return numbers[-1] if is_addressed else None


def _stacked(rows: bytes, row: int) -> tuple[bytes, bytes, int]:
    """`row` is the number of the row before these; the number of their last is returned."""
    parts = _ROW_OR_CELL.split(rows)
    stacked, places = [parts[0]], list[int]()
    column = count = 0
    rest = iter(parts[1:])
    for tag, before, letters, digits, after in zip(rest, rest, rest, rest, rest, strict=True):
        if tag.endswith(b"row"):
            row, column = int(digits) if digits else row + 1, 0
            stacked += (tag, before or b"", after)
        else:
            column = column + 1 if digits is None else _column(letters)
            places += (row if digits is None else int(digits), column)
            count += 1
            stacked += (tag, b' r="A%d"' % count, before or b"", after)
    return b"".join(stacked), array("I", places).tobytes(), row


@cache
def _column(letters: bytes) -> int:
    if not 1 <= len(letters) <= 3:
        raise ValueError("a cell's address has no valid column")
    return sum((letter - 64) * 26**power for power, letter in enumerate(letters.upper()[::-1]))
