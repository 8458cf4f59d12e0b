"""EN 16931 e-invoices, judged by the official schema and Schematron, and by their arithmetic."""

import os
from fractions import Fraction
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from xml.etree import ElementTree

import facturx
import pytest
from pypdf import PdfReader

import schematron
from abroad import BUYER, SELLER, TIERS, eventful_quarter, march, terms
from doc_pages import blocks
from meterbook import Refused
from meterbook.core.decimals import round_half_up
from meterbook.invoicing.documents.rendering.document_files import as_pdf, as_xml
from meterbook.invoicing.documents.rendering.e_invoice import schema
from meterbook.invoicing.documents.rendering.localization.language import Language
from scenario import catalog, use, write

INCLUDED = "prices_include_tax = true"


@pytest.fixture(scope="module")
def broken_rules():
    if not find_spec("saxonche"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("saxonche is not installed")
    with schematron.running() as check:
        yield check


class Xml:
    def __init__(self, element):
        self.element = element

    def all(self, path):
        return [*map(Xml, self.element.findall(".//{*}" + path.replace("/", "/{*}")))]

    def __getitem__(self, path):
        return [found.element.text for found in self.all(path)]

    def number(self, path, default=None):
        (text,) = self[path] or [default]
        return Fraction(text)


@pytest.fixture
def checked(broken_rules):
    """A document's XML, once it is known to be valid and to agree with the document."""

    def check(invoice, corrects=None):
        content = as_xml(invoice, corrects or {})
        assert broken_rules(content) == [], invoice.number
        xml, sign = Xml(ElementTree.fromstring(content)), -1 if invoice.total < 0 else 1
        (totals,) = xml.all("SpecifiedTradeSettlementHeaderMonetarySummation")
        stated = totals.number("DuePayableAmount") + totals.number("TotalPrepaidAmount", 0)
        assert stated == sign * Fraction(invoice.total) >= 0
        assert totals.number("TaxTotalAmount") == sign * Fraction(invoice.tax)
        lines = xml.all("IncludedSupplyChainTradeLineItem")
        nets = [line.number("LineTotalAmount") for line in lines]
        assert sum(nets) == sign * Fraction(invoice.subtotal)
        places = -invoice.total.as_tuple().exponent
        for line, net in zip(lines, nets, strict=True):
            price = line.number("ChargeAmount") / line.number("BasisQuantity", 1)
            assert Fraction(round_half_up(line.number("BilledQuantity") * price, places)) == net
        return xml

    return check


def test_the_schematron_finds_a_wrong_cent(lite, broken_rules):
    xml = as_xml(march(lite), {}).replace(b"GrandTotalAmount>1468.46", b"GrandTotalAmount>1468.47")
    assert any("BR-CO-15" in rule for rule in broken_rules(xml))


def test_an_invoice_has_its_parties_dates_and_means_of_payment(lite, checked):
    xml = checked(march(lite, 'price = "2.50", per = 1_000', plan="fee = 10", locale="fr"))
    expected = {
        "ExchangedDocument/TypeCode": ["380"],
        "IssueDateTime/DateTimeString": ["20260402"],
        "DueDateDateTime/DateTimeString": ["20260502"],
        "StartDateTime/DateTimeString": ["20260301"],
        "EndDateTime/DateTimeString": ["20260331"],
        "SpecifiedTaxRegistration/ID": ["DE136695976", "FR40303265045"],
        "BuyerTradeParty/SpecifiedLegalOrganization/ID": ["303265045"],
        "LineOne": ["Weg 1", "2 rue Haute"],
        "PostcodeCode": ["50667", "75002"],
        "CityName": ["Köln", "Paris"],
        "CountryID": ["DE", "FR"],
        "URIID": ["rechnung@zaehler.example"],
        "BuyerOrderReferencedDocument/IssuerAssignedID": ["PO-9"],
        "IBANID": ["DE89370400440532013000"],
        "PaymentReference": ["INV-000001"],
        "SpecifiedTradeProduct/Name": ["Abonnement mensuel", "Units"],
        "BilledQuantity": ["1", "1234"],
        "BasisQuantity": ["1000"],
        "DuePayableAmount": ["15.58"],
    }
    assert {path: xml[path] for path in expected} == expected


@pytest.mark.parametrize(
    ("tax", "category", "reason"),
    [
        ("19%", "S", None),
        ("0%", "Z", None),
        ("school", "E", "Steuerfrei nach § 4"),
        ("exempt", "E", "exempt from tax"),
        ("reverse_charge", "AE", "Article 196"),
        ("outside_scope", "O", "outside the scope"),
    ],
)
def test_each_category_of_vat(lite, checked, tax, category, reason):
    xml = checked(march(lite, tax=tax))
    assert xml["CategoryCode"] == [category] * 2
    assert [reason in text for text in xml["ExemptionReason"]] == [True] * bool(reason)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"plan": INCLUDED},
        {"plan": INCLUDED, "currency": "JPY"},
        {"tax": "reverse_charge", "locale": "de"},
        {"tax": "zero"},
        {"seller": SELLER + 'round_totals_to = { EUR = "0.05" }'},
    ],
    ids=["added", "included", "yen", "reverse charge", "zero", "rounded"],
)
def test_every_document_of_an_eventful_quarter(lite, checked, how):
    for invoice in eventful_quarter(lite, **how):
        xml = checked(invoice, lite.invoices.related(invoice.number).corrects)
        assert xml["ExchangedDocument/TypeCode"] == ["381" if invoice.total < 0 else "380"]
        ties = {invoice.amends, invoice.cancels, invoice.replaces} - {None}
        assert ties <= {*xml["InvoiceReferencedDocument/IssuerAssignedID"]}


