"""Reads the date that a time starts with, and settles whether a file puts days or months first."""

import re
from datetime import date

from meterbook.ingest.options import DateOrder

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_WEEKDAY = re.compile(r"(?i)(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+").match
_YEAR = r"(?P<year>\d{4}|\d\d(?![:.]\d))(?!\d)"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_NAMED = r"(?P<month>[a-z]{3,9})\.?"
_UNMISTAKABLE = [
    re.compile(pattern, re.IGNORECASE).match
    for pattern in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?|[a-z]{3,9})\2(?P<day>\d\d?)(?!\d)",
        rf"{_DAY}\.?[-/ ]?{_NAMED},?[-/ ]?{_YEAR}",
        rf"{_NAMED}[-/ ]+{_DAY},?[-/ ]{_YEAR}",
    )
]
_NUMERIC = re.compile(
    rf"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)(?P=mark) ?{_YEAR}"
).match


class DateReader:
    """With no order given, it notes what the dates show, for `settled_order` to judge."""

    def __init__(self, order: DateOrder | None, alone: bool = False) -> None:
        """With `alone`, no other date can settle the order, so only clear ones are read."""
        self._order, self._alone = order, alone
        self._shown: dict[DateOrder, str] = {}
        self._doubtful: str | None = None

    def read(self, text: str, where: str) -> tuple[date, str]:
        """The date, and the text after it."""
        text = text[weekday.end() :] if (weekday := _WEEKDAY(text)) else text
        if not self._alone and (found := _NUMERIC(text)):
            year, month, day = self._ordered(found, where)
        elif found := next(filter(None, (match(text) for match in _UNMISTAKABLE)), None):
            year, month, day = int(found["year"]), _month(found["month"]), int(found["day"])
        else:
            raise ValueError(text)
        is_short = len(found["year"]) == 2
        return date(year + 2000 * is_short, month, day), text[found.end() :]

    def learn_from(self, later: "DateReader") -> None:
        self._shown = later._shown | self._shown
        self._doubtful = self._doubtful or later._doubtful

    def settled_order(self) -> DateOrder | None:
        """The order to read the file again in, or None if no date was in doubt."""
        remedy = "say which with --date-order dmy or --date-order mdy"
        if len(self._shown) > 1:
            both = f"{self._shown['dmy']} has the day first, but {self._shown['mdy']} the month"
            raise ValueError(f"{both}; {remedy}")
        if self._doubtful and not self._shown:
            raise ValueError(f"{self._doubtful} could have the day or the month first; {remedy}")
        return next(iter(self._shown)) if self._doubtful else None

    def _ordered(self, found: re.Match[str], where: str) -> tuple[int, int, int]:
        first, second, last = int(found["first"]), int(found["second"]), int(found["year"])
        short = len(found["year"]) == 2
        order = self._order or "dmy"
        if self._order:
            pass
        elif first <= 12 < second <= 31:
            self._shown.setdefault(order := "mdy", where)
        # 26/03/04 may start with its year. Dates with points always start with the day.
        elif second <= 12 and (found["mark"] == "." or (12 < first <= 31 and not short)):
            self._shown.setdefault("dmy", where)
        elif second <= 12 and (first != second or short):
            self._doubtful = self._doubtful or where
        orders = {
            "dmy": (last, second, first),
            "mdy": (last, first, second),
            "ymd": (first, second, last),
        }
        return orders[order]


def _month(text: str) -> int:
    if text.isdecimal():
        return int(text)
    (number,) = (n for n, name in enumerate(_MONTHS, 1) if name.startswith(text.lower()))
    return number
