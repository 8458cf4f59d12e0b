"""A document's lines as EN 16931 has them: without tax, and with no negative price."""

from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.money import Currency
from meterbook.core.tax import apportioned, included_in, rates_of
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.rating.lines import Line

_ONE = Decimal(1)


class NetLine(Struct, frozen=True):
    """`quantity` times `price`, divided by `per`, rounds to `amount`."""

    number: int
    line: Line
    amount: Decimal
    quantity: Decimal
    price: Decimal
    per: Decimal = _ONE
    is_lump_sum: bool = False


def as_stated(invoice: Invoice, number: Decimal) -> Decimal:
    """A credit note states what it credits as a positive amount."""
    return minus(ZERO, number) if invoice.kind == "credit_note" else total([number])


def currency_of(invoice: Invoice) -> Currency:
    """With the places that it had when the document was issued."""
    return Currency(invoice.currency, -int(invoice.total.as_tuple().exponent))


def net_lines(invoice: Invoice) -> Iterator[NetLine]:
    currency = currency_of(invoice)
    lines = {number: line for number, line in enumerate(invoice.lines, 1) if line.is_a_charge}
    included = _included_tax(invoice, lines)
    for number, line in lines.items():
        amount = as_stated(invoice, minus(line.amount, included[number]))
        count = Decimal(line.transactions.count) if line.transactions else line.quantity
        quantity = as_stated(invoice, count or ZERO)
        price, per = line.unit_price, line.per or _ONE
        if not quantity or (amount and (amount < 0) != (quantity < 0)):
            # As where more usage reaches a cheaper tier, and so lowers the charge.
            sign = Decimal(-1 if amount < 0 else 1)
            yield NetLine(number, line, amount, sign, amount.copy_abs(), is_lump_sum=True)
        elif (
            price is not None
            and price >= 0
            and currency.round(Fraction(quantity) * Fraction(price) / Fraction(per)) == amount
        ):
            yield NetLine(number, line, amount, quantity, price, per)
        else:
            # With tiers, an allowance or included tax, only the whole quantity has an exact price.
            yield NetLine(number, line, amount, quantity, amount.copy_abs(), quantity.copy_abs())


def _included_tax(invoice: Invoice, lines: dict[int, Line]) -> dict[int, Decimal]:
    """By line. The lines of each rate add up to what the document says of it."""
    taxed = {number: (line.amount, line.tax) for number, line in lines.items()}
    by_rate = apportioned(currency_of(invoice), taxed)
    included = {number: included_in(by_rate[number]) for number in lines}
    for tax in (tax for tax in invoice.taxes if tax.is_included):
        # A last credit gives back all the tax that was left, which rounding may not come to.
        bearing = [number for number, line in lines.items() if tax.rate in rates_of(line.tax)]
        rest = minus(tax.amount, total(by_rate[number][tax.rate] for number in bearing))
        largest = max(bearing, key=lambda number: lines[number].amount.copy_abs())
        included[largest] = total([included[largest], rest])
    return included
