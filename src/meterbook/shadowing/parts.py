"""A document in parts, since billers differ in which invoice a period's charges go on."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import summed, total
from meterbook.core.money import Currency
from meterbook.core.tax import apportioned
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.rating.lines import Line, total_of

# A customer, a currency's code, and the start of a period.
Key = tuple[str, str, datetime]


class Part(Struct, frozen=True):
    """The lines of one document that are for one period, and what they come to with tax."""

    # The last three are whole documents: a first fee in advance, seats or spend that are invoiced
    # within a period, and one that is for no period.
    kind: Literal["own", "adjustment", "advance", "opening", "within", "other"]
    period: Key
    lines: Sequence[Line]
    total: Decimal
    billed_at: datetime  # the start of the period of the invoice that it is on
    document: Invoice | None = None  # None if nothing previews it
    is_billed_again: bool = False  # the other biller's fee for a period that we go on to invoice

    @classmethod
    def of(cls, kind: Any, terms: Terms, taxed: Sequence[Line]) -> "Part":
        return cls(kind, key_of(terms), taxed, with_tax(terms.currency, taxed), terms.period.start)

    @property
    def customer(self) -> str:
        return self.period[0]

    @property
    def billed_with(self) -> Key:
        return *self.period[:2], self.billed_at


def key_of(terms: Terms) -> Key:
    return terms.customer, terms.currency.code, terms.period.start


def sum_of(parts: Iterable[Part]) -> Decimal:
    return total(part.total for part in parts)


def tax_added(currency: Currency, lines: Iterable[Line]) -> Decimal:
    by_tax = summed(*({line.tax: line.amount} for line in lines if line.tax_rate is not None))
    rounded = apportioned(currency, {tax: (amount, tax) for tax, amount in by_tax.items()})
    rates = summed(*rounded.values()).items()
    return currency.total(amount for its, amount in rates if not its.is_included)


def with_tax(currency: Currency, lines: Sequence[Line]) -> Decimal:
    return currency.total([total_of(lines), tax_added(currency, lines)])
