"""Finds the options with which a file can be read."""

from msgspec.structs import replace

from meterbook.drafting import exports, profile
from meterbook.drafting.customers import ONE_TYPE, with_customer_and_type, with_defaults
from meterbook.drafting.exports import Export
from meterbook.drafting.headerless import with_header
from meterbook.drafting.ids import Columns, with_id
from meterbook.drafting.nesting import refuse_buckets, with_rows
from meterbook.drafting.profile import Profile
from meterbook.drafting.quantities import quantities
from meterbook.drafting.skipping import refuse_subtotals, without_empty_rows
from meterbook.drafting.source import Source
from meterbook.drafting.times import holds_times, is_clock, with_time, with_zone
from meterbook.ingest.options import FileOptions


def completed(source: Source, given: FileOptions) -> tuple[FileOptions, Export | None]:
    """The given options with the missing ones worked out, and the export that the file is."""
    options = with_rows(source, with_header(source, given))
    found = profile.of_rows(source.rows_with_parents(options))
    if not found.rows:
        raise source.refusal("has no rows that can be read")
    if export := exports.with_columns(found.fields):
        source.notes.append(f"The columns are those of {export.name}. {export.note}".strip())
        options = _with_export(options, export, found)
    columns = _columns(source, options, found)
    options = with_time(source, options, found)
    if not (given.rows or columns.quantities):
        refuse_buckets(source, options, found)
    options = without_empty_rows(source, options, columns.quantities, columns.times)
    refuse_subtotals(source, options)
    options = with_customer_and_type(source, options, found, export)
    options = with_defaults(source, with_id(source, options, columns))
    return with_zone(source, options, is_utc=bool(export and export.is_utc)), export


def _with_export(options: FileOptions, export: Export, found: Profile) -> FileOptions:
    if "occurred_at" not in (*options.map, *options.set):
        (column,) = exports.as_spelled([export.occurred_at], found.fields)
        options = replace(options, map={**options.map, "occurred_at": column})
    if "type" not in (*options.map, *options.set):
        options = replace(options, set={**options.set, "type": ONE_TYPE})
    if export.last_of and not options.chooses_ids:
        options = replace(
            options, id=exports.as_spelled([export.last_of], found.fields), keep_last=True
        )
    needed = exports.as_spelled(export.skip_without, found.fields)
    return replace(options, skip_without=options.skip_without or needed)


def _columns(source: Source, options: FileOptions, found: Profile) -> Columns:
    own = [name for name, field in found.fields.items() if field.present]
    if options.rows:
        in_rows = {name for row, _ in source.nested(options) for name in profile.flattened(row)}
        own = [name for name in own if name in in_rows]
    times = {
        name
        for name, field in found.fields.items()
        if holds_times(name, field, source.now) or is_clock(name, field)
    }
    return Columns(own, [name for name in quantities(found, source.now) if name in own], times)
