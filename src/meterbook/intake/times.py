"""Reads the times in a file, in any spelling that can mean only one instant."""

import re
from datetime import UTC, datetime, tzinfo
from decimal import Context, Decimal, localcontext

from dateutil import parser, tz

from meterbook import decimals
from meterbook.errors import quoted
from meterbook.instants import EARLIEST, EPOCH, FOREVER, MICROSECOND, to_micros, zone_named
from meterbook.intake.faults import BadRow
from meterbook.intake.options import DateOrder

_FIRST, _LAST = to_micros(EARLIEST), to_micros(FOREVER)
_LONGEST = 80
_EPOCH_TEXT = re.compile(r"-?[0-9]+(?:[.,][0-9]+)?").fullmatch
# Seconds, milliseconds, microseconds and nanoseconds: the size below which a number is each.
_EPOCH_UNITS = ((10**11, 6), (10**14, 3), (10**17, 0), (10**20, -3))
_DATE = re.compile(r"([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|[0-9]{2})(?![0-9]),?").match
_YEAR_FIRST = re.compile(r"[0-9]{4}([-/.])[0-9]{1,2}\1[0-9]{1,2}(?![0-9])").match
_MONTH_NAME = re.compile(r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec").search
_UNLIKE_DEFAULTS = datetime(1904, 1, 1), datetime(1908, 3, 2)  # noqa: DTZ001


class TimeReader:
    """Without a date order it notes what the dates show, for `settled_order` to judge."""

    def __init__(self, timezone: str | None, order: DateOrder | None) -> None:
        self._zone = zone_named(timezone) if timezone else None
        self._order = order
        self._shown: dict[DateOrder, str] = {}
        self.doubtful: str | None = None

    def read(self, value: object, field: str) -> int:
        try:
            micros = self._micros(value, field)
        except (ValueError, ArithmeticError):
            problem = f"{field}: {quoted(value)} is not a time, such as 2026-03-31T23:58:00Z"
            raise BadRow(problem, f"bad {field}") from None
        if micros < _FIRST:
            raise BadRow(f"{field}: {quoted(value)} is before the year 2000", f"early {field}")
        if micros >= _LAST:
            raise BadRow(f"{field}: {quoted(value)} is far in the future", f"future {field}")
        return micros

    def settled_order(self) -> DateOrder | None:
        """The order to read the file again in, or None if no date was in doubt."""
        remedy = "say which with --date-order dmy or --date-order mdy"
        if len(self._shown) > 1:
            both = f"{self._shown['dmy']} has the day first and {self._shown['mdy']} the month"
            raise ValueError(f"{both}; {remedy}")
        if self.doubtful and not self._shown:
            raise ValueError(f"{self.doubtful} could have the day or the month first; {remedy}")
        return next(iter(self._shown)) if self.doubtful else None

    def _micros(self, value: object, field: str) -> int:
        if isinstance(value, str):
            text = value.strip()
            if len(text) > _LONGEST:
                raise ValueError(text)
            if _EPOCH_TEXT(text):
                return _from_epoch(Decimal(text.replace(",", ".")))
            try:
                instant = datetime.fromisoformat(text)
            except ValueError:
                with localcontext(Context()):  # dateutil computes in the caller's
                    instant = self._spelled_out(text, field)
        elif isinstance(value, datetime):
            instant = value
        elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            return _from_epoch(Decimal(str(value)))
        else:
            raise ValueError(value)
        if instant.tzinfo is None:
            if self._zone is None:
                remedy = "name the file's zone with --timezone, as in --timezone UTC"
                raise BadRow(f"{field}: {quoted(value)} has no time zone", "no zone", remedy)
            instant = instant.replace(tzinfo=self._zone)
        return (instant - EPOCH) // MICROSECOND

    def _spelled_out(self, text: str, field: str) -> datetime:
        shown = f"{field}: {quoted(text)}"
        if date := _DATE(text):
            text = self._iso_date(date, shown) + text[date.end() :]
        elif not _YEAR_FIRST(text) and not (_MONTH_NAME(text) and _has_year(text)):
            raise ValueError(text)
        # People mean GMT+2 as ahead of Greenwich; dateutil takes it as POSIX does, as behind.
        text = re.sub(r"(?:GMT|UTC) ?(?=[+-][0-9])| \([^()]+\)$", "", text.upper())
        text = re.sub(r"([+-][0-9]{2}:?[0-9]{2}) [A-Z]+$", r"\1", text)

        def zone_of(name: str | None, offset: int | None) -> tzinfo | None:
            if offset is not None:
                return tz.tzoffset(None, offset) if offset else UTC
            return self._abbreviated(name, text, shown) if name else None

        first, second = (
            parser.parse(text, default=one, tzinfos=zone_of) for one in _UNLIKE_DEFAULTS
        )
        if first != second:  # dateutil filled in a year, month or day
            raise ValueError(text)
        return first

    def _abbreviated(self, name: str, text: str, shown: str) -> tzinfo:
        """A zone such as CST or IST, which has several meanings, counts only within --timezone."""
        if self._zone:
            local = parser.parse(text, ignoretz=True).replace(tzinfo=self._zone)
            for one in (local, local.replace(fold=1)):
                if one.tzname() == name:
                    return tz.tzoffset(None, one.utcoffset() or 0)
        remedy = f"name the zone in which it was {name} with --timezone, as in America/Chicago"
        raise BadRow(f"{shown} has an ambiguous zone", "no zone", remedy)

    def _iso_date(self, date: re.Match[str], shown: str) -> str:
        first, second, year = int(date[1]), int(date[3]), int(date[4])
        short = len(date[4]) == 2
        order = self._order or self._own_order(first, second, date[2], short, shown)
        if order == "ymd" and short:
            first, year, order = year, first, "dmy"
        day, month = (first, second) if order == "dmy" else (second, first)
        if order == "ymd" or month > 12:
            raise ValueError(shown)
        return f"{year + 2000 * short:04}-{month:02}-{day:02}"

    def _own_order(self, first: int, second: int, mark: str, short: bool, shown: str) -> DateOrder:
        if first <= 12 < second <= 31:
            self._shown.setdefault("mdy", shown)
            return "mdy"
        # 26/03/04 may start with its year. Dates with points always start with the day.
        if second <= 12 and (mark == "." or (first > 12 and not short)):
            self._shown.setdefault("dmy", shown)
        elif second <= 12 and (first != second or short):
            self.doubtful = self.doubtful or shown
        return "dmy"


def _has_year(text: str) -> bool:
    return bool(re.search(r"(?<![0-9+.:])20[0-9]{2}(?![0-9])", text))


def _from_epoch(number: Decimal) -> int:
    if number < 0:
        return 0
    for below, places in _EPOCH_UNITS:
        if number < below:
            return int(number.scaleb(places, decimals.EXACT))
    return _LAST
