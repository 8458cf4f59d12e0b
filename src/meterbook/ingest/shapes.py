"""Brings a record, whatever its shape, to an event's own fields."""

import base64
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from meterbook.core import codec, names
from meterbook.core.errors import did_you_mean, quoted
from meterbook.events.event import FIELDS, is_attribute_name, joined_id
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files.columns import likely_column
from meterbook.ingest.options import FileOptions, Wanted
from meterbook.ingest.scalars import ABSENT, id_from, name_from

Record = dict[str, Any]

_OWN = frozenset(FIELDS)
# They describe one delivery, and may differ between retries of one event.
_ENVELOPE = ("specversion", "datacontenttype", "dataschema", "traceparent", "tracestate")
_IN_CLOUD_EVENTS = {"customer": "subject", "occurred_at": "time"}


class EventFields(Struct, gc=False, forbid_unknown_fields=True):
    """An event's fields, not yet checked."""

    occurred_at: Any
    customer: Any
    type: Any
    id: Any = ABSENT
    request_id: Any = ABSENT
    data: Any = None


class CloudFields(EventFields, gc=False):
    extensions: str = ""  # the names of those that went into its data


class Shaper:
    def __init__(self, options: FileOptions, wanted: Wanted) -> None:
        self._options, self._null = options, frozenset(options.null)
        self._map = dict(options.map) | ({"id": options.id[0]} if len(options.id) == 1 else {})
        self._id_columns = options.id if len(options.id) > 1 else ()
        self.as_is = not any(
            (self._map, options.id, options.set, self._null, options.default, options.skip_without)
        )
        # A row may lack these columns. One that every row lacks is misspelled.
        self._optional = {*options.default, *["id"] * options.id_from_content} & self._map.keys()
        self.unseen = {*options.skip_without, *(self._map[field] for field in self._optional)}
        # A mapped column leaves the data, unless a meter reads it too.
        self._moved = {
            part for columns in self._map.values() for part in (columns, *columns.split("+"))
        }
        self._moved -= wanted.fields

    def __call__(self, record: Record) -> EventFields:
        event = self._event(record)
        if lacking := [name for name in ("occurred_at", "customer", "type") if name not in event]:
            if not (self._options.id_from_content or "id" in event or "request_id" in event):
                lacking.append("id")
            raise missing(lacking, record)
        if "specversion" not in record:
            return EventFields(**event)
        own = as_object(record.get("data"))
        added = (name for name in map(str, event["data"]) if name in record and name not in own)
        return CloudFields(**event, extensions=" ".join(filter(is_attribute_name, added)))

    def skips(self, record: Record) -> bool:
        if not (self.unseen or self._options.skip_without):
            return False
        fields = as_event_fields(record)
        self.unseen = {name for name in self.unseen if value_in(fields, name) is ABSENT}
        values = [value_in(fields, name) for name in self._options.skip_without]
        return bool(values) and all(
            is_blank(value) or (isinstance(value, str) and value in self._null) for value in values
        )

    def _event(self, record: Record) -> Record:
        if self.as_is and record.keys() <= _OWN:
            return record
        rest = as_event_fields(record)
        if self._null:
            rest = self._without_nulls(rest)
        given = {
            field: _column(rest, name, optional=field in self._optional)
            for field, name in self._map.items()
        }
        if self._id_columns:
            parts = [id_from(_column(rest, column), column) for column in self._id_columns]
            given["id"] = joined_id(*parts) if any(parts) else ""
        given |= self._options.set
        for name in self._moved:
            rest.pop(name, None)
        event = {field: rest.pop(field) for field in _OWN if field in rest and field not in given}
        event |= {field: value for field, value in given.items() if field in _OWN}
        data = dict(as_object(event.get("data")))
        for name, value in rest.items():
            if name == "ingested_at":
                data[name] = value
            elif name in data and data[name] != value and value not in (None, ""):
                problem = f"{name}: is both beside data and in it, with different values"
                raise BadRow(problem, f"two {name}")
            data.setdefault(name, value)
        for name in given.keys() - _OWN:
            if name in data and self._map.get(name) not in (name, f"data.{name}"):
                data[f"{name}_column"] = data[name]
            data[name] = given[name]
        event["data"] = data
        for name, value in self._options.default.items():
            holder = event if name in _OWN else data
            if is_blank(holder.get(name)):
                holder[name] = value
        return event

    def _without_nulls(self, fields: Record) -> Record:
        kept = {k: None if isinstance(v, str) and v in self._null else v for k, v in fields.items()}
        if isinstance(data := kept.get("data"), dict):
            kept["data"] = self._without_nulls(data)
        return kept


