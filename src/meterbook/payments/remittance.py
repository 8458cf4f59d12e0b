"""Finds the numbers of invoices in what a payer wrote. It would rather miss one than invent one."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from msgspec import Struct

from meterbook.core import names
from meterbook.core.errors import quoted

_GAP = r"[\s\-\u2010-\u2015_./#:]{0,4}"
_NO = rf"(?:(?:number|nummer|numéro|número|num|no|nr|n°|n){_GAP})?"
_WORD = rf"(?:invoices?|rechnung(?:en|s)?|rg|factures?|facturas?|fra){_GAP}{_NO}"
_START = r"(?<![^\W_])"
_AFTER_THE_WORD = re.compile(rf"{_START}{_WORD}([0-9]{{1,18}})(?![0-9])").finditer
_RUNS_ON = re.compile(r"[^\W_]|[-/.,:][0-9]|\s?[%€$£]").match
_MONTH = re.compile(
    r"\.?\s+(?:jan|ene|f[eé][bv]|m[aä]r|a[pvb]r|ma[yi]|ju[nil]|a[ugo][gûo]|sep|o[ck]t|nov|d[eéi][czs])"
).match
_REST = re.compile(r" ([0-9]+)").match
_AND = r"\s*(?:[,;/+&-]|and|und|et|y|u\.)?\s*"
_NEXT = re.compile(rf"{_AND}([0-9]+)(?![^\W_]|[.,][0-9]{{1,2}}(?![0-9]))").match
_THROUGH = re.compile(r"\s*(?:to|through|thru|bis|à|au|a|al|hasta|\.{2,3})\s*").match
_SURE_WIDTH = 4  # fewer digits with no letters before them could be anything


class Series(Struct, frozen=True):
    prefix: str
    width: int  # the digits that its last number has
    last: int
    is_of_invoices: bool = True  # a credit note's number may have an invoice's inside it


class Mention(Struct, frozen=True):
    written: str
    readings: Sequence[tuple[str, int]]  # each a prefix and a serial
    # A doubtful one is never paid. It gives a hint, and it keeps a surplus from being booked.
    is_sure: bool = True
    problem: str | None = None
    may_be_cut: bool = False  # a bank has room for only so many characters


class _Found(Struct, frozen=True):
    start: int
    end: int
    series: Series
    digits: str
    is_sure: bool


class RemittanceReader:
    def __init__(self, every: Sequence[Series]) -> None:
        self._series = [series for series in every if series.is_of_invoices]
        self._patterns: Mapping[Series, re.Pattern[str]] = {
            series: _pattern(series.prefix) for series in every if _parts(series.prefix)
        }

    def mentions(self, written: str, year: int, only_numbers: bool = False) -> list[Mention]:
        """`year` is the payment's. With `only_numbers`, the text is from a column of invoices."""
        text = " ".join(names.folded(written).split())
        if only_numbers and re.fullmatch(r"#?[0-9]{1,18}(?:[ ,;+&]+#?[0-9]{1,18})*", text):
            return [
                Mention(digits, self._readings_of(digits)) for digits in re.findall("[0-9]+", text)
            ]
        found = sorted(
            self._found(text, year, only_numbers),
            key=lambda its: (its.start, not its.is_sure, -its.end),
        )
        mentions, reached = list[Mention](), 0
        for start, rivals in groupby(found, key=lambda its: its.start):
            first, *others = rivals
            if start < reached:
                continue
            if not first.series.is_of_invoices:
                reached = first.end
                continue
            alike = [its for its in others if (its.end, its.is_sure) == (first.end, first.is_sure)]
            mentions.append(_mention(text, [first, *alike]))
            reached = first.end if first.is_sure else start
            while first.is_sure and (more := _NEXT(text, reached)):
                # As in "INV-000041, 000042". A short one could as well be an amount or a date.
                is_sure = _is_whole(more[1], first.series) and more[1].startswith("0")
                is_sure = is_sure and "-" not in more[0]
                if any(its.start == more.start(1) and its.is_sure for its in found):
                    break
                reading = first.series.prefix, int(more[1][:18])
                mentions.append(Mention(more[1], [reading], is_sure))
                reached = more.end()
        return mentions

    def _readings_of(self, digits: str) -> list[tuple[str, int]]:
        """As a serial alone, or as a whole number whose prefix is digits too."""
        whole = [
            (series.prefix, int(digits.removeprefix(series.prefix)))
            for series in self._series
            if re.fullmatch(f"{re.escape(series.prefix)}[0-9]+", digits)
        ]
        return [*whole, *((series.prefix, int(digits)) for series in self._series)]

    def _found(self, text: str, year: int, only_numbers: bool) -> Iterator[_Found]:
        for series, pattern in self._patterns.items():
            for match in pattern.finditer(text):
                yield _with_prefix(text, series, match, year, only_numbers)
        for match in _AFTER_THE_WORD(text):
            for series in self._series:
                is_sure = _is_whole(match[1], series) or not _parts(series.prefix)
                is_sure = is_sure and not _RUNS_ON(text, match.end())
                # Its prefix, such as 2026-, may be what follows the word.
                if not any(its.match(text, match.start(1)) for its in self._patterns.values()):
                    yield _Found(match.start(1), match.end(), series, match[1], is_sure)
        for series in self._series:
            if not _parts(series.prefix) and text.strip("#").isdecimal() and len(text) <= 18:
                digits = text.strip("#")
                yield _Found(0, len(text), series, digits, _is_whole(digits, series))


