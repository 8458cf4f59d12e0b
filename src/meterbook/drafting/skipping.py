"""Finds the rows that are no usage: empty buckets, other lines of a log, and subtotals."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from meterbook.drafting.source import Source
from meterbook.drafting.times import time_column
from meterbook.ingest.options import FileOptions
from meterbook.ingest.scalars import ABSENT
from meterbook.ingest.shapes import value_in

_TOTAL = re.compile(r"(?i)\(?(grand |sub-?|daily |monthly )?totals?\)?:?").fullmatch
_MOST_COLUMNS = 3


def without_empty_rows(
    source: Source, options: FileOptions, quantities: Sequence[str], times: Collection[str]
) -> FileOptions:
    """A row with no quantity is still an event to count, if it has a time and something else."""
    if quantities and not options.skip_without:
        for row in source.rows(options):
            has_time = "occurred_at" in options.set or _has_time(row, options)
            if row.keys().isdisjoint(quantities) and (not has_time or row.keys() <= {*times}):
                return only_rows_with(source, options, quantities)
    return options


def only_rows_with(source: Source, options: FileOptions, quantities: Sequence[str]) -> FileOptions:
    if options.skip_without or not quantities:
        return options
    present, kept, skipped = Counter[str](), 0, 0
    for row in source.rows(options):
        present.update(found := [name for name in quantities if name in row])
        kept, skipped = kept + bool(found), skipped + (not found)
    if not skipped:
        return options
    columns = [name for name in quantities if present[name] == kept][:_MOST_COLUMNS]
    source.notes.append(f"Rows that hold no quantity are skipped; this file has {skipped:,}.")
    return replace(options, skip_without=columns or list(present))


def refuse_subtotals(source: Source, options: FileOptions) -> None:
    """A row of totals that has no time will be rejected, but one that has would be billed."""
    totals, rows = Counter[tuple[str, str]](), 0
    for row in source.rows(options):
        rows += 1
        if _has_time(row, options):
            cells = (cell for cell in row.items() if cell[0] != time_column(options))
            totals.update(cell for cell in cells if isinstance(cell[1], str) and _TOTAL(cell[1]))
    for (column, value), count in totals.items():
        if count < rows:
            null = f"--null {shlex.quote(value)}"
            raise source.refusal(
                f"rows with {value!r} in {column} may be the sum of other rows. To skip them, and"
                f" any row with no {column}, draft again with {null} --skip-without"
                f" {shlex.quote(column)}. To bill them, give only {null}"
            )


def _has_time(row: dict[str, object], options: FileOptions) -> bool:
    return value_in(row, time_column(options)) is not ABSENT
