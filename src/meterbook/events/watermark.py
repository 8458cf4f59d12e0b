"""The watermark: the time up to which every active source has delivered."""

from datetime import datetime

from msgspec import Struct

from meterbook.catalog.model import Position
from meterbook.core.instants import FOREVER


class SourcePosition(Struct, frozen=True):
    name: str
    position: datetime | None
    active: bool
    retired: bool
    moved_by: Position
    heard_at: datetime
    offset: int | None = None  # of a partition: the next to read
    advice: str | None = None
    # While it has a key and has delivered nothing: periods that end after this wait for it.
    awaited_from: datetime | None = None


class Positions(Struct, frozen=True):
    watermark: datetime | None
    sources: tuple[SourcePosition, ...]

    @classmethod
    def of(cls, sources: tuple[SourcePosition, ...]) -> "Positions":
        """There is no watermark while an active source has no position."""
        active = [source.position for source in sources if source.active]
        return cls(None if None in active else min(filter(None, active), default=None), sources)

    @property
    def awaited_from(self) -> datetime:
        """No period that ends after this can close, since a source has yet to begin."""
        return min(filter(None, (source.awaited_from for source in self.sources)), default=FOREVER)

    def behind(self, time: datetime, period_end: datetime | None = None) -> list[str]:
        """The sources that hold back a period which closes at `time`."""
        return [
            source.name
            for source in self.sources
            if (source.active and (source.position is None or source.position < time))
            or (source.awaited_from and source.awaited_from < (period_end or time))
        ]
