"""A CloudEvent in binary mode: its attributes are headers, and the body is its data."""

from collections.abc import Mapping
from urllib.parse import unquote

from meterbook.intake import bodies
from meterbook.intake.faults import BadRow
from meterbook.intake.shapes import Record


def records_of(headers: Mapping[str, str], body: bytes) -> list[Record | BadRow]:
    attributes: Record = {
        name.removeprefix("ce-"): unquote(value.encode("latin-1"))
        for name, value in headers.items()
        if name.startswith("ce-")
    }
    event = bodies.binary_cloud_event(attributes, headers.get("content-type"), body)
    return [event] if event else bodies.records_of(body)
