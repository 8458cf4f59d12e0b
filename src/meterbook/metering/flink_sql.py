"""Flink's dialect, and what its two metering jobs share.

Flink meters the events that are plain to it. The others are odd, and DuckDB says what they read.
"""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import starmap
from typing import Any

from meterbook import decimals
from meterbook.catalog.model import Meter
from meterbook.errors import Refused
from meterbook.flink import script
from meterbook.flink.script import Script, once
from meterbook.formula import field_path
from meterbook.metering import sql
from meterbook.metering.sql import NUMBER, Size
from meterbook.pricing.usage import Tally
from meterbook.sql_text import literal

# Text that needs no normalizing, which Flink cannot do, and has no space but the usual one.
_STABLE = (
    r"[\x00-\x9f\xa1-\u02ff\u0391-\u03c9\u0400-\u0482"  # Latin, Greek and Cyrillic
    r"\u3041-\u3096\u30a1-\u30fc\u4e00-\u9fff\uac00-\ud7a3]*"  # kana, Han and Hangul
)
# Flink spells a small fraction this way.
_EXPONENT = r"-?[0-9.]+E[-+]?[0-9]+"
_MOST_IN_A_SUM = 10 ** (38 - decimals.PLACES)


class Flink(sql.Dialect):
    """Past 38 digits Flink rounds in silence, so each step must be known to fit."""

    field_sizes = (Size(18, 12), Size(15, 9), Size(12, 6), Size(9, 6), Size(9, 3), Size(6, 2))

    def __init__(self, waivers: int = 0) -> None:
        self.waivers = waivers  # the most that any job has

    def matches(self, text: str, pattern: str) -> str:
        return script.matches(text, pattern)

    def normalized(self, text: str) -> str:
        return text

    def decimal(self, size: Size) -> str:
        return f"DECIMAL({sum(size)}, {size.places})"

    def is_exact(self, size: Size) -> bool:
        return sum(size) < 38  # rounding takes one more

    def rounded(self, number: str, size: Size) -> str:
        rounded = f"ROUND({number}, {decimals.PLACES})" if size.places > decimals.PLACES else number
        return f"CASE WHEN ABS({rounded}) < {decimals.LIMIT} THEN CAST({rounded} AS {NUMBER}) END"

    def among(self, seq: str, seqs: str) -> str:
        return f"ARRAY_CONTAINS({seqs}, {seq})"

    def any_waiver(self, test: Callable[[str], str]) -> str:
        return f"({' OR '.join(test(f'w{n}_') for n in range(self.waivers)) or 'FALSE'})"


def columns_of(meters: Sequence[Meter]) -> dict[str, str]:
    """For each meter: whether it reads an event, the value as text, and the dimensions."""
    return {
        name: "BOOLEAN" if name[0] == "r" else "STRING"
        for n, meter in enumerate(meters)
        for name in (f"r{n}", f"v{n}", *(f"d{n}_{it}" for it in range(len(meter.dimensions))))
    }


def read(job: Script, events: str, meters: Sequence[Meter]) -> None:
    """Makes the view `event_readings`: `events` with those columns, and with `plain`."""
    fields = sql.Fields(meters)
    paths = {name: "".join(f'["{key}"]' for key in field_path(name)) for name in fields}
    raw = {
        f"raw_{fields[it]}": f"JSON_VALUE(`data`, {literal(f'lax ${paths[it]}')})" for it in fields
    }
    texts = "".join(f", NULLIF(TRIM(raw_{fields[it]}), '') AS {fields[it]}" for it in fields)
    job.view("event_fields", f"SELECT *{texts} FROM {once(events, **raw) if raw else events}")
    made, sound = [], {}
    for meter in meters:
        compiled = sql.MeterSql(meter, fields, Flink())
        made += [compiled.reads(), f"CAST({compiled.value()} AS STRING)", *compiled.dimensions()]
        for name in meter.fields:
            sound[
                f"(type <> {literal(meter.event)} OR {_is_sure(name, f'raw_{fields[name]}')})"
            ] = 1
    added = dict(zip(columns_of(meters), made, strict=True))
    readable = (f"(NOT r{n} OR v{n} IS NOT NULL)" for n in range(len(meters)))
    job.view(
        "event_readings",
        f"""SELECT *, sure AND {" AND ".join(readable)} AS plain
        FROM {once("event_fields", **added, sure=" AND ".join(sound) or "TRUE")}""",
    )


def _is_sure(name: str, raw: str) -> str:
    """Flink finds nothing where a field is an object, a dotted header, or spelled another way."""
    key = field_path(name)[-1]
    mention = rf'(?!"{key}" *: *null)(?i:[".]{sql.any_spelling(key)}") *:'
    return f"""CASE WHEN {raw} IS NULL THEN NOT REGEXP(`data`, {literal(mention)})
        ELSE {script.matches(raw, f"(?!{_EXPONENT}$){_STABLE}")} END"""


def by_meter(meters: Mapping[int, Meter], source: str, wanted: Callable[[int], str]) -> str:
    """A row for each event and meter, with `m`, `dims`, `v` and, where that is a number, `num`."""

    def row(n: int, meter: Meter) -> str:
        dims = ", ".join(f"d{n}_{it}" for it in range(len(meter.dimensions)))
        as_json = f"JSON_ARRAY({dims} NULL ON NULL)" if dims else "'[]'"
        number = "NULL" if meter.aggregation in ("count", "unique_count") else f"v{n}"
        read = f"CAST({as_json} AS STRING), v{n}, CAST({number} AS {NUMBER})"
        return f"ROW({n}, {wanted(n)}, r{n}, {read})"

    rows = ", ".join(starmap(row, meters.items()))
    return f"""SELECT * FROM {source}
        CROSS JOIN UNNEST(ARRAY[{rows}]) AS each_meter (m, wanted, is_read, dims, v, num)
        WHERE wanted"""


def numbered(meters: Sequence[Meter], aggregation: str | None = None) -> dict[int, Meter]:
    return {n: it for n, it in enumerate(meters) if aggregation in (None, it.aggregation)}


TALLY_COLUMNS = "events BIGINT, total STRING, lowest STRING, highest STRING, latest STRING"
# The latest sorts as text: its time, and then its value, raised so as never to be negative.
TALLY = f"""COUNT(v), CAST(SUM(num) AS STRING), CAST(MIN(num) AS STRING), CAST(MAX(num) AS STRING),
    MAX(LPAD(CAST(occurred_at AS STRING), 20, '0') || ' '
        || LPAD(CAST(CAST(num AS DECIMAL(30, 12)) + {decimals.LIMIT} AS STRING), 32, '0'))"""


def tally_of(meter: Meter, row: Any) -> Tally:
    events = row["events"]
    match meter.aggregation:
        case "sum" | "avg":
            largest = max(Decimal(row["lowest"]).copy_abs(), Decimal(row["highest"]).copy_abs())
            # A sum that overflows is null in Flink, or starts again.
            if row["total"] is None or (int(largest) + 1) * events >= _MOST_IN_A_SUM:
                raise Refused(f"a sum of {meter.value or meter.formula} is too large to be exact")
            return Tally(events, Decimal(row["total"]))
        case "min" | "max":
            return Tally(
                events, Decimal(row["lowest" if meter.aggregation == "min" else "highest"])
            )
        case "latest":
            at, raised = row["latest"].split()
            return Tally(events, decimals.minus(Decimal(raised), Decimal(decimals.LIMIT)), int(at))
    return Tally(events)
