"""What reading Kafka and reading Pulsar have in common. Nothing here needs either's client."""

from collections.abc import Mapping

from msgspec import Struct

from meterbook.core import names

PATIENCE = 15  # seconds that the brokers have to answer


class Topic(Struct, frozen=True):
    brokers: str  # Kafka's, as HOST:PORT,...; or Pulsar's service URL
    name: str
    source: str | None = None  # what the books call it; by default, its name
    group: str = "meterbook"  # Kafka's consumer group, or Pulsar's subscription
    settings: Mapping[str, str] = {}  # the client's

    @property
    def is_on_pulsar(self) -> bool:
        return self.brokers.startswith(("pulsar://", "pulsar+ssl://"))

    @property
    def known_as(self) -> str:
        name = self.name.rpartition("/")[2]  # without Pulsar's tenant and namespace
        return names.required(self.source or name, "source name", names.LONGEST_NAME - 12)
