"""Reads a topic again from an offset or a time, outside the group."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Protocol

from meterbook.core import names
from meterbook.core.errors import NotFound, Refused
from meterbook.core.instants import When, instant_of
from meterbook.events import partitions, staging
from meterbook.events.store.chain import Log
from meterbook.ingest.deliveries import from_brokers
from meterbook.ingest.deliveries.from_brokers import Consumed, OffsetRange
from meterbook.integrations.brokers import Topic

BATCH = 5_000


class History(Protocol):
    """What a replay needs of a broker."""

    def numbers(self) -> Collection[int]:
        """Of the topic's partitions."""

    def read(self, number: int, start: int | datetime) -> Iterator[OffsetRange | str]:
        """From an offset or a time, to where it ends now. Text says what could not be read."""

    def close(self) -> None: ...


def replay(
    log: Log,
    topic: Topic,
    history: History,
    offset: int | None,
    since: When | None,
    only: Collection[int],
    backfill: str | None,
) -> Consumed:
    if (offset is None) == (since is None):
        raise Refused("a replay needs one of --from-offset and --from-time")
    if backfill is not None:
        with log.database.read() as tx:
            staging.check_open(tx, backfill := names.required(backfill, "backfill name"))
    start = (offset or 0) if since is None else instant_of(since)
    tally, numbers = Consumed(), history.numbers()
    if missing := set(only) - set(numbers):
        raise NotFound(f"the topic {topic.name} has no partition {min(missing)}")
    for number in sorted(set(only or numbers)):
        for found in history.read(number, start):
            if isinstance(found, str):
                tally.lost = [*tally.lost, f"{partitions.name_of(topic.known_as, number)}: {found}"]
            else:
                from_brokers.replay(log, topic.known_as, found, backfill, tally)
    return tally
