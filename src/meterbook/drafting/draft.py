"""`draft`: a working catalog for a file, and the command that bills it."""

from contextlib import closing
from itertools import islice
from os import fspath

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.catalog_file import parse
from meterbook.core.errors import InvalidFile
from meterbook.core.instants import Clock, system_clock, to_micros
from meterbook.drafting import profile, terms
from meterbook.drafting.command import bill_command
from meterbook.drafting.options import completed
from meterbook.drafting.source import SAMPLE, Source
from meterbook.ingest.files import input_files
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.files.reading import Reader
from meterbook.ingest.files.spool import ImportSpool, SpooledFile
from meterbook.ingest.options import FileOptions, Progress, Wanted, no_progress
from meterbook.ingest.shapes import Record

_PLACEHOLDERS = (
    "Every price is a placeholder. Set yours, and delete each meter that you do not bill."
)


class CatalogDraft(Struct, frozen=True):
    catalog: str
    command: str
    notes: list[str]


def draft(
    path: FilePath,
    options: FileOptions = FileOptions(),
    clock: Clock = system_clock,
    progress: Progress = no_progress,
) -> CatalogDraft:
    with input_files.opened(path, options.encoding) as file, closing(ImportSpool()) as spool:
        source = Source(file, to_micros(clock()), [_PLACEHOLDERS])
        options, export = completed(source, options)
        import_file = Reader(spool, options, Wanted, source.now, progress, replay=True).opened(file)
        if first := next(iter(import_file.first_rejects), None):
            source.notes.append(
                f"{import_file.rejects:,} rows will be rejected; in row {first.row}, {first.reason}"
            )
        if not import_file.events:
            raise source.refusal(source.notes[-1] if first else "has no rows of usage")
        catalog = terms.meters_and_plan(source, profile.by_type(import_file), export)
        options = _with_decimal(source, options, Wanted.by(parse(catalog).catalog.meters.values()))
        if options.timezone and options.timezone != "UTC":
            catalog += terms.customers_in_zone(source, _customers(import_file), options.timezone)
    command, notes = bill_command(fspath(path), options), list(dict.fromkeys(source.notes))
    # A file's own text must not be able to end a comment's line.
    comments = ["Bill the file with:", f"  {command}", "", *notes]
    heading = "".join(
        f"# {''.join(filter(str.isprintable, line))}".rstrip() + "\n" for line in comments
    )
    return CatalogDraft(f"{heading}\n{catalog}", command, notes)


def _with_decimal(source: Source, options: FileOptions, wanted: Wanted) -> FileOptions:
    def sample(options: FileOptions, wanted: Wanted | None = None) -> list[Record]:
        return list(islice(source.records(options, wanted), SAMPLE))

    try:
        sample(options, wanted)
    except InvalidFile:  # the column that showed how numbers are written has no meter
        has_points = sample(replace(options, decimal=".")) == sample(options)
        return replace(options, decimal="." if has_points else ",")
    return options


def _customers(import_file: SpooledFile) -> set[str]:
    chunks = import_file.chunks()
    return {name for chunk in chunks for name in chunk.events["customer"].unique().to_pylist()}