def test_a_credit_note_has_positive_amounts_and_asks_for_no_payment(lite, checked):
    xml = checked(lite.void(march(lite).number, "a slip").cancellation)
    assert xml["LineTotalAmount"] + xml["DuePayableAmount"] == ["1234.00", "1234.00", "1468.46"]
    assert xml["InvoiceReferencedDocument/IssuerAssignedID"] == ["INV-000001"]
    assert xml["IBANID"] + xml["DueDateDateTime"] == []


def test_included_tax_leaves_net_lines_that_add_up(lite, checked):
    lite.terms(terms(plan=INCLUDED))
    for n in range(7):
        lite.at("03-10").one_offs.charge("acme", "0.03", f"item {n}")
    invoice = lite.invoice_on("04-02")
    *nets, in_all = checked(invoice)["LineTotalAmount"]
    assert (sorted(nets), in_all) == (["0.02"] * 3 + ["0.03"] * 4, "0.18")
    # Six credits give back no tax, so the last one gives back all of it.
    for n in range(1, 8):
        lite.one_offs.credit(None, None, "sorry", invoice=invoice.number, line=n)
    for note in lite.invoices.list()[1:]:
        checked(note)


def test_several_rates_and_an_exemption_on_one_invoice(lite, checked):
    prices = ' }, { meter = "units", '.join(
        f'price = "1.11", where = {{ kind = "{kind}" }}, tax_category = "{kind}"'
        for kind in ("standard", "books", "teaching")
    )
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["kind"]'
    lite.terms(terms(prices, meter=meter, subscription='start = 2026-03-01\ndiscount = "10%"'))
    lite.send(*(use(7, "03-10", kind=kind) for kind in ("standard", "books", "teaching")))
    (settlement,) = checked(lite.invoice_on("04-02")).all("ApplicableHeaderTradeSettlement")
    assert settlement["CategoryCode"] == ["S", "S", "E"]
    assert settlement["RateApplicablePercent"] == ["19", "7", "0"]


def test_late_usage_that_lowers_a_charge_has_its_own_period_and_invoice(lite, checked):
    march(lite, 'model = "volume", tiers = [{ up_to = 10, price = 2 }, { price = 1 }]', units=10)
    lite.send(use(1, "03-11"), use(50, "04-11"))
    lite.close_on("04-12")
    for review in lite.reviews.list():
        lite.reviews.approve(review.id, reason="it is right")
    april = lite.invoice_on("05-02")
    xml = checked(april, lite.invoices.related(april.number).corrects)
    late = xml.all("IncludedSupplyChainTradeLineItem")[1]
    assert late["BilledQuantity"] + late["ChargeAmount"] == ["-1", "9.00"]
    assert late["DateTimeString"] == ["20260301", "20260331"]
    assert xml["InvoiceReferencedDocument/IssuerAssignedID"] == ["INV-000001"]


def test_parties_with_other_kinds_of_tax_id(lite, checked):
    seller = SELLER.replace("DE136695976", "181/815/08155")
    buyer = 'country = "US"\ntax_id = "04-2103594"\naddress = ["Floor 2", "1600 Long Road"]'
    xml = checked(march(lite, seller=seller, buyer=buyer))
    assert xml.all("SpecifiedTaxRegistration/ID")[0].element.get("schemeID") == "FC"
    assert (xml["LineTwo"], xml["PostcodeCode"]) == (["1600 Long Road"], ["50667"])


def test_users_text_stays_text(lite, checked):
    lite.terms(terms())
    lite.customers.change("acme", name=(name := '</ram:Name>&amp; ]]> #panic("x") Ж') + "\x07")
    lite.send(use(1, "03-10"))
    invoice = lite.invoice_on("04-02")
    assert checked(invoice)["BuyerTradeParty/Name"] == [name + "\\x07"]
    assert PdfReader(BytesIO(as_pdf(invoice, {}))).attachments["factur-x.xml"] == [
        as_xml(invoice, {})
    ]


