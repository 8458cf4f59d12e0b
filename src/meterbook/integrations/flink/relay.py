"""The books' own topic, on which they pass events on to the job."""

import logging
from collections.abc import Mapping
from time import monotonic
from typing import Any

import confluent_kafka as kafka
import msgspec
import pyarrow as pa
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from meterbook.core.errors import Refused, Unavailable
from meterbook.events.stream_progress import Offsets
from meterbook.integrations.kafka.registry.decoder import split_settings

_PARTITIONS = 12
_LARGEST = 8 << 20  # bytes; an event's data is escaped once more here
_PATIENCE = 10  # seconds, well within the time that the server has to answer
_AT_ONCE = 20_000
# An event on it has been acknowledged, so only the books may say when it is dropped.
_KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_FIXED = {"acks": "all", "enable.idempotence": True, "allow.auto.create.topics": False}


class RelayTopic:
    def __init__(self, brokers: str, name: str, settings: Mapping[str, str]) -> None:
        self.name, self._brokers = name, brokers
        self._settings: dict[str, Any] = {
            "client.id": "meterbook",
            **split_settings(settings)[0],
            "bootstrap.servers": brokers,
            "logger": logging.getLogger(__name__),
            "log_level": 2,  # or it would log each try of an outage
        }
        sending = {
            "compression.type": "zstd",
            "linger.ms": 2,
            "message.max.bytes": _LARGEST,
            "message.timeout.ms": _PATIENCE * 1_000,
        }
        try:
            self._producer = kafka.Producer(self._settings | sending | _FIXED)
        except kafka.KafkaException as error:
            raise Refused(f"the Kafka settings are wrong: {error.args[0].str()}") from None

    def exists(self) -> bool:
        try:
            return self.name in self._producer.list_topics(timeout=_PATIENCE).topics
        except kafka.KafkaException as error:
            raise self._failure(error.args[0]) from None

    def create(self) -> None:
        self.exists()  # which fails sooner, if the brokers cannot be reached
        config = _KEPT | {"max.message.bytes": str(_LARGEST)}
        admin, deadline = AdminClient(self._settings), monotonic() + _PATIENCE
        try:
            admin.create_topics([NewTopic(self.name, _PARTITIONS, config=config)])[
                self.name
            ].result()
        except kafka.KafkaException as error:
            raise Refused(f"the topic {self.name} cannot be made: {error.args[0].str()}") from None
        while not self.exists() and monotonic() < deadline:
            self._producer.poll(0.1)

    def send(self, events: pa.Table) -> Offsets:
        ends, failures = dict[int, int](), list[kafka.KafkaError]()

        def delivered(error: kafka.KafkaError | None, message: Any) -> None:
            if error:
                failures.append(error)
            else:
                number = message.partition()
                ends[number] = max(message.offset() + 1, ends.get(number, 0))

        for part in events.to_batches(_AT_ONCE):
            try:
                # One customer's events stay in order, so the first of two that conflict stands.
                for event in part.to_pylist():
                    value = msgspec.json.encode(event)
                    self._producer.produce(
                        self.name, value, event["customer"], on_delivery=delivered
                    )
            except kafka.KafkaException as error:
                failures.append(error.args[0])
            except BufferError:
                failures.append(kafka.KafkaError(kafka.KafkaError._QUEUE_FULL))
            self._producer.flush()
            if failures:
                raise self._failure(failures[0])
        return ends

    def drop_before(self, offsets: Offsets) -> None:
        admin = AdminClient(self._settings)
        places = [kafka.TopicPartition(self.name, *place) for place in offsets.items()]
        try:
            for answer in admin.delete_records(places, request_timeout=_PATIENCE).values():
                answer.result()
        except kafka.KafkaException as error:
            raise self._failure(error.args[0]) from None

    def _failure(self, error: kafka.KafkaError) -> Unavailable:
        return Unavailable(
            f"the topic {self.name} at {self._brokers} cannot be used: {error.str()}"
        )
