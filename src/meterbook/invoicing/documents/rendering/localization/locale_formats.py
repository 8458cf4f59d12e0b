"""Numbers and dates as a locale writes them, from Babel's copy of the Unicode CLDR."""

import re
import unicodedata
from copy import copy
from datetime import datetime, time
from decimal import Context, Decimal, Inexact, localcontext

from babel import Locale, dates
from babel.numbers import NumberPattern, get_currency_symbol

from meterbook.core.decimals import EXACT
from meterbook.invoicing.documents.rendering.localization.formats import Formats
from meterbook.invoicing.documents.rendering.localization.values import Days

_SKELETONS = {"month": "yMMMM", "quarter": "yQQQ", "year": "y"}
# The built-in font has these. Any other sign gives way to the currency's code.
_is_common_symbol = re.compile(r"[ -~\xa0€£¥]+").fullmatch


class LocaleFormats(Formats):
    def __init__(self, locale: Locale) -> None:
        self._locale = locale

    def number(self, number: Decimal) -> str:
        return self._apply(self._locale.decimal_formats[None], number, _places(number))

    def percent(self, percent: Decimal) -> str:
        pattern = self._locale.percent_formats[None]
        return self._apply(pattern, percent.scaleb(-pattern.scale, EXACT), _places(percent))

    def money(self, amount: Decimal, currency: str) -> str:
        """With the document's places: CLDR has fewer than ISO 4217 for some currencies."""
        symbol = get_currency_symbol(currency, self._locale)
        symbol = symbol if _is_common_symbol(symbol) else currency
        pattern = copy(self._locale.currency_formats["standard"])
        if symbol[-1].isalpha():
            pattern.prefix = _each(pattern.prefix, "¤$", "¤\xa0")
        pattern.prefix = _each(pattern.prefix, "¤", symbol)
        pattern.suffix = _each(pattern.suffix, "¤", symbol)
        return self._apply(pattern, amount, _places(amount))

    def days(self, days: Days) -> str:
        locale, first = self._locale, datetime.combine(days.first, time())
        if days.named_as == "month_name":
            text = dates.format_date(first, "LLLL", locale)
        elif days.named_as != "days":
            text = dates.format_skeleton(_SKELETONS[days.named_as], first, locale=locale)
        elif days.first == days.last:
            text = dates.format_date(first, "long", locale)
        else:
            text = dates.format_interval(days.first, days.last, "yMMMd", locale=locale)
        return _visible(text)

    def _apply(self, pattern: NumberPattern, number: Decimal, places: int) -> str:
        exact = copy(pattern)
        exact.frac_prec = (places, places)
        # Babel computes in the caller's decimal context, which could round.
        digits = len(f"{number:f}") + places + pattern.scale
        with localcontext(Context(prec=digits, traps=[Inexact])):
            return _visible(exact.apply(number, self._locale))


def _places(number: Decimal) -> int:
    return max(0, -int(number.as_tuple().exponent))


def _each(affixes: tuple[str, str], old: str, new: str) -> tuple[str, str]:
    """In that of a positive number, and in that of a negative one."""
    return re.sub(old, new, affixes[0]), re.sub(old, new, affixes[1])


def _visible(text: str) -> str:
    """Without marks of direction, since every document runs from left to right."""
    return "".join(character for character in text if unicodedata.category(character) != "Cf")
