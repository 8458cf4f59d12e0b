"""Instants, durations and zones. An instant is an aware datetime in UTC, or its microseconds."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from meterbook.core.errors import Refused, did_you_mean, quoted

Clock = Callable[[], datetime]
# What a person may give for a time. With no offset, it is read in a zone that the caller names.
When = datetime | date | str

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
MINUTE, HOUR, DAY = 60_000_000, 3_600_000_000, 86_400_000_000  # in microseconds
EARLIEST = datetime(2000, 1, 1, tzinfo=UTC)
FOREVER = datetime(9000, 1, 1, tzinfo=UTC)

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION_PART = r"([0-9]{1,9}) *([wdhms]) *"
_LONGEST_DURATION = timedelta(days=3_660)


def system_clock() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True)
class StoppedClock:
    now: datetime

    def __call__(self) -> datetime:
        return self.now


def to_micros(instant: datetime) -> int:
    return (instant - EPOCH) // MICROSECOND


def from_micros(micros: int) -> datetime:
    return EPOCH + timedelta(microseconds=micros)


def rfc3339(instant: datetime) -> str:
    return instant.astimezone(UTC).isoformat().replace("+00:00", "Z")


def as_written(when: When) -> datetime:
    """The time that a person gave, still without an offset if they gave none."""
    if isinstance(when, str):
        try:
            when = datetime.fromisoformat(when.strip().upper())
        except ValueError:
            raise ValueError(
                f"{quoted(when)} is not a time; write 2026-03-01 or 2026-03-01T12:00:00Z"
            ) from None
    written = when if isinstance(when, datetime) else datetime.combine(when, time())
    if not EPOCH.year <= written.year < FOREVER.year - 1:
        raise ValueError(f"the year {written.year} is out of range")
    return written


def in_zone(when: When, zone: tzinfo = UTC) -> datetime:
    """The instant that `when` names, read in `zone` if it has no offset of its own."""
    written = as_written(when)
    return (written if written.tzinfo else written.replace(tzinfo=zone)).astimezone(UTC)


def instant_of(when: When, zone: tzinfo = UTC) -> datetime:
    """As `in_zone`, for an argument: a mistake is a refusal."""
    try:
        return in_zone(when, zone)
    except ValueError as error:
        raise Refused(str(error)) from None


@cache
def _zone_names() -> frozenset[str]:
    # "localtime" would make a bill depend on the machine that computes it.
    return frozenset(available_timezones() - {"localtime"})


def zone_named(name: str) -> ZoneInfo:
    if name != "UTC" and name not in _zone_names():
        hint = did_you_mean(name, _zone_names()) or "; write one like America/Los_Angeles or UTC"
        raise ValueError(f"{quoted(name)} is not a time zone{hint}")
    return ZoneInfo(name)


def parse_duration(text: str) -> timedelta:
    spelled = text.strip().lower()
    if spelled == "0":
        return timedelta()
    if not re.fullmatch(f"(?:{_DURATION_PART}){{1,5}}", spelled):
        raise ValueError(f'{quoted(text)} is not a duration; write one like "90m", "6h" or "2d"')
    seconds = sum(int(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION_PART, spelled))
    if seconds > _LONGEST_DURATION.total_seconds():
        raise ValueError(f"{quoted(text)} is longer than ten years")
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta) -> str:
    left = duration // timedelta(seconds=1)
    parts = []
    for unit in "dhms":
        count, left = divmod(left, _SECONDS[unit])
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"
