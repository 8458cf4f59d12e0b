"""The tax that an amount bears, and its arithmetic."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core.decimals import minus, total
from meterbook.core.money import Currency

K = TypeVar("K")

Exemption = Literal["reverse_charge", "exempt", "outside_scope"]

# What a document says where its rate has no `note` of its own.
LEGAL_WORDS: dict[Exemption, str] = {
    "reverse_charge": "Reverse charge: the customer is liable for the tax.",
    "exempt": "This supply is exempt from tax.",
    "outside_scope": "This supply is outside the scope of tax in the seller's country.",
}


class TaxRate(Struct, frozen=True, omit_defaults=True):
    """One tax, as it stood on the day of a supply."""

    percent: Decimal
    name: str | None = None  # in the catalog, or at a tax service; None for a bare percentage
    description: str | None = None  # what documents call it, such as "VAT"
    exemption: Exemption | None = None
    note: str | None = None  # the words that the law requires on a document
    is_included: bool = False  # in the amounts that bear it


class TaxTreatment(Struct, frozen=True, omit_defaults=True):
    """All the taxes on one kind of supply. None of them is charged on another."""

    rates: tuple[TaxRate, ...] = ()
    category: str | None = None  # None is the standard one


# A bare percentage is added to the amount, and is of the standard category.
Tax = Decimal | TaxTreatment | None
ByRate = dict[TaxRate, Decimal]


def rates_of(tax: Tax) -> tuple[TaxRate, ...]:
    if isinstance(tax, TaxTreatment):
        return tax.rates
    return () if tax is None else (TaxRate(tax),)


def category_of(tax: Tax) -> str | None:
    return tax.category if isinstance(tax, TaxTreatment) else None


def is_included(tax: Tax) -> bool:
    return any(rate.is_included for rate in rates_of(tax))


def percent_in_all(tax: Tax) -> Decimal | None:
    if not isinstance(tax, TaxTreatment):
        return tax
    return total(rate.percent for rate in tax.rates) if tax.rates else None


def as_added(tax: Tax) -> Tax:
    """The same rates, for an amount that does not include them."""
    if not isinstance(tax, TaxTreatment):
        return tax
    return replace(tax, rates=tuple(replace(rate, is_included=False) for rate in tax.rates))


def exact_tax(amount: Decimal, tax: Tax) -> dict[TaxRate, Fraction]:
    rates = rates_of(tax)
    whole = 100 + sum(Fraction(rate.percent) for rate in rates if rate.is_included)
    return {rate: Fraction(amount) * Fraction(rate.percent) / whole for rate in rates}


def apportioned(currency: Currency, taxed: Mapping[K, tuple[Decimal, Tax]]) -> dict[K, ByRate]:
    """Each rate is rounded once in all, so an amount has what it adds to those before it."""
    so_far, found = defaultdict[TaxRate, Fraction](Fraction), dict[K, ByRate]()
    for key, (amount, tax) in taxed.items():
        found[key] = {}
        for rate, exact in exact_tax(amount, tax).items():
            before = currency.round(so_far[rate])
            so_far[rate] += exact
            found[key][rate] = minus(currency.round(so_far[rate]), before)
    return found


def tax_on(currency: Currency, amount: Decimal, tax: Tax) -> ByRate:
    return {rate: currency.round(exact) for rate, exact in exact_tax(amount, tax).items()}


def included_in(by_rate: ByRate) -> Decimal:
    return total(amount for rate, amount in by_rate.items() if rate.is_included)
