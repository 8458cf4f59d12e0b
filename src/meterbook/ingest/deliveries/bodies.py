"""Records from the body of a request."""

import base64
from collections.abc import Sequence
from typing import Any

from meterbook.core import codec
from meterbook.core.errors import InvalidFile, TooLarge
from meterbook.events.event import FIELDS
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files import json_rows
from meterbook.ingest.shapes import Record

MOST_EVENTS = 10_000

_EVENT_KEYS = {*FIELDS, "specversion"} - {"data"}


def text_of(body: bytes) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeError as error:
        raise InvalidFile(f"the body is not UTF-8: {error}") from None


def json_of(text: str) -> Any:
    try:
        return codec.decode_exact(text)
    except RecursionError:
        raise InvalidFile("the body nests too deep") from None
    except (ValueError, ArithmeticError) as error:
        detail = str(error).removeprefix("JSON is malformed: ")
        raise InvalidFile(f"the body is not valid JSON: {detail}") from None


def records_of(body: bytes) -> list[Record | BadRow]:
    """From one event, an array of them, or JSON Lines."""
    text = text_of(body)
    try:
        value = json_of(text)
    except InvalidFile:
        lines = text.strip()
        if "\n" not in lines or not json_rows.starts_as_lines(lines, _EVENT_KEYS):
            raise
        numbers = range(lines.count("\n") + 1)
        _check_count(len(numbers) - lines.count("\n\n") - lines.count("\n\r\n"))
        return [record for _, record in json_rows.line_rows(numbers, lines)]
    listed = value if isinstance(value, list) else json_rows.wrapped_events(value, _EVENT_KEYS)
    return objects([value] if listed is None else listed)


def binary_cloud_event(attributes: Record, content_type: str | None, body: bytes) -> Record | None:
    """If the body is only an event's data, and its attributes came beside it."""
    media_type = (content_type or "application/json").partition(";")[0].strip().lower()
    if "specversion" not in attributes or media_type.startswith("application/cloudevents"):
        return None
    if not body:
        return attributes
    if media_type.endswith(("/json", "+json")):
        return attributes | {"data": json_of(text_of(body))}
    if media_type.startswith("text/"):
        return attributes | {"data": text_of(body)}
    return attributes | {"data_base64": base64.b64encode(body).decode()}


def objects(values: Sequence[object]) -> list[Record | BadRow]:
    _check_count(len(values))
    return [record for _, record in json_rows.numbered(values)]


def _check_count(events: int) -> None:
    if events > MOST_EVENTS:
        raise TooLarge(f"a request may hold at most {MOST_EVENTS:,} events; send smaller batches")
