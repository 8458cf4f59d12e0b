"""Tells the numbers that can be added up from those that cannot."""

import re

from meterbook.drafting import words
from meterbook.drafting.profile import FieldProfile, Profile
from meterbook.drafting.times import holds_times

_MOST_WORDS = 3  # such as N/A or Included, in a column of numbers

is_money = words.has("costs? amount spend charges? price fees? usd eur gbp")
_is_measure = words.has(
    "tokens? quantity qty usage units? credits? requests calls messages (bill)?sec(ond)?s? minutes"
    " hours [kmgt]i?b bytes [kmg]?wh characters images pages seats consumption volume"
)
is_person = words.is_one_of("(user|email|member|seat)(_?(id|name|email))?")
_NOT_ADDED = {
    "an id or a code": words.is_one_of(
        "id_.* year month day hour src dst from to caller callee"
        " (.*_)?(ids?|uuid|sid|(?<!of_)code|status|version|zip|port|index|seq|number|phone|sku)"
    ),
    "a rate or a limit": words.has(
        "rate ratio percent(age)? pct avg average unit_(price|cost|amount) (price|cost)_per"
        " multiplier latency response_time first_token ttft temperature limit quota max_tokens"
    ),
    "a running total": words.has("cumulative running_total balance remaining"),
}
# As in $5, 12 GB, 1.2k, 00:01:05, or an object that is written as text.
_HIDES_A_NUMBER = re.compile(
    r"[-(]?(?:[^\w\s]|[A-Z]{3})? ?-?\d+(?:[.,]\d+){0,2} ?(?:[^\W\d]{1,7}|[^\w\s])?"
    r"|\d+(?::\d\d)+|[{\[].*: ?\d.*",
    re.DOTALL,
).fullmatch


def sounds_billable(name: str) -> bool:
    return is_money(name) or _is_measure(name)


def quantities(found: Profile, now: int) -> list[str]:
    return [
        name
        for name, field in found.fields.items()
        if field.numbers and not why_not_added(name, field, now)
    ]


def why_not_added(name: str, field: FieldProfile, now: int) -> str | None:
    """Why no meter should add up a field that has numbers."""
    if holds_times(name, field, now):
        return "a time"
    if is_person(name):
        return "an id or a code"
    if reason := next((reason for reason, says in _NOT_ADDED.items() if says(name)), None):
        return reason
    is_mostly_numbers = field.numbers > field.present // 2
    if len(field.words) > _MOST_WORDS or not (is_mostly_numbers or sounds_billable(name)):
        return "mixed with text"
    return None


def hidden_number(field: FieldProfile) -> str | None:
    """A value with a number in it that no meter can read, if the field is mostly such values."""
    hiding = sorted(filter(_HIDES_A_NUMBER, field.words))
    return hiding[0] if 2 * len(hiding) >= len(field.words) > 0 else None
