"""How lines are grouped and their quantities shown, in a document and in a terminal alike."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from meterbook.core.decimals import EXACT, PLACES, round_half_up, total, trimmed
from meterbook.core.display import shown
from meterbook.rating.lines import Line

_MOST_PLACES = 6
_SIGNIFICANT_DIGITS = 4

# A line, with its number in its document.
Numbered = tuple[int, Line]


class Group(Struct, frozen=True):
    title: str | None  # None for lines that stand alone
    lines: Sequence[Numbered]

    @property
    def subtotal(self) -> Decimal:
        return total(line.amount for _, line in self.lines)


def grouped(lines: Sequence[Numbered]) -> list[Group]:
    """One period's lines: its fees, then its usage meter by meter, and then the rest."""
    fees = [pair for pair in lines if pair[1].kind == "fee"]
    usage: dict[str | None, list[Numbered]] = {}
    for pair in lines:
        if pair[1].kind == "usage":
            usage.setdefault(pair[1].meter, []).append(pair)
    rest = [pair for pair in lines if pair[1].kind not in ("fee", "usage")]
    by_meter = (
        Group(its[0][1].group if 1 < len(its) < len(lines) else None, its) for its in usage.values()
    )
    return [group for group in (Group(None, fees), *by_meter, Group(None, rest)) if group.lines]


def quantity_of(line: Line) -> str:
    """The exact quantity is in the document's JSON, and in `explain`."""
    if line.transactions:
        return shown(line.transactions.count)
    if line.quantity is None:
        return ""
    if line.kind == "fee" and line.quantity != int(line.quantity):  # its share of a period
        return f"{shown(trimmed(round_half_up(line.quantity.scaleb(2, EXACT), 2)))}%"
    return readable(line.quantity)


def readable(quantity: Decimal) -> str:
    if quantity == round_half_up(quantity, _MOST_PLACES):
        return shown(quantity)
    places = min(max(2, _SIGNIFICANT_DIGITS - 1 - quantity.adjusted()), PLACES)
    rounded = trimmed(round_half_up(quantity, places))
    return shown(rounded) if rounded == quantity else f"about {shown(rounded)}"


def as_money(line: Line, number: Decimal) -> str:
    """With at least as many places as the line's amount has."""
    padded = round_half_up(number, -int(line.amount.as_tuple().exponent))
    return shown(padded if padded == number else number)


def volume_of(line: Line) -> str | None:
    if not (transactions := line.transactions):
        return None
    if not transactions.count:  # as where an adjustment has as many voided as added
        return f"The volume changes by {as_money(line, transactions.volume)}"
    noun = "transaction" if abs(transactions.count) == 1 else "transactions"
    return f"{transactions.count:,} {noun}, with a volume of {as_money(line, transactions.volume)}"


def is_after_allowance(line: Line) -> bool:
    """Whether the allowance keeps an adjustment from being its quantity at its price."""
    if not (line.included and line.adjustment_for_period and line.quantity):
        return False
    if line.tiers:
        return total(tier.quantity for tier in line.tiers) != line.quantity
    whole = Fraction(line.quantity) * Fraction(line.unit_price or 0) / Fraction(line.per or 1)
    minor_unit = Fraction(10) ** int(line.amount.as_tuple().exponent)
    return line.unit_price is None or abs(whole - Fraction(line.amount)) > minor_unit
