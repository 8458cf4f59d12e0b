"""Reads what a check is asked."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any, TypedDict, Unpack

from meterbook.catalog import values
from meterbook.core import names
from meterbook.core.decimals import PLACES, round_half_up
from meterbook.core.errors import Fields, Refused, check_options, quoted
from meterbook.core.instants import format_duration
from meterbook.core.names import NO_ID
from meterbook.limits.checks import LONGEST_TIMEOUT, Question


class Asked(TypedDict, total=False):
    feature: str | None
    meter: str | None
    dimensions: Mapping[str, str] | None
    reserve: str | int | Decimal | None
    reserve_quantity: str | int | Decimal | None
    request_id: str | None
    expires_in: str | None


def question_of(customer: str, **asked: Unpack[Asked]) -> Question:
    check_options(asked, _READERS)
    given = {}
    for key, value in asked.items():
        try:
            if value is not None:
                given[key] = _READERS[key](value)
        except ValueError as error:
            raise Refused(Fields(key), f": {error}") from None
    question = Question(names.required(customer, "customer"), **given)
    if question.reserves and not question.request_id:
        raise Refused("a reservation needs ", Fields("request_id"), ", by which its event ends it")
    for key in ("reserve_quantity", "dimensions"):
        if given.get(key) and not question.meter:
            raise Refused(Fields(key), " needs ", Fields("meter"))
    return question


def _size(value: object) -> Decimal:
    if (size := values.amount(value)) != round_half_up(size, PLACES):
        raise ValueError(f"may have at most {PLACES} decimal places")
    return size


def _request_id(value: object) -> str:
    cleaned = names.clean(values.text(value), names.LONGEST_ID)
    if not cleaned or cleaned.lower() in NO_ID:  # or all such requests would share one reservation
        raise ValueError(f"{quoted(cleaned)} is no id")
    return cleaned


def _timeout(value: object) -> timedelta:
    if not timedelta() < (timeout := values.duration(value)) <= LONGEST_TIMEOUT:
        raise ValueError(f"must be from 1s to {format_duration(LONGEST_TIMEOUT)}")
    return timeout


_READERS: dict[str, Callable[[Any], Any]] = {
    "feature": values.name,
    "meter": values.name,
    "dimensions": lambda given: {name: values.label(value) for name, value in given.items()},
    "reserve": _size,
    "reserve_quantity": _size,
    "request_id": _request_id,
    "expires_in": _timeout,
}
