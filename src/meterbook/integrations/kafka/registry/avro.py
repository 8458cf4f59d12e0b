"""Reads Avro by its writer's schema."""

import json
from collections.abc import Callable, Mapping
from io import BytesIO
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS

from meterbook.ingest.faults import BadRow
from meterbook.integrations.kafka.registry import numbers

# fastavro would give floats, and would round a decimal that has more digits than its schema says.
_EXACT = "meterbook-exact"
_READERS: dict[str, Any] = {
    "float": lambda value, *_: numbers.of_single(value),
    "double": lambda value, *_: numbers.of_double(value),
    "bytes": lambda value, schema, _: numbers.of_unscaled(value, schema.get("scale", 0)),
    "fixed": lambda value, schema, _: numbers.of_unscaled(value, schema.get("scale", 0)),
}
LOGICAL_READERS.update({f"{kind}-{_EXACT}": read for kind, read in _READERS.items()})


def reader(text: str, referenced: Mapping[str, str]) -> Callable[[bytes], object]:
    named: dict[str, Any] = {}
    for other in referenced.values():
        fastavro.parse_schema(_exact(json.loads(other)), named)
    schema = fastavro.parse_schema(_exact(json.loads(text)), named)

    def read(payload: bytes) -> object:
        try:
            record = fastavro.schemaless_reader(stream := BytesIO(payload), schema)
        except (ValueError, LookupError, ArithmeticError, EOFError, RecursionError) as error:
            raise BadRow(f"the message does not fit its Avro schema: {error!r}") from None
        if stream.tell() < len(payload):
            raise BadRow("the message does not fit its Avro schema: it has bytes left over")
        if not isinstance(record, dict):
            raise BadRow("a message must hold one event, as an Avro record")
        return record

    return read


def _exact(schema: Any) -> Any:
    """The schema, with our own readers for its floats and decimals."""
    if isinstance(schema, list):
        return list(map(_exact, schema))
    if schema in ("float", "double"):
        return {"type": schema, "logicalType": _EXACT}
    if not isinstance(schema, dict):
        return schema
    kind = schema["type"]
    is_decimal = kind in ("bytes", "fixed") and schema.get("logicalType") == "decimal"
    if is_decimal or kind in ("float", "double"):
        return schema | {"logicalType": _EXACT}
    inner = {key: _exact(schema[key]) for key in ("type", "items", "values") if key in schema}
    if "fields" in schema:
        # Defaults are for readers with another schema, and fastavro is strict about them.
        inner["fields"] = [
            {"name": field["name"], "type": _exact(field["type"])} for field in schema["fields"]
        ]
    return schema | inner
