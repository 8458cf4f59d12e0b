"""A document's tax, rounded once for each rate."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from msgspec.structs import asdict

from meterbook.core.decimals import ZERO, minus, negated, plain, summed, total
from meterbook.core.tax import (
    ByRate,
    Tax,
    TaxRate,
    TaxTreatment,
    apportioned,
    included_in,
    rates_of,
)
from meterbook.invoicing.documents.inputs import InvoiceInputs
from meterbook.rating.lines import ChildShare, Line, LineRef, total_of
from meterbook.rating.shares import following


class TaxAmount(TaxRate, frozen=True, kw_only=True, omit_defaults=False):
    """What one rate comes to on a document."""

    taxable: Decimal  # without any tax that the lines include
    amount: Decimal
    shares: tuple[ChildShare, ...] = ()

    @property
    def rate(self) -> TaxRate:
        return TaxRate(*(getattr(self, name) for name in TaxRate.__struct_fields__))

    @property
    def has_a_line(self) -> bool:
        return bool(self.percent) and not self.is_included

    @property
    def words(self) -> str:
        included = ", included," * self.is_included
        return (
            f"{self.description or 'Tax'} at {plain(self.percent)}%{included} on {self.taxable:,f}"
        )


def taxes_on(lines: Sequence[Line], inputs: InvoiceInputs) -> list[TaxAmount]:
    currency, taxed = inputs.heading.currency, _by_tax(lines)
    amounts = {tax: total_of(its) for tax, its in taxed.items()}
    fixed, rest = defaultdict[Tax, ByRate](dict), dict(amounts)
    for its in (its for its in inputs.all_fixed_tax.values() if its.tax in taxed):
        is_reversed = bool(inputs.cancels)
        rest[its.tax] = total(
            [rest[its.tax], its.amount if is_reversed else minus(ZERO, its.amount)]
        )
        fixed[its.tax] = summed(
            fixed[its.tax], negated(its.by_rate) if is_reversed else its.by_rate
        )
    rounded = apportioned(currency, {tax: (amount, tax) for tax, amount in rest.items()})
    by_tax = {tax: summed(rounded[tax], fixed[tax]) for tax in taxed}
    found = []
    for rate, amount in summed(*by_tax.values()).items():
        bearing = [tax for tax in taxed if rate in by_tax[tax]]
        taxable = currency.total(minus(amounts[tax], included_in(by_tax[tax])) for tax in bearing)
        amount = currency.round(amount)
        shares = following(currency, amount, [line for tax in bearing for line in taxed[tax]])
        found.append(TaxAmount(**asdict(rate), taxable=taxable, amount=amount, shares=shares))
    return found


def _by_tax(lines: Iterable[Line]) -> Mapping[Tax, list[Line]]:
    taxed = defaultdict(list)
    for line in lines:
        if line.tax_rate is not None:
            taxed[line.tax].append(line)
    return taxed


def tax_lines(taxes: Iterable[TaxAmount]) -> Iterator[Line]:
    """For those that are added to the other lines."""
    for place, tax in enumerate(tax for tax in taxes if tax.has_a_line):
        rate = tax.rate
        yield Line(
            kind="tax",
            description=tax.words,
            amount=tax.amount,
            shares=tax.shares,
            ref=LineRef("tax", number=place).text,
        ).with_tax(TaxTreatment((rate,)) if rate.name else rate.percent)


def taxes_in_format_0001(lines: Sequence[Line]) -> Iterator[TaxAmount]:
    """Such a document has only bare percentages, and says nothing of them beside its lines."""
    for rate, its in _by_tax(lines).items():
        taxable = total_of(line for line in its if line.kind != "tax")
        amount = total((line.amount for line in its if line.kind == "tax"), minus(taxable, taxable))
        yield TaxAmount(**asdict(rates_of(rate)[0]), taxable=taxable, amount=amount)
