"""What a document says of its taxes and tax ids."""

import re

from meterbook.core.tax import LEGAL_WORDS, rates_of
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.rendering.localization.language import Language
from meterbook.invoicing.documents.rendering.localization.values import Percent
from meterbook.invoicing.documents.tax import TaxAmount
from meterbook.rating.lines import Line

EU = frozenset(
    re.findall(
        "[A-Z]+", "AT BE BG CY CZ DE DK EE ES FI FR GR HR HU IE IT LT LU LV MT NL PL PT RO SE SI SK"
    )
)


def rates_on(line: Line, language: Language) -> str:
    return " + ".join(language.formats.percent(rate.percent) for rate in rates_of(line.tax))


def tax_label(tax: TaxAmount, language: Language) -> str:
    say, amount = language.say, tax.taxable
    name, percent = tax.description or say("Tax"), Percent(tax.percent)
    match tax.exemption:
        case "reverse_charge":
            return say("{tax} on {amount}: reverse charge", tax=name, amount=amount)
        case "exempt":
            return say("{tax} on {amount}: exempt", tax=name, amount=amount)
        case "outside_scope":
            return say("{tax} on {amount}: outside its scope", tax=name, amount=amount)
    if tax.is_included:
        return say(
            "{tax} at {percent}, included, on {amount}", tax=name, percent=percent, amount=amount
        )
    return say("{tax} at {percent} on {amount}", tax=name, percent=percent, amount=amount)


def legal_words(tax: TaxAmount, invoice: Invoice, language: Language) -> str | None:
    if tax.note or not tax.exemption:
        return tax.note
    if tax.exemption == "reverse_charge" and _is_between_member_states(invoice):
        return language.say(
            "Reverse charge: the customer is liable for the VAT, under Article 196 of"
            " Directive 2006/112/EC."
        )
    return language.say(LEGAL_WORDS[tax.exemption])


def _is_between_member_states(invoice: Invoice) -> bool:
    """Article 196 covers neither a supply within one state nor a customer outside the EU."""
    seller, buyer = invoice.seller.country, invoice.bill_to.country
    return seller in EU and buyer != seller and (buyer is None or buyer in EU)


def vat_id(tax_id: str | None) -> str | None:
    """Without its spaces, if it is a VAT id that begins with its country's code."""
    from stdnum import vatin  # slow to import

    compact = re.sub(r"[\s.-]", "", tax_id or "").upper()
    is_one = re.match("(?!EU)[A-Z]{2}", compact) and vatin.is_valid(compact)
    return compact if is_one else None
