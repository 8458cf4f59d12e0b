"""What a document needs to be an e-invoice. The codes are those of the standard's rules."""

from collections.abc import Iterator
from fractions import Fraction

from meterbook.core.decimals import plain
from meterbook.core.display import some
from meterbook.core.money import percent_of
from meterbook.core.tax import rates_of
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.rendering.e_invoice.net_lines import currency_of
from meterbook.invoicing.documents.rendering.e_invoice.vat import breakdown_of
from meterbook.invoicing.documents.rendering.tax_words import EU, vat_id


def problems_with(invoice: Invoice) -> list[str]:
    if not invoice.number or invoice.kind == "statement":
        return [f"it is a {'statement' if invoice.number else 'preview'}, and not an invoice"]
    problems = [*_of_parties(invoice), *_of_lines(invoice), *_of_taxes(invoice)]
    if currency_of(invoice).places > 2:  # BR-DEC
        problems.append(f"{invoice.currency} has more than the two decimal places that it allows")
    return problems or [*_of_codes(invoice)]


def _of_parties(invoice: Invoice) -> Iterator[str]:
    for key in ("name", "country", "tax_id"):  # BR-06, BR-09, BR-CO-26
        if not getattr(invoice.seller, key):
            yield f"the seller has no {key}"
    buyer = invoice.bill_to
    if not buyer.country:  # BR-11
        yield "the customer has no country"
    if any(tax.exemption == "reverse_charge" for tax in invoice.taxes):  # BR-AE-02
        if not buyer.tax_id:
            yield "the customer has no tax_id, which a reverse charge needs"
        elif buyer.country in EU and not vat_id(buyer.tax_id):
            yield (
                "the customer's tax_id is not a VAT id that begins with its country's code,"
                " which a reverse charge needs"
            )


def _of_lines(invoice: Invoice) -> Iterator[str]:
    lines = [(str(n), line) for n, line in enumerate(invoice.lines, 1) if line.is_a_charge]
    if not lines:  # BR-16
        yield "it has no lines"
    if untaxed := [n for n, line in lines if not rates_of(line.tax)]:  # BR-CO-04
        yield f"there is neither a tax rate nor an exemption on {_named(untaxed)}"
    if stacked := [n for n, line in lines if rates_of(line.tax)[1:]]:
        yield f"taxes are stacked on {_named(stacked)}, and the standard has one rate for a line"


def _named(lines: list[str]) -> str:
    return f"line{'s' * (len(lines) > 1)} {some(lines)}"


def _of_taxes(invoice: Invoice) -> Iterator[str]:
    breakdown = breakdown_of(invoice)
    if breakdown[1:] and any(entry.vat.category == "O" for entry in breakdown):  # BR-O-11
        yield "a supply outside the scope of tax cannot be on one document with any other"
    for entry in breakdown:
        exact = percent_of(entry.taxable, entry.vat.percent)
        if abs(Fraction(entry.amount) - exact) >= 1:  # BR-S-09
            yield (
                f"its tax of {plain(entry.amount)} gives back earlier rounding, and is too far from"
                f" {plain(entry.vat.percent)}% of {plain(entry.taxable)}"
            )


def _of_codes(invoice: Invoice) -> Iterator[str]:
    from meterbook.invoicing.documents.rendering.e_invoice import schema  # slow to import

    if not schema.has_currency(invoice.currency):
        yield f"its list of currencies lacks {invoice.currency}"
    for country in dict.fromkeys([invoice.seller.country, invoice.bill_to.country]):
        if not schema.has_country(schema.country_code(country)):
            yield f"its list of countries lacks {country}"
