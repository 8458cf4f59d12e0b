"""Numbers and dates as documents with no locale write them."""

import re
from decimal import Decimal

from meterbook.core.display import day, shown
from meterbook.invoicing.documents.rendering.localization.values import Days


class Formats:
    def number(self, number: Decimal) -> str:
        """With all of its places, and no more."""
        return shown(number)

    def percent(self, percent: Decimal) -> str:
        return f"{shown(percent)}%"

    def money(self, amount: Decimal, currency: str) -> str:
        return f"{currency} {shown(amount)}"

    def days(self, days: Days) -> str:
        if days.first == days.last:
            return day(days.first)
        both = f"{day(days.first)} to {day(days.last)}"
        return re.sub(r"^(\d+) (.+) to (\d+) \2$", r"\1 to \3 \2", both)  # the month once
