"""How the stream is doing, from what its consumer last noted."""

from datetime import datetime, timedelta

from msgspec import Struct
from sqlalchemy import Connection

from meterbook.catalog import catalog_store
from meterbook.core.display import shown
from meterbook.events import stream_progress

_LONGEST_SILENCE = timedelta(minutes=5)


class StreamState(Struct, frozen=True):
    lag: int  # messages that Kafka has, and the books do not
    seen_at: datetime | None  # when `flink run` last looked
    checkpoint_at: datetime | None
    problem: str | None


def stream_state(tx: Connection, now: datetime) -> StreamState | None:
    """None if the catalog has no stream."""
    if not catalog_store.current_catalog(tx).streaming:
        return None
    if not ((progress := stream_progress.load(tx)) and (seen_at := progress.seen_at)):
        return StreamState(
            progress.behind if progress else 0,
            None,
            None,
            "The stream has never run: `meterbook flink run`",
        )
    problem, checkpoint_at = None, progress.checkpoint_at
    if now - seen_at > _LONGEST_SILENCE:
        problem = f"The stream has not been read since {shown(seen_at)}: `meterbook flink run`"
    elif checkpoint_at and seen_at - checkpoint_at > _LONGEST_SILENCE:
        problem = f"Flink has had no checkpoint since {shown(checkpoint_at)}; its log says why"
    return StreamState(progress.behind, seen_at, checkpoint_at, problem)
