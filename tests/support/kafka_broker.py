"""Apache Kafka itself: one KRaft broker on loopback."""

from base64 import urlsafe_b64encode
from uuid import uuid4

from java_servers import JavaServer, free_ports

_SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.max.timeout.ms": 3_600_000,  # what Flink's producer asks for
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1_000,
    "log.retention.ms": -1,  # or messages with a test's timestamps would be dropped
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 500,
    "log.cleaner.backoff.ms": 500,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
}


class KafkaBroker(JavaServer):
    """`listeners` names more protocols to listen with; `addresses` then has one for each."""

    def __init__(self, folder, settings=(), listeners=()):
        super().__init__(folder, "kafka_broker")
        protocols = ["PLAINTEXT", *listeners]
        controller, *others = (f"127.0.0.1:{port}" for port in free_ports(len(protocols) + 1))
        self.addresses = dict(zip(protocols, others, strict=True))
        self.address, self.data = self.addresses["PLAINTEXT"], self.folder / "data"
        offered = ",".join(f"{name}://{address}" for name, address in self.addresses.items())
        own = {
            "listeners": f"{offered},CONTROLLER://{controller}",
            "advertised.listeners": offered,
            "listener.security.protocol.map": ",".join(
                ["CONTROLLER:PLAINTEXT", *(f"{name}:{name}" for name in protocols)]
            ),
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": self.data.resolve(),
        }
        self._properties = (self.folder / "server.properties").resolve()
        self._properties.write_text(
            "".join(f"{key}={value}\n" for key, value in (_SETTINGS | own | dict(settings)).items())
        )

    def start(self):
        if not self.data.exists():
            cluster = urlsafe_b64encode(b"\1" + uuid4().bytes[1:]).decode().rstrip("=")
            self._run("kafka.tools.StorageTool", "format", "-t", cluster, "-c", self._properties)
        self._launch(
            "kafka.Kafka",
            self._properties,
            is_ready=lambda: "Kafka Server started" in self.log.read_text(),
        )
