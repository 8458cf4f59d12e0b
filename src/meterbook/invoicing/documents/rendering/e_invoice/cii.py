"""A document as a Cross Industry Invoice, in the profile EN 16931. The schema fixes the order."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from xml.etree.ElementTree import Element, indent, tostring

from meterbook.core.decimals import ZERO, total
from meterbook.core.tax import rates_of
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.rendering.e_invoice import parties, schema
from meterbook.invoicing.documents.rendering.e_invoice.elements import day, field, group, period
from meterbook.invoicing.documents.rendering.e_invoice.net_lines import (
    NetLine,
    as_stated,
    net_lines,
)
from meterbook.invoicing.documents.rendering.e_invoice.vat import Vat, VatBreakdown, breakdown_of
from meterbook.invoicing.documents.rendering.facts import has_a_period, is_payable, local_days
from meterbook.invoicing.documents.rendering.localization.language import Language
from meterbook.invoicing.documents.rendering.localization.reading import days_of
from meterbook.invoicing.documents.rendering.tax_words import legal_words

_STANDARD = "urn:un:unece:uncefact:data:standard"
_NAMESPACES = {
    "xmlns:rsm": f"{_STANDARD}:CrossIndustryInvoice:100",
    "xmlns:ram": f"{_STANDARD}:ReusableAggregateBusinessInformationEntity:100",
    "xmlns:udt": f"{_STANDARD}:UnqualifiedDataType:100",
}
_PROFILE = "urn:cen.eu:en16931:2017"
_INVOICE, _CREDIT_NOTE = "380", "381"  # UNTDID 1001
_CREDIT_TRANSFER = "30"  # UNTDID 4461
_UNIT, _LUMP_SUM = "C62", "LS"  # UN/ECE Recommendation 20
_REASON_CODES = {"AE": "VATEX-EU-AE", "O": "VATEX-EU-O"}


def to_xml(invoice: Invoice, corrects: Iterable[str]) -> bytes:
    """For a document that meets the `requirements`. It `corrects` those other invoices."""
    root = Element("rsm:CrossIndustryInvoice", _NAMESPACES)
    root.extend(part for part in _Writer(invoice).parts(corrects) if part is not None)
    indent(root)
    xml = f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'.encode()
    schema.check(xml, invoice.number)
    return xml


class _Writer:
    def __init__(self, invoice: Invoice) -> None:
        self._invoice, self._language = invoice, Language.of(invoice)
        self._breakdown = breakdown_of(invoice)

    def parts(self, corrects: Iterable[str]) -> Iterator[Element | None]:
        invoice = self._invoice
        profile = group("GuidelineSpecifiedDocumentContextParameter", field("ID", _PROFILE))
        yield group("rsm:ExchangedDocumentContext", profile)
        notes = [*(tax.note for tax in invoice.taxes), invoice.bill_to.note, invoice.seller.footer]
        yield group(
            "rsm:ExchangedDocument",
            field("ID", invoice.number),
            field("TypeCode", _CREDIT_NOTE if invoice.kind == "credit_note" else _INVOICE),
            day("IssueDateTime", invoice.issue_date),
            *(group("IncludedNote", field("Content", note)) for note in dict.fromkeys(notes)),
        )
        yield group(
            "rsm:SupplyChainTradeTransaction",
            *map(self._line, net_lines(invoice)),
            self._agreement(),
            self._delivery(),
            self._settlement(corrects),
        )

    def _line(self, net: NetLine) -> Element | None:
        line, unit = net.line, _LUMP_SUM if net.is_lump_sum else _UNIT
        vat = Vat.of(rates_of(line.tax)[0])
        other_period = line.adjusted_period or line.advance_period or line.period
        days = days_of(other_period) if other_period else None
        price = group(
            "NetPriceProductTradePrice",
            field("ChargeAmount", net.price),
            None if net.per == 1 else field("BasisQuantity", net.per, unitCode=unit),
        )
        return group(
            "IncludedSupplyChainTradeLineItem",
            group("AssociatedDocumentLineDocument", field("LineID", str(net.number))),
            group(
                "SpecifiedTradeProduct",
                field("SellerAssignedID", line.meter),
                field("Name", self._language.description(line)),
            ),
            group("SpecifiedLineTradeAgreement", price),
            group(
                "SpecifiedLineTradeDelivery", field("BilledQuantity", net.quantity, unitCode=unit)
            ),
            group(
                "SpecifiedLineTradeSettlement",
                group(
                    "ApplicableTradeTax",
                    field("TypeCode", "VAT"),
                    field("CategoryCode", vat.category),
                    _percent(vat),
                ),
                period(days.first, days.last) if days else None,
                group(
                    "SpecifiedTradeSettlementLineMonetarySummation",
                    field("LineTotalAmount", net.amount),
                ),
            ),
        )

    def _agreement(self) -> Element | None:
        buyer = self._invoice.bill_to
        is_outside_scope = self._breakdown[0].vat.category == "O"
        return group(
            "ApplicableHeaderTradeAgreement",
            parties.seller(self._invoice.seller, is_outside_scope),
            parties.buyer(buyer, is_outside_scope),
            group("BuyerOrderReferencedDocument", field("IssuerAssignedID", buyer.po_number)),
        )

    def _delivery(self) -> Element | None:
        """A service that runs for a period is complete on the last day of it."""
        invoice, last = self._invoice, local_days(self._invoice)[1]
        known = group("ActualDeliverySupplyChainEvent", day("OccurrenceDateTime", last))
        if last > invoice.issue_date and has_a_period(invoice):
            # That day has not come, and the element may be neither missing nor empty.
            country = field("CountryID", schema.country_code(invoice.bill_to.country))
            known = group("ShipToTradeParty", group("PostalTradeAddress", country))
        return group("ApplicableHeaderTradeDelivery", known)

    def _settlement(self, corrects: Iterable[str]) -> Element | None:
        invoice, is_owed = self._invoice, is_payable(self._invoice)
        means = group(
            "SpecifiedTradeSettlementPaymentMeans",
            field("TypeCode", _CREDIT_TRANSFER),
            group("PayeePartyCreditorFinancialAccount", field("IBANID", invoice.seller.iban)),
        )
        preceding = dict.fromkeys([invoice.cancels, invoice.replaces, invoice.amends, *corrects])
        return group(
            "ApplicableHeaderTradeSettlement",
            field("PaymentReference", invoice.number if is_owed else None),
            field("InvoiceCurrencyCode", invoice.currency),
            means if is_owed and invoice.seller.iban else None,
            *map(self._tax, self._breakdown),
            period(*local_days(invoice)) if has_a_period(invoice) else None,
            self._terms(),
            self._totals(),
            *(
                group("InvoiceReferencedDocument", field("IssuerAssignedID", number))
                for number in preceding
            ),
        )

    def _tax(self, entry: VatBreakdown) -> Element | None:
        reasons = dict.fromkeys(
            legal_words(tax, self._invoice, self._language) for tax in entry.taxes if tax.exemption
        )
        return group(
            "ApplicableTradeTax",
            self._amount("CalculatedAmount", entry.amount),
            field("TypeCode", "VAT"),
            field("ExemptionReason", " ".join(filter(None, reasons))),
            self._amount("BasisAmount", entry.taxable),
            field("CategoryCode", entry.vat.category),
            field("ExemptionReasonCode", _REASON_CODES.get(entry.vat.category)),
            _percent(entry.vat),
        )

    def _terms(self) -> Element | None:
        """Any amount due needs a date or some words (BR-CO-25), even that of a credit note."""
        invoice, language, words = self._invoice, self._language, None
        if invoice.total < 0:
            words = language.say("This amount is credited to the customer's account.")
        elif is_payable(invoice) and invoice.seller.payment_terms:
            words = language.reword(invoice.seller.payment_terms, "payment_terms")
        return group(
            "SpecifiedTradePaymentTerms",
            field("Description", words),
            day("DueDateDateTime", invoice.due_date) if is_payable(invoice) else None,
        )

    def _totals(self) -> Element | None:
        invoice, amount = self._invoice, self._amount
        is_paid = invoice.total > 0 and not is_payable(invoice)
        return group(
            "SpecifiedTradeSettlementHeaderMonetarySummation",
            amount("LineTotalAmount", invoice.subtotal),
            amount("TaxBasisTotalAmount", invoice.subtotal),
            amount("TaxTotalAmount", invoice.tax, currencyID=invoice.currency),
            amount("RoundingAmount", invoice.rounding) if invoice.rounding else None,
            amount("GrandTotalAmount", total([invoice.subtotal, invoice.tax])),
            amount("TotalPrepaidAmount", invoice.total) if is_paid else None,
            amount("DuePayableAmount", ZERO if is_paid else invoice.total),
        )

    def _amount(self, name: str, amount: Decimal, **attributes: str) -> Element | None:
        return field(name, as_stated(self._invoice, amount), **attributes)


def _percent(vat: Vat) -> Element | None:
    return None if vat.category == "O" else field("RateApplicablePercent", vat.percent)  # BR-O-05
