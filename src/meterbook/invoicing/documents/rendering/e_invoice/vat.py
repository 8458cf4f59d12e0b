"""A document's taxes as EN 16931 has them: one entry for each category and rate of VAT."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from meterbook.core.decimals import total
from meterbook.core.tax import Exemption, TaxRate
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.tax import TaxAmount

# From the code list UNTDID 5305.
Category = Literal["S", "Z", "E", "AE", "O"]

_OF_EXEMPTION: dict[Exemption, Category] = {
    "exempt": "E",
    "reverse_charge": "AE",
    "outside_scope": "O",
}


class Vat(Struct, frozen=True):
    category: Category
    percent: Decimal

    @classmethod
    def of(cls, rate: TaxRate) -> "Vat":
        taxed: Category = "S" if rate.percent else "Z"
        return cls(_OF_EXEMPTION[rate.exemption] if rate.exemption else taxed, rate.percent)


class VatBreakdown(Struct, frozen=True):
    vat: Vat
    taxes: Sequence[TaxAmount]  # several, where rates differ only in name or in being included

    @property
    def taxable(self) -> Decimal:
        return total(tax.taxable for tax in self.taxes)

    @property
    def amount(self) -> Decimal:
        return total(tax.amount for tax in self.taxes)


def breakdown_of(invoice: Invoice) -> list[VatBreakdown]:
    alike = defaultdict(list)
    for tax in invoice.taxes:
        alike[Vat.of(tax)].append(tax)
    return [VatBreakdown(vat, taxes) for vat, taxes in alike.items()]
