"""A CloudEvent in binary mode: its attributes are headers, and the body is its data."""

import re
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

from meterbook.core.errors import InvalidFile, quoted
from meterbook.ingest.deliveries import bodies
from meterbook.ingest.faults import BadRow
from meterbook.ingest.shapes import Record

_QUOTED_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"').fullmatch


def records_of(headers: Mapping[str, str], body: bytes) -> list[Record | BadRow]:
    attributes: Record = {
        name.removeprefix("ce-"): _decoded(name, value)
        for name, value in headers.items()
        if name.startswith("ce-")
    }
    event = bodies.binary_cloud_event(attributes, headers.get("content-type"), body)
    return [event] if event else bodies.records_of(body)


def _decoded(name: str, value: str) -> str:
    """As the HTTP binding says: undo any quoting, and then one round of percent-encoding."""
    if inside := _QUOTED_STRING(value):
        value = re.sub(r"\\(.)", r"\1", inside[1])
    try:
        return unquote_to_bytes(value.encode("latin-1")).decode()
    except UnicodeError:
        raise InvalidFile(f"the header {quoted(name)} is not UTF-8 once it is decoded") from None
