"""What the job says of the archive: its commits, and its latest checkpoint."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct

from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.core.instants import from_micros
from meterbook.events.store import archive_files


class CommittedFile(Struct, frozen=True):
    path: str
    rows: int


class Commit(Struct, frozen=True):
    """The messages between two checkpoints."""

    number: int
    id: str
    previous: str
    files: tuple[CommittedFile, ...]


class Checkpoint(Struct, frozen=True):
    millis: int
    commits: int

    @property
    def at(self) -> datetime:
        return from_micros(self.millis * 1_000)


def numbered(root: str, number: int) -> Commit | None:
    found = archive_files.fetch(root, f"commits/{number:012}.json")
    return None if found is None else codec.decode(found.to_pybytes(), Commit)


def after(root: str, number: int, commit_id: str) -> Iterator[Commit]:
    while commit := numbered(root, number := number + 1):
        if commit.previous != commit_id:
            raise Damaged(
                f"commit {number} in the archive at {root} does not follow the one that the books"
                " took last; two jobs may have written there"
            )
        yield commit
        commit_id = commit.id


def last_checkpoint(root: str) -> Checkpoint | None:
    found = archive_files.fetch(root, "checkpoint.json")
    return None if found is None else codec.decode(found.to_pybytes(), Checkpoint)
