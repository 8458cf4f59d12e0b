"""What a line of usage or a fee is called on an invoice."""

import re
from zoneinfo import ZoneInfo

from meterbook.accounts.terms import Slice, Terms
from meterbook.catalog.model import Price
from meterbook.catalog.multipliers import ANY_OTHER, Multiplier
from meterbook.catalog.values import Filter
from meterbook.core.decimals import plain
from meterbook.core.periods import Span, describe
from meterbook.rating.routing import Route, Router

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


def usage_words(terms: Terms, part: Slice, router: Router, route: Route, price: Price) -> str:
    rate, override, span = route.base.rate, router.override(route), part.span
    which = [] if price.description else _listed(price.where)
    if rate:
        which = [rate.description] if rate.description else which
        if rate.start or rate.end:
            own = rate.span(ZoneInfo(terms.timezone))
            span = Span(max(span.start, own.start), min(span.end, own.end))
    if override:
        which += _listed({k: v for k, v in override.where.items() if price.where.get(k) != v})
    which += (words for pair in router.multipliers(route) for words in _of_multiplier(*pair))
    if override and override.discount:
        which.append(f"{plain(override.discount)}% off")
    what = price.description or meter_words(terms, price.meter)
    return dated(f"{what} ({'; '.join(dict.fromkeys(which))})" if which else what, terms, span)


def _of_multiplier(multiplier: Multiplier, choice: str) -> list[str]:
    if multiplier.description:
        return [multiplier.description]
    by = {multiplier.by: ("other" if choice == ANY_OTHER else choice,)} if multiplier.by else {}
    return _listed(multiplier.where | by)


def _listed(where: Filter) -> list[str]:
    return [f"{_spaced(key)}: {', '.join(labels)}" for key, labels in where.items()]
