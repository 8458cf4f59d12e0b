"""Takes files or records into the log."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from meterbook.catalog import catalog_store
from meterbook.core import names
from meterbook.core.errors import Fields, Refused
from meterbook.core.instants import from_micros, to_micros
from meterbook.events import imports, set_aside, sources, staging
from meterbook.events.deduplication.deduplicator import Counts
from meterbook.events.dry_runs import open_dry_run
from meterbook.events.imports import Route
from meterbook.events.store.chain import Log
from meterbook.ingest.files.reading import Reader
from meterbook.ingest.files.spool import REJECTS_SHOWN, ImportSpool, SpooledFile
from meterbook.ingest.options import FileOptions, Progress, Wanted
from meterbook.ingest.slips import slips


class FileResult(Counts, kw_only=True):
    import_id: int | None = msgspec.field(name="import")  # None in a dry run
    file: str


class RowProblem(Struct, frozen=True):
    file: str
    row: int
    reason: str


class Ingested(Counts, kw_only=True):
    """The counts of all the files together. `import_id` is the last file's."""

    import_id: int | None = msgspec.field(name="import")
    files: Sequence[FileResult]
    problems: Sequence[RowProblem]  # the first few rejects
    slips: Sequence[str]

    @property
    def needs_a_person(self) -> bool:
        return bool(self.rejected or self.conflict)


def route_of(source: str | None, backfill: str | None, correct: bool, reason: str | None) -> Route:
    if correct and backfill is not None:
        raise Refused("a backfill only adds events; import corrections on their own")
    if reason and not correct:
        raise Refused("a reason goes with ", Fields("correct"))
    return Route(
        None if source is None else names.required(source, "source name"),
        None if backfill is None else names.required(backfill, "backfill name"),
        names.reason(reason) if correct else None,
    )


def ingest(
    log: Log,
    read: Callable[[Reader], Sequence[SpooledFile]],
    route: Route,
    options: FileOptions,
    dry_run: bool,
    progress: Progress,
) -> Ingested:
    if route.backfill or route.source:
        with log.database.read() as tx:
            if route.backfill:
                staging.check_open(tx, route.backfill)
            if route.source:
                sources.refuse_near_miss(tx, route.source)

    @cache
    def wanted() -> Wanted:
        with log.database.read() as tx:
            return Wanted.by(catalog_store.current_catalog(tx).meters.values())

    with closing(ImportSpool()) as spool:
        # Every file is read before any is stored, so that a refusal changes nothing.
        import_files = read(Reader(spool, options, wanted, to_micros(log.now()), progress))
        if not (dry_run or route.backfill):
            return summed(log, _deliver_together(log, import_files, route, progress), import_files)
        # A backfill is only staged, so its counts are those that approving it now would give.
        with open_dry_run(log) as scratch_log:
            foreseen = [scratch_log.deliver(import_file, route) for import_file in import_files]
        results = []
        for import_file, counts in zip(import_files, foreseen, strict=True):
            import_id = None if dry_run else deliver(log, import_file, route, progress).import_id
            results.append(FileResult(**asdict(counts), import_id=import_id, file=import_file.name))
        return summed(log, results, import_files)


def _deliver_together(
    log: Log, import_files: Sequence[SpooledFile], route: Route, progress: Progress
) -> list[FileResult]:
    """The source moves once they are all in, or a period could close ahead of a later file."""
    if not (route.source and import_files[1:]):
        return [deliver(log, import_file, route, progress) for import_file in import_files]
    held = replace(route, moves_source=False)
    results = [deliver(log, import_file, held, progress) for import_file in import_files]
    with log.database.write() as tx:
        records = (imports.find(tx, result.import_id) for result in results if result.import_id)
        if reach := max(record.reach or 0 for record in records):
            sources.record_delivery(tx, route.source, log.now(), from_micros(reach))
    return results


def summed(
    log: Log, results: Sequence[FileResult], import_files: Sequence[SpooledFile]
) -> Ingested:
    total = Counts(
        *(sum(getattr(result, name) for result in results) for name in Counts.__struct_fields__)
    )
    problems = [
        RowProblem(file.name, r.row, r.reason) for file in import_files for r in file.first_rejects
    ]
    if total.rejected > sum(file.rejects for file in import_files):  # some only the log could judge
        with log.database.read() as tx:
            stored = (
                result.import_id for result in results if result.import_id and result.rejected
            )
            kept = (
                reject
                for import_id in stored
                for reject in set_aside.list_rejects(tx, import_id, True, REJECTS_SHOWN)
            )
            problems = [
                RowProblem(reject.file, reject.row, reject.reason) for reject in kept
            ] or problems
    last = results[-1].import_id if results else None
    return Ingested(
        **asdict(total),
        import_id=last,
        files=results,
        problems=problems[:REJECTS_SHOWN],
        slips=slips(log, import_files) if any(file.is_file for file in import_files) else [],
    )


def deliver(log: Log, import_file: SpooledFile, route: Route, progress: Progress) -> FileResult:
    record = imports.deliver(
        log,
        import_file,
        route,
        lambda done: progress(f"Storing {import_file.name}", done, len(import_file)),
    )
    return result_of(record)


def result_of(record: imports.Import) -> FileResult:
    return FileResult(**asdict(record.counts), import_id=record.id, file=record.file)
