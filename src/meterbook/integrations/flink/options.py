"""How the stream is run."""

from collections.abc import Mapping

from msgspec import Struct


class RunOptions(Struct, frozen=True, kw_only=True):
    cluster: str | None = None  # the address of its REST API; None is a mini-cluster
    parallelism: int = 1
    rebuild: bool = False
    until_end: bool = False
    kafka: Mapping[str, str] = {}  # librdkafka's settings
    flink: Mapping[str, str] = {}
