"""Reads the times in a file, in any spelling that can mean only one instant.

The grammar is strict on purpose: lenient parsers fill in missing parts and drop unknown zones.
"""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from meterbook.core import decimals
from meterbook.core.errors import quoted
from meterbook.core.instants import EARLIEST, FOREVER, to_micros, zone_named
from meterbook.ingest.dates import DateReader
from meterbook.ingest.faults import BadRow
from meterbook.ingest.options import DateOrder

_FIRST, _LAST = to_micros(EARLIEST), to_micros(FOREVER)
_LONGEST = 100
_RFC_3339 = (
    r"20[0-9]{2}-[0-9]{2}-[0-9]{2}[T ](?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?"
    r"(?:Z|[+-](?:0[0-9]|1[0-4]):?[0-5][0-9])"
)
_USUAL = re.compile(f"{_RFC_3339}?").fullmatch
_COMPACT = re.compile(
    r"(?i)(20\d\d)(\d\d)(\d\d)(?:T?(\d\d)(\d\d)(\d\d(?:\.\d+)?)(\D.*)?)?"
).fullmatch
_EPOCH = re.compile(r"-?[0-9]+(?:[.,][0-9]+)?").fullmatch
# Seconds, milliseconds, microseconds and nanoseconds: the size below which a number is each.
_EPOCH_UNITS = ((10**11, 6), (10**14, 3), (10**17, 0), (10**20, -3))
_SPREADSHEET_DAYS = range(36_526, 73_051)
_CLOCK = re.compile(
    r"(?i)(?:t|:|,?\s+(?:at\s+)?)(?P<hour>\d\d?)(?=[:.]\d|\s*[ap]\.?m)"
    r"(?:(?P<mark>[:.])(?P<minute>\d\d)(?:(?P=mark)(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r"(?:\s*(?P<half>[ap])\.?m\b\.?)?"
).match
_YEAR_LAST = re.compile(r"(.*?) (\d\d:\d\d:\d\d.*) (20\d\d)").fullmatch  # as `date` prints it
_OFFSET = re.compile(
    r"(?i)(?:GMT|UTC)? ?([+-])(\d\d?)(?::?([0-5]\d))?(?: [A-Z]+| \(.*\)|\[.*\])?"
).fullmatch


def all_plain(values: list[object]) -> pa.Array | None:
    """The values in microseconds, if every one is RFC 3339."""
    with suppress(pa.ArrowException, TypeError, ValueError):
        texts = pa.array(values, pa.string())
        if pc.all(pc.match_substring_regex(texts, f"^{_RFC_3339}$"), skip_nulls=False).as_py():
            micros = pc.divide(texts.cast(pa.timestamp("ns", "UTC")).view(pa.int64()), 1_000)
            return micros if pc.min(micros).as_py() >= _FIRST else None
    return None


class TimeReader:
    def __init__(self, timezone: str | None, order: DateOrder | None, alone: bool = False) -> None:
        self._zone = zone_named(timezone) if timezone else None
        self.dates = DateReader(order, alone)

    def read(self, value: object, field: str, row: int | None = None) -> int:
        try:
            written = self.as_written(value, field, row)
        except (ValueError, ArithmeticError):
            problem = f"{field}: {quoted(value)} is not a time, such as 2026-03-31T23:58:00Z"
            raise BadRow(problem, f"bad {field}") from None
        if isinstance(written, datetime):
            if not (written.tzinfo or self._zone):
                remedy = "name the file's zone with --timezone, as in --timezone UTC"
                raise BadRow(f"{field}: {quoted(value)} has no time zone", "no zone", remedy)
            written = to_micros(written if written.tzinfo else written.replace(tzinfo=self._zone))
        if written < _FIRST:
            is_serial = written // 10**6 in _SPREADSHEET_DAYS
            hint = "; if it is a spreadsheet's day number, format the column as dates" * is_serial
            raise BadRow(
                f"{field}: {quoted(value)} is before the year 2000{hint}", f"early {field}"
            )
        if written >= _LAST:
            raise BadRow(f"{field}: {quoted(value)} is far in the future", f"future {field}")
        return written

    def as_written(self, value: object, field: str, row: int | None) -> datetime | int:
        """The time, with no zone if it names none; or its microseconds, for an epoch number."""
        if isinstance(value, datetime):
            return value
        if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | date):
            raise ValueError(value)
        text = decimals.plain(value) if isinstance(value, Decimal) else str(value).strip()
        if _USUAL(text):
            return datetime.fromisoformat(text)
        if len(text) > _LONGEST:
            raise ValueError(text)
        if compact := _COMPACT(text):  # as an epoch it would be in 1970, or centuries ahead
            text = "{}-{}-{}".format(*compact.groups())
            text += "T{3}:{4}:{5}{6}".format(*compact.groups("")) if compact[4] else ""
        elif _EPOCH(text):
            return _from_epoch(Decimal(text.replace(",", ".")))
        where = f"{f'row {row}: ' if row else ''}{field}: {quoted(text)}"
        if moved := _YEAR_LAST(text):
            text = f"{moved[1]} {moved[3]} {moved[2]}"
        day, rest = self.dates.read(text, where)
        clock = _CLOCK(rest)
        local = datetime.combine(day, _time_of(clock) if clock else time())
        return local.replace(
            tzinfo=self._zone_of(rest[clock.end() if clock else 0 :], local, field)
        )

    def _zone_of(self, text: str, local: datetime, field: str) -> tzinfo | None:
        name = text.strip()
        name = name[1:-1] if name[:1] + name[-1:] in ("()", "[]") else name
        if not name:
            return None
        if name.upper() in ("Z", "UTC", "GMT", "Z[UTC]"):
            return UTC
        if offset := _OFFSET(name):
            ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
            return timezone(ahead if offset[1] == "+" else -ahead)
        if not re.fullmatch("[A-Z]{3,5}", name):
            return zone_named(name)
        # A name such as CST or IST has several meanings, so it counts only within --timezone.
        for instant in (local.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1)):
            if instant.tzname() == name:
                return timezone(instant.utcoffset() or timedelta())
        remedy = "name the place with --timezone, as in --timezone America/Chicago"
        raise BadRow(f"{field}: {name} is an ambiguous zone", "no zone", remedy)


def _time_of(clock: re.Match[str]) -> time:
    hour = int(clock["hour"])
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(hour)
        hour = hour % 12 + 12 * (clock["half"].lower() == "p")
    micros = int((clock["fraction"] or "").ljust(6, "0")[:6])
    return time(hour, int(clock["minute"] or 0), int(clock["second"] or 0), micros)


def _from_epoch(number: Decimal) -> int:
    if number < 0:
        return 0
    for below, places in _EPOCH_UNITS:
        if number < below:
            return int(number.scaleb(places, decimals.EXACT))
    return _LAST
