"""Reads Protobuf by its writer's schema.

Protobuf's own mapping to JSON would rename fields, leave out zeros and make text of an int64.
"""

from base64 import b64decode
from collections.abc import Callable, Mapping
from decimal import Decimal
from io import BytesIO
from typing import Any

# It loads Google's and Confluent's own types, which schemas import without a reference.
import confluent_kafka.schema_registry.common.protobuf  # noqa: F401
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import SerializationError
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError

from meterbook.core.decimals import EXACT
from meterbook.ingest.faults import BadRow
from meterbook.integrations.kafka.registry import numbers

_ANY_FRAME = bytes(5)
_SCALARS = "Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes"


def reader(text: str, referenced: Mapping[str, str]) -> Callable[[bytes], object]:
    """Each text is a file's descriptor in base64, as the registry gives it when asked to."""
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(name: str, text: str | None) -> Any:
        file = FileDescriptorProto.FromString(
            b64decode(text, validate=True)
            if text
            else descriptor_pool.Default().FindFileByName(name).serialized_pb
        )
        file.name = name
        for needed in file.dependency:
            if needed not in added:
                added.add(needed)
                add(needed, referenced.get(needed))
        pool.Add(file)
        return file

    file = add("the schema", text)

    def read(payload: bytes) -> object:
        try:
            frame = SchemaId("PROTOBUF")
            body = frame.from_bytes(BytesIO(_ANY_FRAME + payload)).read()
            kind = pool.FindMessageTypeByName(_name_at(file, frame.message_indexes or [0]))
            return _record(message_factory.GetMessageClass(kind).FromString(body))
        except (DecodeError, SerializationError, EOFError, LookupError, ValueError) as error:
            raise BadRow(f"the message does not fit its Protobuf schema: {error}") from None

    return read


def _name_at(file: Any, indexes: list[int]) -> str:
    names, kinds = [file.package], file.message_type
    for index in indexes:
        if not 0 <= index < len(kinds):
            raise LookupError(f"it has no message at {indexes}")
        names.append(kinds[index].name)
        kinds = kinds[index].nested_type
    return ".".join(filter(None, names))


def _record(message: Any) -> dict[str, Any]:
    """A field that cannot tell zero from unset is zero."""
    return {
        field.name: _field(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or field.has_default_value or message.HasField(field.name)
    }


def _field(field: Any, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        of_values = field.message_type.fields_by_name["value"]
        return {_key(key): _value(of_values, value[key]) for key in value}
    return [_value(field, item) for item in value] if field.is_repeated else _value(field, value)


def _key(key: object) -> str:
    return str(key).lower() if isinstance(key, bool) else str(key)


def _value(field: Any, value: Any) -> Any:
    if field.message_type:
        plain: Callable[[Any], Any] = _WELL_KNOWN.get(field.message_type.full_name, _record)
        return plain(value)
    if field.enum_type:
        if field.enum_type.full_name == "google.protobuf.NullValue":
            return None
        named = field.enum_type.values_by_number.get(value)
        return named.name if named else value
    if field.type == field.TYPE_FLOAT:
        return numbers.of_single(value)
    return numbers.of_double(value) if field.type == field.TYPE_DOUBLE else value


def _only_field(message: Any) -> Any:
    return next(iter(_record(message).values()), None)


def _seconds(duration: Any) -> Decimal:
    return Decimal(duration.seconds * 10**9 + duration.nanos).scaleb(-9, EXACT)


_WELL_KNOWN: dict[str, Callable[[Any], Any]] = {
    **{f"google.protobuf.{name}Value": _only_field for name in (*_SCALARS, "List", "")},
    "google.protobuf.Struct": _only_field,
    "google.protobuf.Timestamp": lambda time: time.ToJsonString(),
    "google.protobuf.Duration": _seconds,
    "google.type.Decimal": _only_field,
    "confluent.type.Decimal": lambda number: numbers.of_unscaled(number.value, number.scale),
}
