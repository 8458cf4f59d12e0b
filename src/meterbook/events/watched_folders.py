"""How far a folder's source may move, while some of its files have yet to be read."""

from collections.abc import Collection
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace


class WatchedFolder(Struct, frozen=True):
    place: str
    unread: str | None = None  # in words: the files that hold the source, and why
    is_refused: bool = False  # one of those files
    # Some folders always have a file that is being written, so the source cannot wait until
    # there is none. It moves to `reach` once those that were there at the time are in.
    reach: datetime | None = None
    awaited: frozenset[str] = frozenset()

    @property
    def advice(self) -> str:
        return self.unread or (
            f"no file in {self.place} has later events, or `meterbook ingest --watch` is not"
            " running on it"
        )

    def after_a_look(
        self, reach: datetime | None, unread: Collection[str], any_refused: bool
    ) -> tuple["WatchedFolder", datetime | None]:
        """With how far the source may move. `reach` is that of the files that were in by then."""
        if not unread:
            return WatchedFolder(self.place), reach
        if any_refused:
            return replace(self, reach=None, awaited=frozenset()), None
        if self.reach and (awaited := self.awaited.intersection(unread)):
            return replace(self, awaited=awaited), None
        return replace(self, reach=reach, awaited=frozenset(unread if reach else ())), self.reach
