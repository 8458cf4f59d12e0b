"""Records from JSON Lines and JSON."""

import re
from collections.abc import Iterable, Iterator
from typing import IO

import ijson

from meterbook import codec
from meterbook.errors import InvalidFile, quoted
from meterbook.event import LARGEST_EVENT
from meterbook.intake.faults import BadRow
from meterbook.intake.files import InputFile
from meterbook.intake.scalars import too_deep, too_large
from meterbook.intake.validation import Row

_BLOCK = 1 << 20
_WRAPPED = re.compile(r'\{\s*"(events|records|items|results|rows)"\s*:\s*\[').match
# A first line that cannot be a whole object, and a second that does not start one.
_SPREAD_OVER_LINES = re.compile(r"\{(?:[^\n]*[,{\[:])?[ \t]*\n\s*[^\s{]").match


def rows(file: InputFile) -> Iterator[Row]:
    prefix = document_prefix(file)
    with file.text() as text:
        if prefix is None:
            for first, block in blocks(text):
                yield from line_rows(first, block)
        else:
            yield from _items(file.name, text, prefix)


def document_prefix(file: InputFile) -> str | None:
    """Where the events are in a JSON document, in ijson's terms; None for JSON Lines."""
    with file.text() as text:
        start = text.read(65_536).lstrip()
    if re.match(r"\[\s*(?:[{\]]|$)", start) or (start[:1] == "[" and "\n{" not in start):
        return "item"
    if wrapped := _WRAPPED(start):
        return f"{wrapped[1]}.item"
    return "" if _SPREAD_OVER_LINES(start) else None


def blocks(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with the number of its first. An overlong line is cut short."""
    first = 1
    while block := text.read(_BLOCK):
        block += (rest := text.readline(LARGEST_EVENT + 1))
        while rest and not rest.endswith("\n"):
            rest = text.readline(LARGEST_EVENT)
        yield first, block
        first += block.count("\n") + (not block.endswith("\n"))


def line_rows(first: int, block: str) -> Iterator[Row]:
    for number, line in enumerate(block.split("\n"), first):
        if len(line) > LARGEST_EVENT:
            yield number, too_large(line)
        elif line := line.strip().removeprefix("\ufeff"):  # files joined with cat each bring one
            try:
                yield number, _object(codec.decode_exact(line))
            except (ValueError, ArithmeticError) as error:
                detail = str(error).removeprefix("JSON is malformed: ")
                yield number, BadRow(f"is not valid JSON: {detail}", "not JSON", content=line)
            except RecursionError:
                yield number, too_deep(line)


def numbered(values: Iterable[object]) -> Iterator[Row]:
    return enumerate(map(_object, values), 1)


def _items(name: str, text: IO[str], prefix: str) -> Iterator[Row]:
    number = 0
    try:
        items = ijson.items(_AsUtf8(text), prefix, multiple_values=True)
        for number, record in numbered(items):
            yield number, record
    except (ijson.JSONError, ArithmeticError) as error:
        detail = str(error).partition("\n")[0]
        raise InvalidFile(
            f"{name}: is not valid JSON, at or after row {number + 1}: {detail}"
        ) from error


def _object(value: object) -> dict[str, object] | BadRow:
    if isinstance(value, dict):
        return value
    return BadRow(f"{quoted(value)} is not a JSON object", "not JSON", content=str(value))


class _AsUtf8:
    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode()
