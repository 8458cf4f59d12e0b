"""Records from JSON Lines and JSON."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import IO, Any

import msgspec

from meterbook.core import codec
from meterbook.core.errors import InvalidFile, quoted
from meterbook.events.event import LARGEST_EVENT, Chunk
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files.columns import likely_column
from meterbook.ingest.files.input_files import InputFile
from meterbook.ingest.scalars import too_deep, too_large
from meterbook.ingest.shapes import EventFields
from meterbook.ingest.validation import Row, Validator

# Whole lines, with their numbers.
Block = tuple[range, str]

_decode_lines = msgspec.json.Decoder(EventFields, float_hook=Decimal).decode_lines
_BLOCK = 1 << 20
LISTS = ("events", "records", "items", "results", "rows", "data", "value")
_SPACE = re.compile(r"[ \t\n\r\ufeff]*").match
_UNREADABLE = (ValueError, ArithmeticError, RecursionError)


def rows(file: InputFile, columns: Collection[str], whole: bool = False) -> Iterator[Row]:
    """The file's records. One that has any of the `columns` is an event, and no wrapper.

    With `whole`, no object is a wrapper, and each is read whole, however long it is.
    """
    if not whole and has_lines(file, columns):
        for block in blocks(file):
            yield from line_rows(*block)
        return
    with file.text() as text:
        number, document = 0, _Document(text, columns)
        try:
            for number, record in numbered(document.objects() if whole else document.events()):
                yield number, record
        except UnicodeError:
            raise
        except _UNREADABLE as error:
            why = (
                "it nests too deep"
                if isinstance(error, RecursionError)
                else getattr(error, "msg", error)
            )
            raise InvalidFile(f"{file.name}, row {number + 1}: is not valid JSON: {why}") from error


def has_lines(file: InputFile, columns: Collection[str]) -> bool:
    """Whether it is JSON Lines, in which one bad line spoils no other."""
    with file.text() as text:
        return starts_as_lines(text.read(2 * LARGEST_EVENT).lstrip(), columns)


def starts_as_lines(start: str, columns: Collection[str]) -> bool:
    first, *others = islice(filter(str.strip, [*start.split("\n", 100), "."]), 2)
    if re.match(r"\[\s*[{\]]", start):
        return False
    try:
        return wrapped_events(codec.decode_exact(first), columns) is None
    except _UNREADABLE:
        return not start.startswith("{") or any(other.startswith("{") for other in others)


def blocks(file: InputFile) -> Iterator[Block]:
    """The file's lines. One that is too long is cut short."""
    first = 1
    with file.text() as text:
        while block := text.read(_BLOCK):
            block += (rest := text.readline(LARGEST_EVENT + 1))
            while rest and not rest.endswith("\n"):
                rest = text.readline(LARGEST_EVENT)
            block = block if block.endswith("\n") else f"{block}\n"
            yield (numbers := range(first, first + block.count("\n"))), block
            first = numbers.stop


def validated_lines(lines: Block, validator: Validator) -> Chunk:
    """A block of JSON Lines, decoded in one call if every line has just an event's fields."""
    (numbers, block), shaped = lines, []
    if validator.shape.as_is:
        with suppress(*_UNREADABLE):
            shaped = _decode_lines(block)
    if len(shaped) != len(numbers):
        return validator.chunk(line_rows(numbers, block))
    split = cache(block.split)
    return validator.shaped_chunk(numbers, shaped, lambda at: codec.decode_exact(split("\n")[at]))


def line_rows(numbers: range, block: str) -> Iterator[Row]:
    for number, line in zip(numbers, block.split("\n"), strict=False):
        if len(line) > LARGEST_EVENT:
            yield number, too_large(line)
        elif line := line.strip().removeprefix("\ufeff"):  # files joined with cat each bring one
            try:
                yield number, _object(codec.decode_exact(line))
            except RecursionError:
                yield number, too_deep(line)
            except _UNREADABLE as error:
                detail = str(error).removeprefix("JSON is malformed: ")
                yield number, BadRow(f"is not valid JSON: {detail}", "not JSON", content=line)


def numbered(values: Iterable[object]) -> Iterator[Row]:
    return enumerate(map(_object, values), 1)


def _object(value: object) -> dict[str, object] | BadRow:
    if isinstance(value, dict | BadRow):
        return value
    return BadRow(f"{quoted(value)} is not a JSON object", "not JSON", content=str(value))


def wrapped_events(value: object, columns: Collection[str]) -> list[Any] | None:
    """The events of an object that only wraps them, as {"events": [...]} does."""
    if not isinstance(value, dict) or is_event(value, columns):
        return None
    lists = [value[key] for key in LISTS if isinstance(value.get(key), list)]
    return (
        lists[0]
        if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0][:1])
        else None
    )


def is_event(keys: Collection[str], columns: Collection[str]) -> bool:
    return any(key in columns for key in keys) or bool(likely_column("occurred_at", keys))


class _Document:
    """Top-level JSON values, read a part at a time, so that only one event is in memory."""

    def __init__(self, text: IO[str], columns: Collection[str]) -> None:
        self._text, self._columns = text, columns
        self._buffer, self._at = "", 0
        self._decoder = json.JSONDecoder(parse_float=Decimal, parse_constant=str)

    def events(self) -> Iterator[object]:
        while mark := self._peek():
            if mark == "[":
                yield from (self._value() for _ in self._members("]"))
                continue
            try:
                value = self._value()
            except json.JSONDecodeError:
                if mark != "{":
                    raise
                yield from self._long_wrapper()
            else:
                listed = wrapped_events(value, self._columns)
                yield from [value] if listed is None else listed

    def objects(self) -> Iterator[object]:
        while mark := self._peek():
            if mark == "[":
                yield from (self._long_value() for _ in self._members("]"))
            else:
                yield self._long_value()

    def _long_value(self) -> object:
        while True:
            try:
                return self._value()
            except json.JSONDecodeError:
                if not (more := self._text.read(len(self._buffer))):
                    raise
                self._buffer += more

    def _long_wrapper(self) -> Iterator[object]:
        keys, lists = [], 0
        for _ in self._members("}"):
            keys.append(str(self._value()))
            self._take(":")
            if keys[-1] in LISTS and self._peek() == "[":
                lists += 1
                yield from (self._value() for _ in self._members("]"))
            else:
                self._value()
        if lists != 1 or is_event(keys, self._columns):
            raise ValueError(str(too_large()))

    def _members(self, close: str) -> Iterator[None]:
        self._take("[{")
        if self._peek() == close:
            self._take(close)
            return
        yield
        while self._take("," + close) == ",":
            yield

    def _value(self) -> object:
        self._peek()
        value, self._at = self._decoder.raw_decode(self._buffer, self._at)
        return value

    def _take(self, marks: str) -> str:
        if not (mark := self._peek()) or mark not in marks:
            raise ValueError(f"expected {' or '.join(marks)} but found {mark or 'the end'}")
        self._at += 1
        return mark

    def _peek(self) -> str:
        """The next mark, with enough read after it for the largest event, even if indented."""
        while True:
            self._at = _SPACE(self._buffer, self._at).end()  # type: ignore[union-attr]
            ahead = len(self._buffer) - self._at
            if ahead > 4 * LARGEST_EVENT or not (more := self._text.read(4 * LARGEST_EVENT)):
                return self._buffer[self._at : self._at + 1]
            self._buffer, self._at = self._buffer[self._at :] + more, 0
