"""The values inside the engine's English: how each kind is spelled, and what it stands for."""

from collections.abc import Callable
from datetime import date
from decimal import Decimal
from typing import Literal

from dateutil.relativedelta import relativedelta
from msgspec import Struct


class Percent(Struct, frozen=True):
    number: Decimal


class Days(Struct, frozen=True):
    """Days on the customer's calendar, and the way in which they were named."""

    first: date
    last: date
    named_as: Literal["days", "month", "month_name", "quarter", "year"] = "days"


Value = str | Decimal | Percent | Days

_MONTHS = [f"{date(2000, month, 1):%B}" for month in range(1, 13)]
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_YEAR = "[0-9]{4}"
_DATE = f"[1-9][0-9]? {_MONTH} {_YEAR}"
_NUMBER = r"-?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?"


def _number(text: str) -> Decimal:
    return Decimal(text.replace(",", ""))


def _date(text: str) -> date:
    day, month, year = text.split()
    return date(int(year), _MONTHS.index(month) + 1, int(day))


def _days(text: str) -> Days:
    first, _, last = text.partition(" to ")
    return Days(_date(first), _date(last or first))


def _month(text: str) -> Days:
    first = _date(f"1 {text}")
    return Days(first, first + relativedelta(day=31), "month")


def _month_name(text: str) -> Days:
    first = _date(f"1 {text} 2000")
    return Days(first, first, "month_name")


def _quarter(text: str) -> Days:
    first = date(int(text[3:]), 3 * int(text[1]) - 2, 1)
    return Days(first, first + relativedelta(months=2, day=31), "quarter")


def _year(text: str) -> Days:
    return Days(date(int(text), 1, 1), date(int(text), 12, 31), "year")


# By placeholder: a regular expression, and what reads the text that it matches.
KINDS: dict[str, tuple[str, Callable[[str], Value]]] = {
    **dict.fromkeys(("amount", "count", "invoiced", "place", "used"), (_NUMBER, _number)),
    "percent": (f"{_NUMBER}%", lambda text: Percent(_number(text[:-1]))),
    "date": (_DATE, _days),
    "days": (f"{_DATE}(?: to {_DATE})?", _days),
    "month": (f"{_MONTH} {_YEAR}", _month),
    "month_name": (_MONTH, _month_name),
    "quarter": (f"Q[1-4] {_YEAR}", _quarter),
    "year": (_YEAR, _year),
    "time": (r"[0-9]{2}:[0-9]{2} \S+", str),
    "number": (".*[0-9]", str),  # of a document
    "places": ("[0-9]+(?:, [0-9]+)*", str),  # of lines
    "text": (".+", str),
}
