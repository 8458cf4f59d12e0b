"""What a line of usage or a fee is called on an invoice."""

import re
from zoneinfo import ZoneInfo

from meterbook.accounts.terms import Slice, Terms
from meterbook.catalog.values import Filter
from meterbook.core.periods import Span, describe

_EVERY = {
    "hour": "Hourly",
    "day": "Daily",
    "week": "Weekly",
    "month": "Monthly",
    "quarter": "Quarterly",
    "year": "Yearly",
}


def dated(words: str, terms: Terms, span: Span) -> str:
    if span == terms.whole_period:
        return words
    return f"{words}, {describe(span, ZoneInfo(terms.timezone))}"


def fee_words(terms: Terms, part: Slice) -> str:
    return dated(part.plan.description or f"{_EVERY[part.plan.interval]} fee", terms, part.span)


def meter_words(terms: Terms, name: str) -> str:
    """With no description, `input_tokens` is called "Input tokens"."""
    words = _spaced(name)
    return terms.meters[name].description or words[:1].upper() + words[1:]


def _spaced(name: str) -> str:
    return re.sub(r"[-_.`\s]+", " ", name).strip() or name


def filter_words(where: Filter) -> list[str]:
    return [f"{_spaced(key)}: {', '.join(map(_label, labels))}" for key, labels in where.items()]


def _label(value: str) -> str:
    return f"{value[:-1]}…" if value.endswith("*") else value
