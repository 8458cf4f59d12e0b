"""The stream's archive in an erasure. Commits that the books have yet to take lose it then."""

from collections.abc import Iterator
from contextlib import nullcontext

from sqlalchemy import Connection

from meterbook.core.errors import Refused
from meterbook.erasure.events import Erasing
from meterbook.events import stream_progress
from meterbook.events.store import ownership
from meterbook.events.store.archive_rewriting import ArchiveRewriting, files_in_use
from meterbook.events.store.rewriting import Transaction
from meterbook.integrations.flink import commits


class Archive:
    """It does nothing on books that have none."""

    def __init__(self, tx: Connection, erasing: Erasing, dry_run: bool) -> None:
        progress = stream_progress.load(tx)
        self._root, self._commit = progress.archive if progress else "", 0
        self._mark = ownership.mark_of(tx)
        self._files = ArchiveRewriting(self._root, erasing.messages, erasing.observe, dry_run)

    @property
    def files(self) -> int:
        return len(self._files.stale)

    def prepare(self, read: Transaction) -> None:
        with read() as tx:
            progress, batches = stream_progress.load(tx), self._files.later_batches(tx)
        if progress is None:
            return
        if progress.archive != self._root:
            raise Refused("the stream began meanwhile, so nothing was erased; run it again")
        if progress.books not in ("", self._mark):
            raise Refused(
                "these books have been restored or moved since they ran the stream, so its archive"
                " may be other books'; if it is theirs, run `meterbook flink run` first"
            )
        taken = (commits.numbered(self._root, n + 1) for n in range(self._commit, progress.commit))
        self._files.prepare(batches, (file.path for its in taken if its for file in its.files))
        self._commit = progress.commit

    def finish(self, tx: Connection) -> dict[int, str]:
        self.prepare(lambda: nullcontext(tx))
        return self._files.finish(tx)

    def remove_originals(self, read: Transaction) -> None:
        if self._root:
            with read() as tx:
                in_use = files_in_use(tx)
            self._files.remove_originals(in_use)

    def out_of_reach(self) -> Iterator[str]:
        if self._root:
            yield "A bucket with versioning keeps the archive's old files."
        if self._root and commits.numbered(self._root, self._commit + 1):
            yield "The archive's newest files hold it until `meterbook flink run` has taken them."
