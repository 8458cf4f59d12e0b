"""Fetches schemas, and makes a reader of each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from uuid import UUID

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from meterbook.core.errors import Refused, Unavailable
from meterbook.integrations.brokers import PATIENCE
from meterbook.integrations.kafka.registry import avro, protobuf

_NO_SUCH_SCHEMA = 40403  # any other 404 may be a proxy's, or come of a wrong address
_NUMBERS = "timeout", "max.retries", "retries.wait.ms", "retries.max.wait.ms", "cache.capacity"

# It gives JSON's text, or a record to be written as JSON; or it raises BadRow.
Reader = Callable[[bytes], object]


class Registry:
    def __init__(self, settings: Mapping[str, str]) -> None:
        # The consumer tries again by itself, and can be stopped while it waits.
        given: dict[str, Any] = {"timeout": PATIENCE, "max.retries": 0, **settings}
        given.pop("basic.auth.credentials.source", None)  # only Java's client needs to be told
        try:
            given |= {key: int(given[key]) for key in _NUMBERS if key in given}
            # A client keeps each schema in the form that it first asked for.
            self._clients = {form: SchemaRegistryClient(given) for form in (None, "serialized")}
        except (ValueError, TypeError, OSError) as error:
            cause = str(error).replace(given.get("url") or "\0", "")  # it may hold a password
            raise Refused(f"the Schema Registry's settings are wrong: {cause.strip()}") from None
        self._readers: dict[int | UUID, Reader] = {}

    def reader(self, schema_id: int | UUID) -> Reader | None:
        """None if the registry says that it has no such schema."""
        if schema_id not in self._readers:
            if not (schema := self._schema(schema_id)):
                return None
            self._readers[schema_id] = self._reader_of(schema_id, schema)
        return self._readers[schema_id]

    def _reader_of(self, schema_id: int | UUID, schema: Any) -> Reader:
        if (kind := schema.schema_type or "AVRO") == "JSON":
            return bytes
        form, make = {"PROTOBUF": ("serialized", protobuf.reader)}.get(kind, (None, avro.reader))
        if form and not (schema := self._schema(schema_id, form)):
            raise Unavailable(f"the Schema Registry has lost the schema {schema_id}")
        referenced = dict(self._referenced(schema, form))
        try:
            return make(schema.schema_str, referenced)
        except Exception as error:  # the libraries have no one class for a bad schema
            raise Refused(
                f"the {kind.title()} schema {schema_id} cannot be used: {error}"
            ) from None

    def _schema(self, schema_id: int | UUID, form: str | None = None) -> Any:
        client = self._clients[form]
        fetch = (
            partial(client.get_schema, schema_id)
            if isinstance(schema_id, int)
            else partial(client.get_schema_by_guid, str(schema_id))
        )
        with _asking():
            try:
                return fetch(fmt=form)
            except SchemaRegistryError as error:
                if error.error_code == _NO_SUCH_SCHEMA:
                    return None
                raise

    def _referenced(self, schema: Any, form: str | None) -> Iterator[tuple[str, str]]:
        """The name and text of each schema that this one needs, each after those that it needs."""
        for reference in schema.references or ():
            with _asking():
                client = self._clients[form]
                found = client.get_version(reference.subject, reference.version, True, form).schema
            yield from self._referenced(found, form)
            yield reference.name, found.schema_str or ""


@contextmanager
def _asking() -> Iterator[None]:
    """Whatever goes wrong here is no fault of a message, so it must not reject one."""
    try:
        yield
    except Exception as error:
        cause = str(error)[:300] or type(error).__name__
        raise Unavailable(f"the Schema Registry cannot be used: {cause}") from None
