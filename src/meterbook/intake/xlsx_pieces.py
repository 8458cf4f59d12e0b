"""Cuts the XML of a sheet into small sheets, each with its cells stacked in column A.

Calamine holds the whole rectangle between a sheet's outermost cells. With the cells stacked, it
still reads every value, but the distance between them costs nothing.
"""

import re
from array import array
from collections.abc import Iterator
from functools import cache
from html import escape
from typing import IO

from meterbook.intake.sheet_limits import BATCH_BYTES, MIB, Limits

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
_HAS_FORMULA = re.compile(rb"[<:]f[\s/>]").search

# A sheet's XML, and the row and the column that each of its cells came from, in turn.
Piece = tuple[bytes, "array[int]"]


def pieces(sheet: IO[bytes], limits: Limits) -> Iterator[Piece]:
    row = 0
    for rows in _runs_of_rows(sheet, limits):
        plain = _COMMENT_OR_CDATA.sub(_as_text, rows) if b"<!" in rows else rows
        stacked, places, row = _stacked(_ONLY_FORMATTED.sub(b"", plain), row)
        if _HAS_FORMULA(stacked):
            # A program may save a formula with no value. Read as empty, it would take a default.
            stacked = _UNCOMPUTED.sub(rb'<c \2 t="e"><v>#N/A</v></c>', stacked)
        yield b"<worksheet><sheetData>%b</sheetData></worksheet>" % stacked, places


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


def _stacked(rows: bytes, row: int) -> tuple[bytes, "array[int]", int]:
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
    return b"".join(stacked), array("I", places), row


@cache
def _column(letters: bytes) -> int:
    if not 1 <= len(letters) <= 3:
        raise ValueError("a cell's address has no valid column")
    return sum((letter - 64) * 26**power for power, letter in enumerate(letters.upper()[::-1]))
