"""One topic on Pulsar: how to reach it, and what the brokers say of it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import pulsar

from meterbook.core.errors import NotFound, Refused, Unavailable, did_you_mean, quoted
from meterbook.events.topics import LastMessage, Origin
from meterbook.ingest.deliveries.from_brokers import Decoded, content_of
from meterbook.ingest.faults import BadRow
from meterbook.integrations.brokers import PATIENCE, Topic
from meterbook.integrations.pulsar import error_log

Place = tuple[int, ...]

# Their names in Pulsar's own client.conf, and in its Python client.
_FILES = {
    "tlsTrustCertsFilePath": "tls_trust_certs_file_path",
    "tlsCertificateFilePath": "tls_certificate_file_path",
    "tlsKeyFilePath": "tls_private_key_file_path",
}
_SETTINGS = *_FILES, "authPlugin", "authParams", "listenerName"
_PLUGINS = {
    "org.apache.pulsar.client.impl.auth.AuthenticationToken": "token",
    "org.apache.pulsar.client.impl.auth.AuthenticationTls": "tls",
    "org.apache.pulsar.client.impl.auth.AuthenticationBasic": "basic",
    "org.apache.pulsar.client.impl.auth.oauth2.AuthenticationOAuth2": "oauth2",
}


class TopicClient:
    """A client, with errors in Meterbook's own terms."""

    def __init__(self, topic: Topic) -> None:
        if topic.name.startswith("non-persistent:"):
            raise Refused("a non-persistent topic drops what no consumer is there to read")
        self.topic, self._names = topic, dict[int, str]()
        try:
            self._client = pulsar.Client(
                topic.brokers,
                operation_timeout_seconds=PATIENCE,
                tls_validate_hostname=True,
                logger=error_log.logger(),
                **_options(topic),
            )
        except (ValueError, RuntimeError, pulsar.PulsarException) as error:
            raise Refused(f"the Pulsar settings are wrong: {error}") from None

    def close(self) -> None:
        with suppress(pulsar.PulsarException):
            self._client.close()

    @contextmanager
    def asking(self) -> Iterator[None]:
        try:
            yield
        except (pulsar.TopicNotFound, pulsar.InvalidTopicName) as error:
            raise NotFound(f"the topic {quoted(self.topic.name)}: {error}") from None
        except (pulsar.AuthenticationError, pulsar.AuthorizationError) as error:
            raise Refused(f"Pulsar will not go on: {error}") from None
        except (pulsar.PulsarException, RuntimeError) as error:
            cause = error_log.first_error() or str(error)
            if isinstance(error, pulsar.Timeout) and "authPlugin" in self.topic.settings:
                cause += ", which is also how a refused sign-in looks"
            raise Unavailable(f"Pulsar at {self.topic.brokers} cannot be used: {cause}") from None

    def layout(self) -> tuple[Origin, list[int]]:
        """A topic that is not partitioned has the one partition 0."""
        error_log.clear()
        with self.asking():
            self._names = dict(enumerate(self._client.get_topic_partitions(self.topic.name)))
        return Origin(f"{self._names[0].removesuffix('-partition-0')} on Pulsar"), list(self._names)

    def subscribe(self, number: int) -> Any:
        """The partition's exclusive consumer, which is sent nothing; or None if there is one."""
        with self.asking():
            try:
                return self._client.subscribe(
                    self._names[number],
                    self.topic.group,
                    initial_position=pulsar.InitialPosition.Earliest,
                    receiver_queue_size=0,
                )
            except pulsar.ConsumerBusy:
                return None

    def reader(self, number: int, start: Any, queue: int = 5_000) -> Any:
        """From that message itself; or, if it is gone, from the first after it."""
        with self.asking():
            return self._client.create_reader(
                self._names[number],
                start,
                receiver_queue_size=queue,
                subscription_role_prefix=self.topic.group,
                start_message_id_inclusive=True,
                # By default an encrypted message is passed over. This way it is rejected.
                crypto_failure_action=pulsar.ConsumerCryptoFailureAction.CONSUME,
            )

    def message_at(self, number: int, start: Any) -> Any:
        """The first that a reader would get, or None."""
        with self.asking(), closing(self.reader(number, start, queue=1)) as reader:
            return reader.read_next(PATIENCE * 1_000) if reader.has_message_available() else None

    def has(self, number: int, last: LastMessage) -> bool:
        """Pulsar drops the oldest messages first, so if it has this one it has all later ones."""
        with self.asking(), closing(self.reader(number, id_of(last), queue=1)) as reader:
            while reader.has_message_available():  # others may lie between a message's chunks
                found = identity(reader.read_next(PATIENCE * 1_000))
                if found.place >= last.place:
                    return (found.place, found.digest) == (last.place, last.digest)
        return False


def _options(topic: Topic) -> dict[str, Any]:
    settings = topic.settings
    for key, value in settings.items():
        if key not in _SETTINGS:
            hint = did_you_mean(key, _SETTINGS) or f"; there are {', '.join(_SETTINGS)}"
            raise Refused(f"Pulsar has no setting {quoted(key)}{hint}")
        if key in _FILES and not Path(value).is_file():
            raise Refused(f"{key}: there is no file {value}")
    options: dict[str, Any] = {_FILES[key]: settings[key] for key in _FILES if key in settings}
    if "authPlugin" in settings or "authParams" in settings:
        # The client would take any other name for a library to load, and go on without it.
        if (plugin := settings.get("authPlugin", "")) not in _PLUGINS:
            raise Refused(f"authPlugin must be one of {', '.join(_PLUGINS)}")
        options["authentication"] = pulsar.Authentication(plugin, settings.get("authParams", ""))
    return options | {"listener_name": settings.get("listenerName")}


def place_of(message_id: Any) -> Place:
    """A message that is in no batch has the index -1 or 0, depending on who is asked."""
    return message_id.ledger_id(), message_id.entry_id(), max(message_id.batch_index(), 0)


def id_of(last: LastMessage) -> Any:
    return pulsar.MessageId.deserialize(last.id)


def identity(message: Any) -> LastMessage:
    own = message.message_id()
    return LastMessage.of(
        place_of(own), message.publish_timestamp(), message.data(), own.serialize()
    )


def decoded(offset: int, message: Any) -> Decoded:
    try:
        headers = [(name, text.encode()) for name, text in message.properties().items()]
    except UnicodeError:
        fault = BadRow("a property is not UTF-8", content=content_of(message.data()))
        return Decoded(offset, fault, ())
    return Decoded(offset, None if message.has_null_value() else message.data(), headers)
