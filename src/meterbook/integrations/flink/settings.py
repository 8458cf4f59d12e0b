"""The settings that the job is given: Flink's own, and those of Java's Kafka client."""

from collections.abc import Mapping
from pathlib import Path

from meterbook.core.errors import Refused

KAFKA = "kafka."  # before a key of the user's Flink settings, it marks one for the Kafka client

_DEFAULTS = {
    "execution.checkpointing.interval": "10s",
    "execution.checkpointing.timeout": "1h",
    "execution.checkpointing.tolerable-failed-checkpoints": "3",
    "restart-strategy.type": "exponential-delay",
    "restart-strategy.exponential-delay.max-backoff": "20s",
    # A job that keeps failing ends after about two minutes, so that the cause is reported.
    "restart-strategy.exponential-delay.attempts-before-reset-backoff": "12",
    "restart-strategy.exponential-delay.reset-backoff-threshold": "2min",
    "state.backend.type": "rocksdb",
    "execution.checkpointing.incremental": "true",
    # Nearly every key is new, and keys are hashes: filters save the reads, and nothing compresses.
    "state.backend.rocksdb.use-bloom-filter": "true",
    "state.backend.rocksdb.compression.per.level": "NO_COMPRESSION",
    "pipeline.max-parallelism": "720",
    "pipeline.object-reuse": "true",
    "pipeline.generic-types": "false",
}
# A commit must hold all that was read up to some offsets, and its state must outlast the job.
_FIXED = {
    "execution.runtime-mode": "STREAMING",
    "execution.checkpointing.mode": "EXACTLY_ONCE",
    "execution.checkpointing.unaligned.enabled": "false",
    "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
    "execution.state-recovery.ignore-unclaimed-state": "false",
    f"{KAFKA}isolation.level": "read_committed",
    f"{KAFKA}allow.auto.create.topics": "false",
    f"{KAFKA}commit.offsets.on.checkpoint": "false",
}
# Left alone, a mini-cluster listens on every interface.
_LOOPBACK = (
    *("rest.address", "rest.bind-address", "jobmanager.rpc.address", "jobmanager.bind-host"),
    *("taskmanager.host", "taskmanager.bind-host"),
)
_LOGINS = {
    "PLAIN": "plain.PlainLoginModule",
    "SCRAM-SHA-256": "scram.ScramLoginModule",
    "SCRAM-SHA-512": "scram.ScramLoginModule",
}


def for_job(own: Mapping[str, str]) -> dict[str, str]:
    for key, value in _FIXED.items():
        if own.get(key, value) != value:
            raise Refused(f"{key} cannot be set: it must be {value}")
    return {**_DEFAULTS, f"{KAFKA}partition.discovery.interval.ms": "2000", **own, **_FIXED}


def for_mini_cluster(parallelism: int, environment: Mapping[str, str]) -> dict[str, str]:
    settings = dict.fromkeys(_LOOPBACK, "127.0.0.1") | {
        "execution.target": "local",
        "execution.attached": "true",
        "rest.bind-port": "0",
        "taskmanager.numberOfTaskSlots": str(parallelism),
        "taskmanager.memory.managed.size": f"{512 * parallelism}m",
        "taskmanager.memory.network.min": f"{64 + 2 * parallelism**2}m",
        "taskmanager.memory.network.max": f"{64 + 2 * parallelism**2}m",
    }
    if endpoint := environment.get("AWS_ENDPOINT_URL"):
        settings |= {"s3.endpoint": endpoint, "s3.path.style.access": "true"}
    return settings


def for_java_client(given: Mapping[str, str]) -> dict[str, str]:
    """From librdkafka's settings, those for signing in and for TLS."""
    java = {"security.protocol": given.get("security.protocol", "plaintext").upper()}
    mechanism = (given.get("sasl.mechanism") or given.get("sasl.mechanisms") or "").upper()
    if mechanism in _LOGINS:
        name, password = (_quoted(given.get(f"sasl.{key}", "")) for key in ("username", "password"))
        module = f"org.apache.kafka.common.security.{_LOGINS[mechanism]}"
        java["sasl.mechanism"] = mechanism
        java["sasl.jaas.config"] = f"{module} required username={name} password={password};"
    # As text, since a cluster's machines do not have the files.
    for ours, store, theirs in (
        ("ssl.ca", "ssl.truststore", "certificates"),
        ("ssl.certificate", "ssl.keystore", "certificate.chain"),
        ("ssl.key", "ssl.keystore", "key"),
    ):
        path = given.get(f"{ours}.location")
        if pem := given.get(f"{ours}.pem") or (path and _text_of(path)):
            java |= {f"{store}.type": "PEM", f"{store}.{theirs}": pem}
    if password := given.get("ssl.key.password", ""):
        java["ssl.key.password"] = password
    if given.get("ssl.endpoint.identification.algorithm") == "none":
        java["ssl.endpoint.identification.algorithm"] = ""
    return {f"{KAFKA}{key}": value for key, value in java.items()}


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _text_of(path: str) -> str:
    try:
        return Path(path).read_text("ascii")
    except (OSError, UnicodeError):
        raise Refused(f"{path}, which the Kafka settings name, is not a PEM file") from None