def _parts(prefix: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", names.folded(prefix))


def _pattern(prefix: str) -> re.Pattern[str]:
    parts = [" ?".join(part) if part.isalpha() else part for part in _parts(prefix)]
    return re.compile(rf"{_GAP.join(parts)}(?P<gap>{_GAP}{_NO})(?P<digits>[0-9]{{1,18}})(?![0-9])")


def _is_whole(digits: str, series: Series) -> bool:
    return len(digits) == series.width >= _SURE_WIDTH


def _with_prefix(
    text: str, series: Series, match: re.Match[str], year: int, only_numbers: bool
) -> _Found:
    start, end, digits = match.start(), match.end(), match["digits"]
    # A bank breaks its lines anywhere, and a person writes 000 042.
    while digits.startswith("0") and (rest := _REST(text, end)):
        if len(digits + rest[1]) > series.width:
            break
        digits, end = digits + rest[1], rest.end()
    is_broken = end != match.end() and len(digits) != series.width
    before, is_whole = text[max(start - 30, 0) : start], _is_whole(digits, series)
    follows_the_word = bool(re.search(rf"{_START}{_WORD}$", before))
    follows_the_word = follows_the_word or (only_numbers and before[-1:] in " ,;+&")
    is_sure = not is_broken and (follows_the_word or not before[-1:].isalnum())
    if runs_on := _RUNS_ON(text, end):
        # After all its digits, a comma or a slash starts the next thing.
        is_sure = is_sure and (is_whole and not runs_on[0].isalnum() and runs_on[0][0] != "-")
    if not any(part.isalpha() for part in _parts(series.prefix)):
        is_apart = bool(match["gap"]) or series.prefix[-1].isdecimal()
        is_sure = is_sure and (follows_the_word or (is_whole and is_apart and not runs_on))
        is_sure = is_sure and (follows_the_word or not re.search(r"[0-9][-/.,]$|\w-$", before))
    elif not digits.startswith("0") and match["gap"].strip() in ("", ".") and not is_whole:
        is_a_day = int(digits) <= 31 and _MONTH(text, end)
        is_sure = is_sure and not (is_a_day or int(digits) in (year - 1, year))
    return _Found(start, end, series, digits, is_sure)


def _mention(text: str, rivals: Sequence[_Found]) -> Mention:
    first, problem = rivals[0], None
    written, series = text[first.start : first.end].upper(), first.series
    is_short = first.end == len(text) and len(first.digits) < series.width
    may_be_cut = is_short and 0 < int(first.digits.ljust(series.width, "0")) <= series.last
    if (through := _THROUGH(text, first.end)) and through.end() > first.end + 1:
        rest = text[through.end() :]
        if _pattern(series.prefix).match(rest) or re.match("0[0-9]{3}", rest):
            problem = f"it names a range of invoices, from {quoted(written)}"
    readings = [(its.series.prefix, int(its.digits)) for its in rivals if its.series.is_of_invoices]
    return Mention(written, readings, first.is_sure, problem, may_be_cut)
