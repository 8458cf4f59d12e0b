"""Kafka. Its modules need confluent-kafka; this one does not."""

from collections.abc import Mapping

from msgspec import Struct

from meterbook.core import names


class Topic(Struct, frozen=True):
    brokers: str
    name: str
    source: str | None = None  # what the books call it; by default, its name
    group: str = "meterbook"
    settings: Mapping[str, str] = {}  # librdkafka's

    @property
    def known_as(self) -> str:
        return names.required(self.source or self.name, "source name", names.LONGEST_NAME - 12)
