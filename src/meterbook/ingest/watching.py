"""Takes each new file of a folder once, as one source."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from threading import Event

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from meterbook.core import codec, names
from meterbook.core.errors import Fields, InvalidFile, Refused, Unavailable
from meterbook.core.instants import parse_duration
from meterbook.events import imports, sources
from meterbook.events.deduplication.deduplicator import Counts
from meterbook.events.imports import Route
from meterbook.events.sources import Source
from meterbook.events.store.chain import Log
from meterbook.events.watched_folders import WatchedFolder
from meterbook.ingest.files import folders, last_lines
from meterbook.ingest.files.folders import Listed
from meterbook.ingest.files.input_files import FilePath, printable_name
from meterbook.ingest.files.reading import Reader
from meterbook.ingest.files.spool import SpooledFile
from meterbook.ingest.importing import Ingested, ingest
from meterbook.ingest.options import FileOptions, no_progress

# A refusal can end with no change to the file, as when its permissions or the catalog are mended.
_PASSES_BEFORE_A_RETRY = 20
_STILL_WRITTEN = "is new, or still being written"


class Watch(Struct, frozen=True, kw_only=True):
    source: str | None = None  # by default, the folder's name
    match: str | None = None
    once: bool = False
    settle: str = "10s"  # how long a file must stay unchanged; 0 says that files arrive whole
    every: str = "30s"  # the rest between passes


class Watched(Counts, kw_only=True):
    """The counts of all the files that were taken, and what the last pass left."""

    source: str
    files: int
    waiting: Sequence[str]
    refused: Sequence[str]  # each with its cause

    @property
    def needs_a_person(self) -> bool:
        return bool(self.rejected or self.conflict or self.refused)


class _Changed(Exception):
    pass


class Watcher:
    def __init__(
        self,
        log: Log,
        folder: FilePath,
        watch: Watch,
        options: FileOptions,
        stop: Event,
        on_import: Callable[[Ingested], None],
        warn: Callable[[str], None],
    ) -> None:
        self._log, self._watch, self._options, self._stop = log, watch, options, stop
        self._on_import, self._warn = on_import, warn
        self._folder = folders.place_of(folder)
        place = printable_name(self._folder)
        self._source = names.required(watch.source or Path(place).name, "source name")
        # With its pattern, or a run for other files would let the source pass those of this one.
        self._place = f"{place}/{watch.match}" if watch.match else place
        self._settle, self._every = _seconds(watch.settle, "settle"), _seconds(watch.every, "every")
        if not self._every:
            raise Refused(Fields("every"), " must be at least 1s")
        self._counts, self._files = Counts(), 0
        self._unread: Sequence[Listed] = ()
        self._refused: dict[Listed, str] = {}

    def run(self) -> Watched:
        with self._log.database.read() as tx:
            sources.refuse_near_miss(tx, self._source)
        for number in count():
            try:
                self._pass(retry=not number % _PASSES_BEFORE_A_RETRY)
            except (Unavailable, InvalidFile) as error:
                if not number:  # more likely a slip than an outage
                    raise
                self._warn(f"{error}; trying again in {self._watch.every}")
            if self._watch.once or self._stop.wait(self._every):
                break
        return Watched(
            **asdict(self._counts),
            source=self._source,
            files=self._files,
            waiting=[printable_name(its.path) for its in self._unread if its not in self._refused],
            refused=[self._refused[its] for its in self._unread if its in self._refused],
        )

    def _pass(self, retry: bool) -> None:
        self._look(has_read=False)
        if not (due := [file for file in self._unread if retry or file not in self._refused]):
            return
        if self._settle:
            self._stop.wait(self._settle)
        for file in due:
            if self._stop.is_set():
                break
            with suppress(_Changed):
                self._take(file)
        self._look(has_read=True)

    def _take(self, file: Listed) -> None:
        def check_unchanged() -> None:
            if not folders.is_unchanged(file):
                raise _Changed

        def read(reader: Reader) -> list[SpooledFile]:
            check_unchanged()
            if self._settle:
                last_lines.check_whole(file.path, self._options)
            spooled = reader.file(file.path)
            check_unchanged()
            return [spooled]

        route = Route(self._source, moves_source=False, version=_version(file))
        try:
            result = ingest(self._log, read, route, self._options, False, no_progress)
        except Refused as error:
            check_unchanged()
            name, cause = printable_name(file.path), str(error)
            cause = cause if name in cause else f"{name}: {cause}"
            if self._refused.get(file) != cause:
                self._warn(cause)
            self._refused[file] = cause
            return
        self._counts += Counts(*astuple(result)[: len(Counts.__struct_fields__)])
        self._files += 1
        self._on_import(result)

    def _look(self, has_read: bool) -> None:
        """Find the files that have yet to be read, and move the source as far as they allow."""
        database, began = self._log.database, self._log.now()
        # Before the listing: what another run takes meanwhile says nothing of files that it lacks.
        with database.read() as tx:
            taken, reach = imports.versions_taken(tx, self._source)
        found = folders.files_in(self._folder, self._watch.match, database)
        self._unread = [file for file in found if _version(file) not in taken]
        self._refused = {its: self._refused[its] for its in self._unread if its in self._refused}
        with database.read() as tx:
            source = sources.named(tx, self._source, began)
        if self._moved(source, reach, began, has_read) != source:
            with database.write() as tx:
                source = sources.named(tx, self._source, began)
                sources.save(tx, [self._moved(source, reach, began, has_read)])

    def _moved(
        self, source: Source, reach: datetime | None, now: datetime, has_read: bool
    ) -> Source:
        if source.folder and source.folder.place != self._place and not source.retired:
            raise Refused(
                f"the source {source.name} stands for {source.folder.place}. If these files take"
                " their place, retire the source first; if not, name another with ",
                Fields(source="NAME"),
            )
        is_known = source.folder and source.folder.place == self._place
        folder = source.folder if source.folder and is_known else WatchedFolder(self._place)
        unread, allowed = {file.identity for file in self._unread}, None
        if has_read or not unread:
            folder, allowed = folder.after_a_look(reach, unread, bool(self._refused))
        folder = replace(folder, unread=_in_words(self._unread, self._refused))
        if has_read:  # a new run has yet to find out which files it cannot read
            folder = replace(folder, is_refused=bool(self._refused))
        return source.watching(folder, now, allowed)


def _version(file: Listed) -> str:
    return codec.checksum(printable_name(file.path), file.size, file.modified)[:32]


def _in_words(unread: Sequence[Listed], refused: Mapping[Listed, str]) -> str | None:
    """Without a refusal's cause, which may quote a row that the books would not keep."""
    if not unread:
        return None
    first = next(iter(refused), unread[0])
    why = "cannot be read; mend it or move it away" if refused else _STILL_WRITTEN
    others = f" ({len(unread):,} files are unread)" if unread[1:] else ""
    return f"{printable_name(first.path)} {why}{others}"


def _seconds(given: str, field: str) -> float:
    try:
        return parse_duration(given) / timedelta(seconds=1)
    except ValueError as error:
        raise Refused(Fields(field), f": {error}") from None
