"""Finds the schema that a message names, and makes the message JSON."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING
from uuid import UUID

import msgspec

from meterbook.core.errors import Refused
from meterbook.ingest.deliveries.from_brokers import Decoded, Headers, Message, content_of
from meterbook.ingest.faults import BadRow

if TYPE_CHECKING:
    from meterbook.integrations.kafka.registry.client import Registry

_PREFIX = "schema.registry."
_UNPREFIXED = "basic.auth.", "bearer.auth."  # as Confluent's own samples give them
_HEADER = "__value_schema_id"
_FRAME_SIZES = {b"\0": 5, b"\1": 17}  # a magic byte, and then a schema's id or its GUID

_encode = msgspec.json.Encoder(decimal_format="number").encode


def split_settings(settings: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """librdkafka's, and those of the registry's client."""
    theirs = {key for key in settings if key.startswith((_PREFIX, *_UNPREFIXED))}
    return (
        {key: value for key, value in settings.items() if key not in theirs},
        {key.removeprefix(_PREFIX): settings[key] for key in theirs},
    )


class Decoder:
    def __init__(self, settings: Mapping[str, str]) -> None:
        self._registry = _registry(settings) if settings else None

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        """Those with no framing stay as they are. An outage raises `Unavailable`."""
        unknown: set[int | UUID] = set()  # asked for once in a batch, and again in the next
        return [self._decoded(message, unknown) for message in messages]

    def _decoded(self, message: Message, unknown: set[int | UUID]) -> Message:
        value, headers = message.value(), message.headers()
        if not value or not (headers or value[0] < 2):
            return message
        said = dict(headers or ())
        frame = said.get(_HEADER) or value
        if not (size := _FRAME_SIZES.get(frame[:1])) or len(frame) < size:
            return message
        schema_id = int.from_bytes(frame[1:5]) if size == 5 else UUID(bytes=frame[1:size])
        # In a header, Protobuf's message indexes follow the id just as they do in a prefix.
        payload = frame[size:] + value if said.get(_HEADER) else value[size:]
        if _has_binary_data(said):
            return message
        try:
            decoded: bytes | BadRow = self._json_of(schema_id, payload, unknown)
        except BadRow as fault:
            decoded = BadRow(str(fault), content=content_of(value))
        # A CloudEvent's content type was that of the data before it was made JSON.
        kept: Headers = [(name, text) for name, text in said.items() if name != "content-type"]
        return Decoded(message.offset(), decoded, kept)

    def _json_of(self, schema_id: int | UUID, payload: bytes, unknown: set[int | UUID]) -> bytes:
        if not self._registry:
            if _is_json_object(payload):
                return payload
            raise BadRow(
                f"the message is not JSON, and names the schema {schema_id}; to read Avro or"
                f" Protobuf, set {_PREFIX}url in the consumer's settings"
            )
        read: Callable[[bytes], object] | None
        if schema_id in unknown or not (read := self._registry.reader(schema_id)):
            unknown.add(schema_id)
            raise BadRow(f"the message names the schema {schema_id}, which the registry lacks")
        record = read(payload)
        return record if isinstance(record, bytes) else _encode(record)


def _registry(settings: Mapping[str, str]) -> "Registry":
    try:
        from meterbook.integrations.kafka.registry.client import Registry
    except ImportError as error:
        problem = f"the Schema Registry needs {error.name}: install the extra 'kafka' again"
        raise Refused(problem) from None
    return Registry(settings)


def _is_json_object(payload: bytes) -> bool:
    return payload.lstrip().startswith(b"{")


def _has_binary_data(headers: Mapping[str, bytes | None]) -> bool:
    """A CloudEvent's data may be any bytes, and may begin as the framing does by chance."""
    kind = (headers.get("content-type") or b"json").lower()
    return "ce_specversion" in headers and not any(
        name in kind for name in (b"json", b"avro", b"protobuf")
    )
