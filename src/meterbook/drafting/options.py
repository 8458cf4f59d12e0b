"""Finds the options with which a file can be read."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime

from msgspec.structs import replace

from meterbook.core.errors import InvalidFile
from meterbook.core.instants import to_micros
from meterbook.events.event import FURTHEST_AHEAD
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files.columns import folded, likely_column
from meterbook.ingest.options import FileOptions
from meterbook.ingest.shapes import Record, as_event_fields
from meterbook.ingest.times import TimeReader

_CLOCK = re.compile(r"\d\d?:\d\d(?![:.\d]*[-/]).*").fullmatch
_STAND_INS = {"customer": "my-customer", "type": "usage"}


def completed(
    name: str, sample: Sequence[Record], given: FileOptions, now: datetime
) -> tuple[FileOptions, list[str]]:
    """The given options with the missing ones guessed, and what a person should check."""
    records = [as_event_fields(record) for record in sample]
    columns = list(
        dict.fromkeys(
            key for record in records for key, value in record.items() if value not in (None, "")
        )
    )
    mapped, fixed, notes = dict(given.map), dict(given.set), []

    def is_open(field: str) -> bool:
        return field not in (*columns, *mapped, *fixed)

    def spare() -> list[str]:
        return [column for column in columns if column not in mapped.values()]

    if is_open("occurred_at"):
        times = [column for column in spare() if _holds_times(records, column, now)]
        if not times:
            raise InvalidFile(
                f"{name}: no column holds times; name one with --map occurred_at=COLUMN"
            )
        mapped["occurred_at"] = likely_column("occurred_at", times) or times[0]
        clocks = [
            column
            for column in spare()
            if all(_CLOCK(str(row.get(column))) for row in records[:200])
        ]
        if clocks and not any(":" in str(row.get(mapped["occurred_at"])) for row in records):
            mapped["occurred_at"] += f"+{clocks[0]}"
        if len(times) > 1:
            notes.append(
                f"Several columns hold times. Is {mapped['occurred_at']!r} when usage happened?"
            )
    for field in filter(is_open, _STAND_INS):
        if column := likely_column(field, spare()):
            mapped[field] = column
        else:
            fixed[field] = _STAND_INS[field]
            notes.append(f"No column names the {field}, so every row has {fixed[field]!r}.")
    options = replace(given, map=mapped, set=fixed)
    if is_open("id") and is_open("request_id") and not (given.id or given.id_from_content):
        column = likely_column("id", spare())
        if column and _mostly_distinct(records, column):
            options = replace(options, id=[column])
        else:
            options = replace(options, id_from_content=True)
    parts = mapped.get("occurred_at", "occurred_at").split("+")
    written = (" ".join(str(record.get(part)) for part in parts) for record in records)
    if not given.timezone and any(map(_lacks_zone, written)):
        options = replace(options, timezone="UTC")
        notes.append("The file's times have no zone. Change --timezone if they are not in UTC.")
    return options, notes


def _mostly_distinct(records: Sequence[Record], column: str) -> bool:
    return len({str(record.get(column)) for record in records}) >= 0.9 * len(records)


def _holds_times(records: Sequence[Record], column: str, now: datetime) -> bool:
    reader, found = TimeReader("UTC", None), 0
    for record in records[:200]:
        value = record.get(column)
        # Any large count could be an epoch, so a column of numbers must be named like a time.
        if re.fullmatch(r"[0-9.]+", str(value)) and not re.search(
            r"time|date|at$|^ts|created", folded(column)
        ):
            return False
        with suppress(BadRow):
            found += reader.read(value, column) <= to_micros(now) + FURTHEST_AHEAD
    return found > len(records[:200]) // 2


def _lacks_zone(value: object) -> bool:
    try:
        TimeReader(None, None).read(value, "")
    except BadRow as fault:
        return fault.cause == "no zone"
    return False


def as_arguments(options: FileOptions) -> Iterator[str]:
    for option, pairs in (("--map", options.map), ("--set", options.set)):
        yield from (f"{option} {shlex.quote(f'{key}={value}')}" for key, value in pairs.items())
    if options.id_from_content:
        yield "--id-from-content"
    yield from (f"--null {shlex.quote(text)}" for text in options.null)
    single = {
        "--id": ",".join(options.id),
        "--timezone": options.timezone,
        "--date-order": options.date_order,
        "--decimal": options.decimal,
        "--encoding": options.encoding,
        "--sheet": options.sheet,
    }
    yield from (f"{option} {shlex.quote(value)}" for option, value in single.items() if value)
