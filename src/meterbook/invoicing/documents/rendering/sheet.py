"""A document in words, laid out once for the PDF, the HTML file and the pages."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import groupby

from msgspec import Struct

from meterbook.catalog.model import Seller
from meterbook.catalog.price_models import PRICE_MODELS
from meterbook.catalog.price_models.base import PriceModel
from meterbook.core.decimals import ZERO
from meterbook.invoicing.documents.inputs import BillTo
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.rendering.facts import has_a_period, is_payable, local_days
from meterbook.invoicing.documents.rendering.layout import (
    as_money,
    grouped,
    is_after_allowance,
    quantity_of,
    readable,
    volume_of,
)
from meterbook.invoicing.documents.rendering.localization.language import ENGLISH, Language
from meterbook.invoicing.documents.rendering.localization.values import Days
from meterbook.invoicing.documents.rendering.tax_words import (
    legal_words,
    rates_on,
    tax_label,
    vat_id,
)
from meterbook.rating.lines import OTHERS, Line

_MOST_OF_A_BREAKDOWN = 12


class Detail(Struct, frozen=True):
    words: str
    quantity: str = ""
    price: str = ""
    amount: str = ""


class Row(Struct, frozen=True):
    number: int
    description: str
    quantity: str
    price: str
    tax_rate: str
    amount: str
    details: Sequence[Detail]
    has_events: bool


class RowGroup(Struct, frozen=True):
    title: str | None
    subtotal: str  # in words
    rows: Sequence[Row]


class SheetSection(Struct, frozen=True):
    title: str
    corrects: str | None  # the number of the invoice that these lines adjust
    groups: Sequence[RowGroup]


class Party(Struct, frozen=True):
    name: str
    lines: Sequence[str]


class Sheet(Struct, frozen=True, kw_only=True):
    language: str  # of its words, as in de-AT
    labels: Mapping[str, str]  # the words of the templates
    title: str
    number: str
    currency: str
    seller: Party
    buyer: Party
    facts: Sequence[tuple[str, str]]
    sections: Sequence[SheetSection]
    taxed: bool
    sums: Sequence[tuple[str, str]]
    total: tuple[str, str]
    headline: str  # the total, with its currency
    shares: Sequence[tuple[str, str]]  # of the total, by customer
    notes: Sequence[str]
    footer: str


def sheet_of(invoice: Invoice, corrects: Mapping[datetime, str]) -> Sheet:
    """`corrects` has the first invoice of each period that this one adjusts."""
    language, seller, buyer = Language.of(invoice), invoice.seller, invoice.bill_to
    say, show = language.say, language.show
    total = say("Total credit") if invoice.kind == "credit_note" else say("Total")
    return Sheet(
        language=language.tag,
        labels=_labels(language),
        title=_title(invoice, language),
        number=invoice.number or "",
        currency=invoice.currency,
        seller=_party(seller, language),
        buyer=_party(buyer, language),
        facts=_facts(invoice, language),
        sections=list(_sections(invoice, corrects, language)),
        taxed=bool(invoice.taxes),
        sums=_sums(invoice, language),
        total=(total, show(invoice.total)),
        headline=language.formats.money(invoice.total, invoice.currency),
        shares=[
            (say("of which {customer}", customer=share.customer), show(share.total))
            for share in invoice.shares
        ],
        notes=list(dict.fromkeys(filter(None, _notes(invoice, language)))),
        footer=seller.footer or "",
    )


def _labels(language: Language) -> dict[str, str]:
    say = language.say
    return {
        "seller": say("From"),
        "buyer": say("To"),
        "description": say("Description"),
        "quantity": say("Quantity"),
        "price": say("Unit price"),
        "tax": say("Tax"),
        "amount": say("Amount"),
        "at": say("at"),
        "first_billed": say("first billed on"),
        "nothing": say("Nothing was charged."),
        "page": say("Page {page} of {pages}"),
    }


def _title(invoice: Invoice, language: Language) -> str:
    say = language.say
    if not invoice.number:
        return say("Preview")
    if invoice.kind == "credit_note":
        return say("Credit note", "cancellation") if invoice.cancels else say("Credit note")
    return say("Invoice") if invoice.kind == "invoice" else say("Statement")


def _party(party: Seller | BillTo, language: Language) -> Party:
    lines = (party.address or "").splitlines()
    if party.country:
        country = language.country(party.country)
        names = {country.casefold(), ENGLISH.country(party.country).casefold()}
        lines += [] if lines and lines[-1].strip().casefold() in names else [country]
    if party.tax_id and language.tag != "en" and vat_id(party.tax_id):
        lines.append(language.say("Tax ID {id}", "VAT id", id=party.tax_id))
    elif party.tax_id:
        lines.append(language.say("Tax ID {id}", id=party.tax_id))
    return Party(party.name or "", lines)


def _facts(invoice: Invoice, language: Language) -> list[tuple[str, str]]:
    say, show, is_owed = language.say, language.show, is_payable(invoice)
    amends, terms = say("Amends"), invoice.seller.payment_terms
    if invoice.purpose == "write_off":
        amends = say("Writes off") if invoice.total < 0 else say("Reverses the write-off of")
    issued, due = (show(Days(day, day)) for day in (invoice.issue_date, invoice.due_date))
    facts = [
        (say("Invoiced to"), invoice.paid_by),
        (say("Issued"), invoice.number and issued),
        (say("Due"), invoice.number and is_owed and due),
        (say("Period"), has_a_period(invoice) and show(Days(*local_days(invoice)))),
        (say("Time zone"), invoice.timezone.replace("_", " ")),
        (amends, invoice.amends),
        (say("Cancels"), invoice.cancels),
        (say("Replaces"), invoice.replaces),
        (say("Purchase order"), invoice.bill_to.po_number),
        (say("Payment terms"), is_owed and terms and language.reword(terms, "payment_terms")),
    ]
    return [(label, fact) for label, fact in facts if fact]


def _sums(invoice: Invoice, language: Language) -> list[tuple[str, str]]:
    """They add up to the total."""
    say = language.say
    sums = [(tax_label(tax, language), tax.amount) for tax in invoice.taxes]
    sums += [(say("Rounding"), invoice.rounding)] if invoice.rounding else []
    if sums:
        is_net = any(tax.is_included for tax in invoice.taxes)  # unlike the lines above it
        sums.insert(
            0, (say("Subtotal without tax") if is_net else say("Subtotal"), invoice.subtotal)
        )
    return [(label, language.show(amount)) for label, amount in sums]


def _notes(invoice: Invoice, language: Language) -> Iterator[str | None]:
    yield from (legal_words(tax, invoice, language) for tax in invoice.taxes)
    if invoice.total > 0 and not (is_payable(invoice) or invoice.paid_by):
        yield language.say("There is nothing to pay on this document.")
    if invoice.replaces and is_payable(invoice):
        yield language.say(
            "Any payments and credit notes for {number} count toward this invoice.",
            number=invoice.replaces,
        )
    if (iban := invoice.seller.iban) and invoice.number and is_payable(invoice):
        yield language.say(
            "Please pay by bank transfer to IBAN {iban}, with the reference {number}.",
            iban="\xa0".join(iban[n : n + 4] for n in range(0, len(iban), 4)),
            number=invoice.number,
        )
    yield invoice.bill_to.note


def _sections(
    invoice: Invoice, corrects: Mapping[datetime, str], language: Language
) -> Iterator[SheetSection]:
    say = language.say
    numbered = [(n, line) for n, line in enumerate(invoice.lines, 1) if line.is_a_charge]
    for (start, ahead, other), of_period in groupby(
        numbered,
        lambda pair: (pair[1].adjustment_for_period, pair[1].advance_period, pair[1].period),
    ):
        lines = list(of_period)
        groups = [
            RowGroup(
                group.title,
                say("{amount} in all", amount=group.subtotal),
                [row_of(*line, language) for line in group.lines],
            )
            for group in grouped(lines)
        ]
        name = lines[0][1].adjusted_period or ahead or other or invoice.period
        period = language.reword(name, "period")
        if start:
            title = say("Adjustments for {period}", period=period)
            yield SheetSection(title, corrects.get(start), groups)
        else:
            title = say("In advance for {period}", period=period) if ahead else period
            yield SheetSection(title[0].upper() + title[1:], None, groups)


def row_of(number: int, line: Line, language: Language = ENGLISH) -> Row:
    price = None if line.transactions else line.unit_price
    return Row(
        number,
        language.item(line),
        language.reword(quantity_of(line), "quantity"),
        "" if price is None else _price(line, price, language),
        rates_on(line, language),
        language.show(line.amount),
        list(_details(line, language)),
        bool(line.meter),
    )


def _price(line: Line, price: Decimal, language: Language) -> str:
    model = PRICE_MODELS[line.model] if line.model else PriceModel  # a fee has none
    return language.reword(model.price_words(as_money(line, price), line.per), "price")


def _details(line: Line, language: Language) -> Iterator[Detail]:
    say = language.say

    def figure(quantity: Decimal) -> str:
        return language.reword(readable(quantity), "quantity")

    if volume := volume_of(line):
        yield Detail(language.reword(volume, "volume"))
    if line.credits:
        yield Detail(say("In credits"), figure(line.credits))
    if line.included and not line.adjustment_for_period:
        yield Detail(say("Included in the period"), figure(line.included))
    if line.included and is_after_allowance(line):
        yield Detail(say("After the period's allowance of {count}", count=line.included))
    for tier in line.tiers:
        name = (
            say("Top tier") if tier.up_to is None else say("Tier up to {count}", count=tier.up_to)
        )
        flat = f" + {figure(tier.flat)}" if tier.flat else ""
        yield Detail(name, figure(tier.quantity), _price(line, tier.unit_price, language) + flat)
    for share in line.shares if line.meter else ():
        amount = language.show(share.amount)
        yield Detail(share.customer, figure(share.quantity or ZERO), amount=amount)
    if len(line.breakdown) > 1:
        for use in line.breakdown[:_MOST_OF_A_BREAKDOWN]:
            yield Detail(_named(use.dimensions, language), figure(use.quantity))
        if (more := len(line.breakdown) - _MOST_OF_A_BREAKDOWN) > 0:
            yield Detail(say("and {count} more", count=Decimal(more)))


def _named(dimensions: Mapping[str, str | None], language: Language) -> str:
    none, others = language.say("(none)"), language.say("(all others)")
    return ", ".join(
        f"{name}: {others if value == OTHERS else value or none}"
        for name, value in dimensions.items()
    )
