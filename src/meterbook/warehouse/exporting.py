"""One run of the export. It changes nothing in the books."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from meterbook.catalog import catalog_store
from meterbook.core.display import some
from meterbook.core.errors import Refused, quoted
from meterbook.core.instants import DAY, to_micros
from meterbook.core.runtime import temporary
from meterbook.events import deletions
from meterbook.events.store.archive_files import is_on_s3
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.ingest.files.folders import place_of
from meterbook.ingest.files.input_files import FilePath
from meterbook.storage import job_locks
from meterbook.warehouse import event_days, finance
from meterbook.warehouse.daily_usage import DailyUsage
from meterbook.warehouse.destination import Destination
from meterbook.warehouse.manifest import Mark
from meterbook.warehouse.tables import DAILY_USAGE, EVENTS, TABLES, date_of


class ExportedTable(Struct, frozen=True):
    name: str
    rows: int
    files: int
    written: int  # the files that this run wrote


class Exported(Struct, frozen=True):
    destination: str
    cut: int
    tables: Sequence[ExportedTable]
    gaps: Sequence[str]  # what this run found that it can never export, in words


def export_tables(log: Log, folder: FilePath) -> Exported:
    place, database = _place(folder), log.database
    temporary.remove_abandoned()
    with job_locks.alone(database, f"an export to {place}") as check, temporary.folder() as scratch:
        destination = Destination(place, scratch, check)
        with database.read() as tx:
            destination.manifest.mark.check_reached(tx, place)
            mark, catalog = Mark.of(tx), catalog_store.current_catalog(tx)
        view = View(database, mark.cut)
        gaps = [*_gaps(view, destination)]
        destination.plan(mark, map(EVENTS.file_of_day, _days_to_write(view, destination)))
        _write_days(view, destination, DailyUsage(destination, catalog.meters), log)
        finance.write_lines(database, destination, mark.documents)
        finance.write_entries(database, destination, mark.entries, catalog)
        finance.write_balances(log, destination)
        destination.finish()
    tables = []
    for table in TABLES:
        rows = [its.rows for name, its in destination.manifest.files.items() if table.has(name)]
        written = destination.written[table.name]
        tables.append(ExportedTable(table.name, sum(rows), len(rows), written))
    return Exported(place, mark.cut, tables, gaps)


def _place(folder: FilePath) -> str:
    given = os.fspath(folder)
    is_an_address = "://" in given
    if not given or (is_an_address and not (is_on_s3(given) and given.split("/")[2])):
        raise Refused(f"{quoted(given)} is neither a folder nor an address like s3://bucket/prefix")
    if not is_an_address and Path(given).exists() and not Path(given).is_dir():
        raise Refused(f"{given} is a file; name a folder")
    return place_of(given)


def _gaps(view: View, destination: Destination) -> Iterator[str]:
    with view.database.read() as tx:
        deleted = deletions.load(tx).values()
    cut = destination.manifest.mark.cut
    if cut and any(its.through > cut for its in deleted):
        yield (
            "The retention period has deleted events that may have come or changed since the last"
            " run, so the export may lack them. Run it at least every 30 days."
        )
    before = max((its.before for its in deleted), default=0)
    if days := sorted(day for day in EVENTS.days_of(destination.lost()) if day * DAY < before):
        yield (
            f"The files of {some([str(date_of(day)) for day in days])} were missing or changed,"
            " and the books have deleted events of that time, so the new ones lack those."
        )


def _days_to_write(view: View, destination: Destination) -> set[int]:
    """Those that have changed, and those whose files are not as the manifest has them."""
    recorded, sizes = destination.manifest.files, destination.sizes
    exported = {*recorded, *sizes}
    unsound = destination.lost() | (sizes.keys() - recorded.keys())
    after = destination.manifest.mark.cut
    return EVENTS.days_of(unsound) | event_days.changed_days(view, after, EVENTS.days_of(exported))


def _write_days(view: View, destination: Destination, usage: DailyUsage, log: Log) -> None:
    """A day's usage follows its events at once, while their file is at hand."""
    pending = EVENTS.days_of(destination.manifest.pending)
    days = pending.union(*(table.days_of(destination.sizes) for table in (EVENTS, DAILY_USAGE)))
    if days and usage.carries_over:
        days.update(range(min(days), max(*days, to_micros(log.now()) // DAY) + 1))
    with closing(event_days.write_days(view, destination, pending)) as written:
        for day in sorted(days):
            if day in pending:
                next(written)
            usage.write(day)