def value_in(record: Record, column: str) -> Any:
    """A column's value, or ABSENT. Dots in its name lead into objects, and a plus joins columns."""
    if column in record:
        return record[column]
    for value in (record, record.get("data")):
        for key in column.split("."):
            value = value.get(key, ABSENT) if isinstance(value, Mapping) else ABSENT
        if value is not ABSENT:
            return value
    if len(parts := column.split("+")) > 1:
        values = [value_in(record, part) for part in parts]
        if ABSENT not in values:
            return " ".join(map(str, values)).strip()
    return ABSENT


def is_blank(value: object) -> bool:
    return value is None or value is ABSENT or (isinstance(value, str) and not value.strip())


def _column(record: Record, name: str, optional: bool = False) -> Any:
    if (value := value_in(record, name)) is not ABSENT:
        return value
    if optional:
        return None
    hint = did_you_mean(name, record).removeprefix("; ") or f"there are {_listed(record)}"
    raise BadRow(f"there is no column {quoted(name)}", f"no {name}", hint)


def as_event_fields(record: Record) -> Record:
    """A copy of the record, with a CloudEvent's attributes under an event's own names."""
    return _from_cloud_event(record) if "specversion" in record else dict(record)


def as_object(data: object) -> Record:
    if isinstance(data, dict):
        return data
    if isinstance(data, str) and data.startswith("{"):  # as warehouses export a JSON column
        with suppress(ValueError, ArithmeticError, RecursionError):
            return dict(codec.decode_exact(data))
    return {} if data is None or data == "" else {"value": data}


def missing(fields: Sequence[str], record: Record) -> BadRow:
    """The fault of a record that lacks some fields altogether, with the options that mend it."""
    cloud = "specversion" in record
    said = [
        f"{_IN_CLOUD_EVENTS[field]} ({field})" if cloud and field in _IN_CLOUD_EVENTS else field
        for field in fields
    ]
    remedy = "; ".join(_remedy(field, record) for field in fields)
    if not cloud and fields != ["id"]:
        remedy += f". The fields are {_listed(record)}"
    return BadRow(f"there is no {', no '.join(said)}", f"no {' '.join(fields)}", remedy)


def _remedy(field: str, record: Record) -> str:
    column = likely_column(
        field, (name for name, value in record.items() if value and name not in _OWN)
    )
    shown = shlex.quote(column) if column else "COLUMN"
    if field == "id":
        return f"use --id {shown} or --id-from-content"
    return f"use --map {field}={shown}" + (
        f" or --set {field}=NAME" if field != "occurred_at" else ""
    )


def _listed(record: Record) -> str:
    shown = ", ".join(map(quoted, list(record)[:12])) or "no fields"
    return shown + (", ..." if len(record) > 12 else "")


def _from_cloud_event(event: Record) -> Record:
    record = {k: v for k, v in event.items() if k not in _ENVELOPE and v is not None}
    for ours, theirs in _IN_CLOUD_EVENTS.items():
        if theirs in record:
            record[ours] = record.pop(theirs)
    source = name_from(record.pop("source", None), "source", names.LONGEST_ID)
    if event_id := name_from(record.get("id"), "id", names.LONGEST_ID):
        record["id"] = joined_id(source, event_id)
    if "data_base64" in record and "json" in str(event.get("datacontenttype") or "json"):
        with suppress(ValueError, TypeError, ArithmeticError, RecursionError):  # else it stays text
            record["data"] = codec.decode_exact(base64.b64decode(record["data_base64"]))
            del record["data_base64"]
    return record


def with_data_unpacked(record: Record) -> Record | BadRow:
    """A table's row, with the JSON object that its `data` cell may hold."""
    cell = record.get("data")
    if isinstance(cell, str) and cell.startswith("{"):
        try:
            record["data"] = codec.decode_exact(cell)
        except (ValueError, ArithmeticError, RecursionError) as error:
            problem = f"data: is not valid JSON: {error}"
            return BadRow(problem, "bad data", content=codec.encode(record))
    return record
