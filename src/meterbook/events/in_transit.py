"""An event that a server has acknowledged may not have come through the stream yet."""

import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection

from meterbook.catalog.model import Catalog
from meterbook.core.errors import Refused, Unavailable
from meterbook.events import stream_progress
from meterbook.events.store.chain import Log
from meterbook.events.stream_progress import Offsets

T = TypeVar("T")

LONGEST_WAIT_SECONDS = 25
_LEGS = 2  # an event under an external id goes through the stream twice


def once_arrived(log: Log, work: Callable[[], T]) -> T:
    """Work that names an event. If that is refused, it is tried again once such events are in."""
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    for _ in range(_LEGS):
        awaited = _awaited(log)
        try:
            return work()
        except Refused:
            if not awaited:
                raise
        while not _has_taken(log, awaited):
            if time.monotonic() > deadline:
                raise Unavailable("the event may still be on its way through the stream")
            time.sleep(0.2)
    return work()


def _awaited(log: Log) -> Offsets:
    with log.database.read() as tx:
        return progress.awaited if (progress := stream_progress.load(tx)) else {}


def _has_taken(log: Log, offsets: Offsets) -> bool:
    with log.database.read() as tx:
        return bool((progress := stream_progress.load(tx)) and progress.has_taken(offsets))


def refuse_stranding(tx: Connection, catalog: Catalog) -> None:
    if not catalog.streaming and (progress := stream_progress.load(tx)) and progress.in_transit:
        raise Refused(
            "[streaming] cannot be taken out while events are on their way through the stream."
            " Set types = [], and let `meterbook flink run --until-end` bring them in"
        )
