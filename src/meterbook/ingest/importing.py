"""Takes files or records into the log."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from meterbook.catalog import catalog_store
from meterbook.core import names
from meterbook.core.errors import Refused
from meterbook.core.instants import to_micros
from meterbook.events import imports, set_aside, sources, staging
from meterbook.events.deduplication.deduplicator import Counts
from meterbook.events.dry_runs import rehearse
from meterbook.events.imports import Route
from meterbook.events.store.chain import Log
from meterbook.ingest.files.reading import Reader
from meterbook.ingest.files.spool import REJECTS_SHOWN, Parcel, Spool
from meterbook.ingest.options import FileOptions, Progress, Wanted
from meterbook.ingest.slips import slips


class FileResult(Counts, kw_only=True):
    import_id: int | None = msgspec.field(name="import")  # None in a dry run
    file: str


class Problem(Struct, frozen=True):
    file: str
    row: int
    reason: str


class Ingested(Counts, kw_only=True):
    """The counts of all the files together. `import_id` is the last file's."""

    import_id: int | None = msgspec.field(name="import")
    files: Sequence[FileResult]
    problems: Sequence[Problem]  # the first few rejects
    slips: Sequence[str]

    @property
    def needs_a_person(self) -> bool:
        return bool(self.rejected or self.conflict)


def route_of(source: str | None, backfill: str | None, correct: bool, reason: str | None) -> Route:
    if correct and backfill is not None:
        raise Refused("a backfill only adds events; import corrections on their own")
    if reason and not correct:
        raise Refused("a reason goes with --correct")
    return Route(
        None if source is None else names.required(source, "source name"),
        None if backfill is None else names.required(backfill, "backfill name"),
        names.reason(reason) if correct else None,
    )


def ingest(
    log: Log,
    read: Callable[[Reader], Sequence[Parcel]],
    route: Route,
    options: FileOptions,
    dry_run: bool,
    progress: Progress,
) -> Ingested:
    with log.database.read() as tx:
        if route.backfill:
            staging.check_open(tx, route.backfill)
        if route.source:
            sources.refuse_near_miss(tx, route.source)

    @cache
    def wanted() -> Wanted:
        with log.database.read() as tx:
            return Wanted.by(catalog_store.current_catalog(tx).meters.values())

    with closing(Spool()) as spool:
        # Every file is read before any is stored, so that a refusal changes nothing.
        parcels = read(Reader(spool, options, wanted, to_micros(log.now()), progress))
        if not (dry_run or route.backfill):
            return summed(
                log, [deliver(log, parcel, route, progress) for parcel in parcels], parcels
            )
        # A backfill is only staged, so its counts are those that approving it now would give.
        with rehearse(log) as rehearsal:
            foreseen = [rehearsal.deliver(parcel, route) for parcel in parcels]
        results = []
        for parcel, counts in zip(parcels, foreseen, strict=True):
            import_id = None if dry_run else deliver(log, parcel, route, progress).import_id
            results.append(FileResult(**asdict(counts), import_id=import_id, file=parcel.name))
        return summed(log, results, parcels)


def summed(log: Log, results: Sequence[FileResult], parcels: Sequence[Parcel]) -> Ingested:
    total = Counts(
        *(sum(getattr(one, name) for one in results) for name in Counts.__struct_fields__)
    )
    problems = [Problem(one.name, r.row, r.reason) for one in parcels for r in one.first_rejects]
    if total.rejected > sum(one.rejects for one in parcels):  # some only the log could judge
        with log.database.read() as tx:
            stored = (one.import_id for one in results if one.import_id and one.rejected)
            kept = (
                it for one in stored for it in set_aside.list_rejects(tx, one, True, REJECTS_SHOWN)
            )
            problems = [Problem(one.file, one.row, one.reason) for one in kept] or problems
    last = results[-1].import_id if results else None
    return Ingested(
        **asdict(total),
        import_id=last,
        files=results,
        problems=problems[:REJECTS_SHOWN],
        slips=slips(log, parcels) if any(one.is_file for one in parcels) else [],
    )


def deliver(log: Log, parcel: Parcel, route: Route, progress: Progress) -> FileResult:
    record = imports.deliver(
        log, parcel, route, lambda done: progress(f"Storing {parcel.name}", done, len(parcel))
    )
    return result_of(record)


def result_of(record: imports.Import) -> FileResult:
    return FileResult(**asdict(record.counts), import_id=record.id, file=record.file)
