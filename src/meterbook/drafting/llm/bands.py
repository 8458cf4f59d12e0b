"""The bands of context size and of UTC hours that prices go by, and the formulas that give them."""

import re
from collections.abc import Mapping, Sequence
from datetime import time
from functools import cached_property
from itertools import pairwise

from msgspec import Struct

from meterbook.core.formula_parser import parse_dimension

_DAY = 24 * 60
_NO_LIMIT = 10**18


class Bands(Struct, frozen=True, dict=True):
    thresholds: tuple[int, ...]  # a request with more input tokens than one is in the next band
    times: tuple[time, ...]  # in UTC; each begins a band
    timed_providers: tuple[str, ...]  # the others have no hours, which would only split their usage

    @classmethod
    def derived_by(cls, derive: Mapping[str, str]) -> "Bands | None":
        """None unless these are the formulas that `formulas` writes."""
        context, hours = derive.get("context", '""'), derive.get("hours", '""')
        clocks = re.findall(r'<\s*"((?:[01][0-9]|2[0-3]):[0-5][0-9])"', hours)
        bands = cls(
            tuple(sorted({int(count) for count in re.findall(r"<=\s*([0-9]+)", context)})),
            tuple(sorted(set(map(time.fromisoformat, clocks)))),
            tuple(re.findall(r'==\s*"([^"]+)"', hours)),
        )
        trees = map(parse_dimension, (context, hours))
        return bands if [*trees] == [*map(parse_dimension, bands.formulas())] else None

    @cached_property
    def contexts(self) -> dict[str, range]:
        """By label, the input tokens of a request."""
        starts = [0, *(threshold + 1 for threshold in self.thresholds), _NO_LIMIT]
        return {_context_label(span): span for span in (range(*ends) for ends in pairwise(starts))}

    def hours(self, provider: str) -> dict[str, range]:
        """By label, the minutes of the day."""
        if provider not in self.timed_providers:
            return {"": range(_DAY)}
        starts = [0, *map(minute_of, self.times), _DAY]
        return {f"{_clock(a)} to {_clock(b)} UTC": range(a, b) for a, b in pairwise(starts)}

    def formulas(self) -> tuple[str, str]:
        """For the dimensions `context` and `hours`."""
        context = _first([f"input_tokens <= {n}" for n in self.thresholds], [*self.contexts])
        if not self.timed_providers:
            return context, '""'
        tests = [f'time("UTC") < "{start:%H:%M}"' for start in self.times]
        hours = _first(tests, [*self.hours(self.timed_providers[0])])
        return context, f'if({provider_is(self.timed_providers)},\n{hours},\n  "")'


def minute_of(clock: time) -> int:
    return 60 * clock.hour + clock.minute


def provider_is(spellings: Sequence[str]) -> str:
    return " or ".join(f'lower(provider) == "{spelling}"' for spelling in spellings)


def _first(tests: Sequence[str], labels: Sequence[str]) -> str:
    """A formula for the label of the first test that holds, or else for the last label."""
    choices = (f'  if({test}, "{label}",\n' for test, label in zip(tests, labels, strict=False))
    return f'{"".join(choices)}  "{labels[-1]}"{")" * len(tests)}'


def _clock(minute: int) -> str:
    return f"{minute // 60:02}:{minute % 60:02}"


def _context_label(tokens: range) -> str:
    if tokens.stop == _NO_LIMIT:
        return f"over {tokens.start - 1:,} tokens" if tokens.start else ""
    if len(tokens) == 1:
        return f"{tokens.start:,} tokens"
    return f"{f'{tokens.start:,}' if tokens.start else 'up'} to {tokens[-1]:,} tokens"
