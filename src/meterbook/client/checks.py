"""A check as the SDK writes it, and its answer as the SDK reads it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

from meterbook.core.decimals import plain
from meterbook.core.errors import MeterbookError, Refused

WhenUnreachable = Literal["allow", "deny", "raise"]
Exact = Decimal | int | str

_UNSIGNED = r"[0-9]+(\.[0-9]+)?"


class Unreachable(MeterbookError):
    """The server gave no answer in time. It may still have done what was asked."""


@dataclass(frozen=True)
class CheckResult:
    """Whether a customer may go on. It is true if they may."""

    allowed: bool
    reason: str | None = None  # "unreachable" if the SDK made this answer up
    detail: str | None = None
    remaining: Decimal | None = None
    currency: str | None = None
    remaining_quantity: Decimal | None = None
    reserved_until: datetime | None = None
    as_of: datetime | None = None  # None if the SDK made this answer up

    def __bool__(self) -> bool:
        return self.allowed


def check_request(
    customer: str,
    *,
    feature: str | None,
    meter: str | None,
    dimensions: Mapping[str, str] | None,
    reserve: Exact | None,
    reserve_quantity: Exact | None,
    request_id: str | None,
    expires_in: timedelta | None,
) -> dict[str, object]:
    """Mistakes are refused here, since an outage would hide them behind "allow"."""
    if reserve is not None or reserve_quantity is not None:
        _required(request_id, "a reservation needs a request_id, by which its event ends it")
    if reserve_quantity is not None:
        _required(meter, "reserve_quantity needs a meter")
    fields = {
        "customer": _required(customer, "a check needs a customer"),
        "feature": feature,
        "meter": meter,
        "dimensions": dict(dimensions) if dimensions else None,
        "reserve": _decimal_text(reserve, "reserve"),
        "reserve_quantity": _decimal_text(reserve_quantity, "reserve_quantity"),
        "request_id": str(request_id) if request_id else None,
        "expires_in": None if expires_in is None else _whole_seconds(expires_in),
    }
    return {name: value for name, value in fields.items() if value is not None}


def release_request(customer: str, request_id: str) -> dict[str, object]:
    return {
        "customer": _required(customer, "a release needs a customer"),
        "request_id": _required(request_id, "a release needs a request_id"),
    }


def check_result(answer: Any) -> CheckResult:
    return CheckResult(
        allowed=_boolean(answer["allowed"]),
        reason=answer.get("reason"),
        detail=answer.get("detail"),
        remaining=_decimal(answer.get("remaining")),
        currency=answer.get("currency"),
        remaining_quantity=_decimal(answer.get("remaining_quantity")),
        reserved_until=(until := answer.get("reserved_until")) and datetime.fromisoformat(until),
        as_of=datetime.fromisoformat(answer["as_of"]),
    )


def released(answer: Any) -> bool:
    return _boolean(answer["released"])


def _required(name: str | None, otherwise: str) -> str:
    if name is None or not str(name).strip():
        raise Refused(otherwise)
    return str(name)


def _decimal_text(number: Exact | None, field: str) -> str | None:
    if number is None:
        return None
    text = plain(number) if isinstance(number, Decimal) else str(number)
    if not (isinstance(number, Exact) and re.fullmatch(_UNSIGNED, text)):
        raise Refused(f'{field} must be a Decimal or text such as "1.00", and not below zero')
    return text


def _whole_seconds(duration: timedelta) -> str:
    if not (isinstance(duration, timedelta) and duration > timedelta()):
        raise Refused("expires_in must be a timedelta above zero")
    return f"{-(-duration // timedelta(seconds=1))}s"


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{value!r:.60} is neither true nor false")
    return value


def _decimal(text: str | None) -> Decimal | None:
    if text is not None and not re.fullmatch(f"-?{_UNSIGNED}", text):
        raise ValueError(f"{text!r:.60} is not a decimal")
    return None if text is None else Decimal(text)