def test_the_pdf_is_factur_x_and_always_the_same(lite):
    invoice = march(lite, TIERS, locale="de")
    pdf = as_pdf(invoice, {})
    assert pdf == as_pdf(invoice, {})
    assert (pdf[:8], pdf.count(b"%%EOF")) == (b"%PDF-1.7", 1)
    found = facturx.get_xml_from_pdf(pdf, check_xsd=True, check_schematron=False)
    assert found == ("factur-x.xml", as_xml(invoice, {}))
    root = PdfReader(BytesIO(pdf), strict=True).root_object
    (attached,) = root["/AF"]
    assert attached["/AFRelationship"] == "/Alternative"
    assert attached["/EF"]["/F"]["/Subtype"] == "/text/xml"
    xmp = Xml(ElementTree.fromstring(root["/Metadata"].get_data()))
    names = "part", "DocumentType", "DocumentFileName", "Version", "ConformanceLevel"
    assert [xmp[name] for name in names] == [
        [value] for value in ("3", "INVOICE", "factur-x.xml", "1.0", "EN 16931")
    ]
    assert "fx" in xmp["prefix"]
    assert xmp["CreateDate"] == xmp["ModifyDate"] == ["2026-04-02T00:00:00+00:00"]


@pytest.mark.parametrize(
    ("how", "missing"),
    [
        (
            {"seller": "", "buyer": ""},
            "the seller has no name; the seller has no country; the seller has no tax_id;"
            " the customer has no country",
        ),
        ({"tax": None}, "there is neither a tax rate nor an exemption on line 1"),
        (
            {"tax": "gst+qst"},
            "taxes are stacked on line 1, and the standard has one rate for a line",
        ),
        (
            {"tax": "reverse_charge", "buyer": BUYER.replace("FR40303265045", "303265045")},
            "begins with its country's code, which a reverse charge needs",
        ),
        (
            {
                "plan": 'fee = 5\ntax_category = "abroad"',
                "price": 'price = 1, tax_category = "books"',
            },
            "a supply outside the scope of tax cannot be on one document with any other",
        ),
        ({"currency": "KWD"}, "KWD has more than the two decimal places that it allows"),
        ({"buyer": 'country = "IC"'}, "its list of countries lacks IC"),
        (
            {"price": "price = 0", "policy": "skip_zero_invoices = true"},
            "it is a statement, and not an invoice",
        ),
    ],
)
def test_without_what_the_standard_needs_the_pdf_is_plain(lite, tmp_path, how, missing):
    lite.terms(terms(**how))
    lite.send(use(5, "03-10"))
    lite.close_on("04-02")
    number = "NIL-000001" if "policy" in how else "INV-000001"
    with pytest.raises(Refused) as refusal:
        lite.render(number, tmp_path / "a.xml")
    assert str(refusal.value).endswith(missing)
    assert not (tmp_path / "a.xml").exists()
    lite.render(number, path := tmp_path / "a.pdf")
    assert not PdfReader(path).attachments
    assert b"<pdfaid:part>2<" in PdfReader(path).root_object["/Metadata"].get_data()


def test_xml_that_does_not_fit_the_schema_is_refused(lite):
    xml = as_xml(march(lite), {}).replace(b"GrandTotalAmount", b"Total")
    with pytest.raises(Refused, match="INV-000001 does not fit its schema"):
        schema.check(xml, "INV-000001")


def test_the_command_writes_the_xml_that_is_in_the_pdf(cli):
    write("billing.toml", terms(locale="fr"))
    write("usage.jsonl", [use(7, "03-10")])
    cli("bill usage.jsonl --config billing.toml --out all --keep meterbook.db")
    cli("invoices render INV-000001 --out one.xml")
    attached = PdfReader("all/INV-000001.pdf").attachments["factur-x.xml"]
    assert attached == [Path("one.xml").read_bytes()]


def test_the_guides_catalog_and_translation_work(lite, checked, tmp_path, monkeypatch):
    (parties,), (italian,) = (blocks("docs/e-invoices.md", kind) for kind in ("toml", "po"))
    lite.terms(catalog().replace("[customers.acme]", parties))
    lite.send(use(1, "03-10"))
    assert checked(lite.invoice_on("04-02"))["ExemptionReason"][0].startswith("Autoliquidation")
    (tmp_path / "it.po").write_text(italian, encoding="utf-8")
    monkeypatch.setenv("METERBOOK_TRANSLATIONS", str(tmp_path))
    assert Language("it").say("Invoice") == "Fattura"
