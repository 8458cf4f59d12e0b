"""A CloudEvent in binary mode: its attributes are headers, and the body is its data."""

import base64
from collections.abc import Mapping
from urllib.parse import unquote

from meterbook.intake import bodies
from meterbook.intake.faults import BadRow
from meterbook.intake.shapes import Record


def records_of(headers: Mapping[str, str], body: bytes) -> list[Record | BadRow]:
    media_type = headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if "ce-specversion" not in headers or media_type.startswith("application/cloudevents"):
        return bodies.records_of(body)
    event: Record = {
        name.removeprefix("ce-"): unquote(value.encode("latin-1"))
        for name, value in headers.items()
        if name.startswith("ce-")
    }
    if body and media_type.endswith(("/json", "+json")):
        event["data"] = bodies.json_of(bodies.text_of(body))
    elif body and media_type.startswith("text/"):
        event["data"] = bodies.text_of(body)
    elif body:
        event["data_base64"] = base64.b64encode(body).decode()
    return [event]
