"""The sheet in the customer's locale, and what it says of tax, payment and corrections."""

import re
from datetime import date
from decimal import Decimal

import pytest
from babel.localedata import locale_identifiers
from hypothesis import given
from hypothesis import strategies as st
from pypdf import PdfReader

from abroad import BUYER, SELLER, TIERS, eventful_quarter, march, terms, text_of
from meterbook import Refused
from meterbook.invoicing.documents.rendering.document_files import as_html
from meterbook.invoicing.documents.rendering.localization.language import Language
from meterbook.invoicing.documents.rendering.localization.values import Days
from scenario import long, use


def assert_says(text, *expected):
    assert [words for words in expected if words not in text] == [], text


@pytest.mark.parametrize(
    ("locale", "expected"),
    [
        (
            None,
            "Invoice INV-000001 EUR 2,217.57|50667 Köln Germany Tax ID DE136695976"
            "|Issued 2 April 2026 Due 2 May 2026 Period 1 to 31 March 2026|Payment terms Net 30"
            "|Monthly fee 1 1,228.50 19% 1,228.50|USt. at 19% on 1,863.50 354.07"
            "|IBAN DE89 3704 0044 0532 0130 00, with the reference INV-000001",
        ),
        (
            "de",
            "Rechnung INV-000001 2.217,57 €|75002 Paris Frankreich USt-IdNr. FR40303265045"
            "|Datum 2. April 2026 Fällig am 2. Mai 2026 Leistungszeitraum 1.–31. März 2026"
            "|30 Tage netto|März 2026 Monatliche Grundgebühr 1 1.228,50 19 % 1.228,50"
            "|Höchste Staffel 1.224 0,50 + 3|USt. 19 % auf 1.863,50 354,07",
        ),
        ("fr_CA", "Facture INV-000001|Allemagne|mars 2026|Abonnement mensuel 1 1 228,50 19 %"),
        ("es", "Factura INV-000001|2 de abril de 2026|Marzo de 2026 Cuota mensual 1 1.228,50"),
        ("de_CH", "Monatliche Grundgebühr|228.50 19%"),
        ("en_US", "Invoice INV-000001 €2,217.57|Issued April 2, 2026|Monthly fee"),
        ("it", "Invoice INV-000001 2.217,57 €|Germany|Issued 2 aprile 2026|Monthly fee 1 1.228,50"),
    ],
)
def test_an_invoice_is_in_the_customers_locale(lite, tmp_path, locale, expected):
    invoice = march(lite, TIERS, plan='fee = "1228.50"', locale=locale)
    assert_says(text_of(invoice), *expected.split("|"))
    lite.render(invoice.number, path := tmp_path / "a.pdf")
    in_pdf = " ".join(PdfReader(path).pages[0].extract_text().split())
    assert_says(in_pdf, *expected.split("|")[-2:])
    assert invoice.lines[0].description == "Monthly fee"


def test_the_sellers_locale_is_the_default(lite):
    invoice = march(lite, seller=SELLER + 'locale = "de_AT"')
    assert text_of(invoice).startswith("Rechnung")
    assert '<html lang="de-AT">' in as_html(invoice, {}).decode()


def test_no_english_is_left_on_a_german_document(lite, tmp_path):
    english = re.compile(r"(?i)\b(the|of|for|to|from|on|at|and|fee|tax|total|page|march|may)\b")
    documents = eventful_quarter(lite, locale="de", seller=SELLER + "round_totals_to = { EUR = 1 }")
    assert [english.findall(text_of(invoice)) for invoice in documents] == [[]] * len(documents)
    lite.render(documents[0].number, path := tmp_path / "a.pdf")
    assert "Seite 1 von 1" in PdfReader(path).pages[0].extract_text()
    assert not lite.verify().mismatches


def test_the_users_own_words_are_kept(lite):
    own = "Discount of 10% {amount} <b> on 31 February 2026"
    lite.terms(terms('price = 1, description = "Calls (10% off)"', locale="de"))
    lite.send(use(5, "03-10"))
    for words in (own, "Monthly fee", "Cancellation of INV-1", "Lunch, 1 March 2026"):
        lite.one_offs.charge("acme", 1, words)
    invoice = lite.invoice_on("04-02")
    assert_says(text_of(invoice), *(line.description for line in invoice.lines[:-1]))


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        (
            {"plan": "prices_include_tax = true"},
            "19% 1,234.00 Subtotal without tax 1,036.97 USt. at 19%, included, on 1,036.97 197.03"
            " Total EUR 1,234.00",
        ),
        (
            {"tax": "gst+qst"},
            "5% + 9.975% 1,234.00 Subtotal 1,234.00 GST at 5% on 1,234.00 61.70"
            " QST at 9.975% on 1,234.00 123.09 Total EUR 1,418.79",
        ),
        ({"tax": "zero"}, "0% 1,234.00 Subtotal 1,234.00 Tax at 0% on 1,234.00 0.00 Total"),
        ({"tax": "exempt"}, "exempt 0.00 Total EUR 1,234.00 This supply is exempt from tax."),
        ({"tax": "school", "locale": "fr"}, "1 234,00 Steuerfrei nach § 4 Nr. 21 UStG. Merci"),
        ({"tax": "outside_scope", "locale": "de"}, "im Land des Leistenden nicht steuerbar."),
        (
            {"seller": SELLER + 'round_totals_to = { EUR = "0.05" }'},
            "19% 1,234.00 Subtotal 1,234.00 USt. at 19% on 1,234.00 234.46 Rounding -0.01"
            " Total EUR 1,468.45",
        ),
        ({"tax": None}, "1.00 1,234.00 Total EUR 1,234.00"),
    ],
)
def test_every_kind_of_tax_is_shown(lite, how, expected):
    assert_says(text_of(march(lite, **how)), expected)


@pytest.mark.parametrize(
    ("locale", "term"),
    [
        (None, "Reverse charge"),
        ("de", "Steuerschuldnerschaft des Leistungsempfängers"),
        ("fr", "Autoliquidation"),
        ("es", "Inversión del sujeto pasivo"),
    ],
)
def test_a_reverse_charge_has_the_term_of_its_language(lite, locale, term):
    assert_says(text_of(march(lite, tax="reverse_charge", locale=locale)), term, "196", "2006/112/")


@pytest.mark.parametrize(
    "parties",
    [
        {"seller": 'country = "GB"'},
        *({"buyer": BUYER.replace('"FR"', other)} for other in ('"DE"', '"CH"')),
    ],
)
def test_article_196_is_only_between_member_states(lite, parties):
    text = text_of(march(lite, tax="reverse_charge", **parties))
    assert ("Reverse charge: the customer" in text, "196" in text) == (True, False)


def test_a_country_is_not_named_twice(lite):
    text = text_of(march(lite, buyer=BUYER.replace('Paris"', 'Paris", "FRANCE"')))
    assert "75002 Paris FRANCE Tax ID" in text


def test_a_void_reads_as_a_cancellation(lite):
    voided = lite.void(march(lite, locale="de").number, "private").cancellation
    text = text_of(voided)
    assert_says(
        text, "Stornorechnung CN-000001 -1.468,46 €", "Storno zu INV-000001", "Stornierung von INV"
    )
    assert not re.search("IBAN|Fällig|private", text)


def test_a_write_off_and_its_reversal_ask_for_no_payment(lite):
    lite.write_off(march(lite).number, "private")
    lite.payments.add("INV-000001", 119, "late")
    _, written_off, reversal = map(text_of, lite.invoices.list())
    assert_says(written_off, "Credit note", "Writes off INV-000001", "Total credit EUR -1,468.46")
    assert_says(reversal, "Reverses the write-off of INV-000001", "nothing to pay")
    assert not re.search("IBAN|Due|Amends|private", written_off + reversal)


def po(folder, name, *pairs):
    entries = (f'msgid "{msgid}"\nmsgstr "{words}"\n' for msgid, words in pairs)
    (folder / f"{name}.po").write_text("\n".join(entries), encoding="utf-8")


def test_a_user_adds_a_language(lite, tmp_path, monkeypatch):
    monkeypatch.setenv("METERBOOK_TRANSLATIONS", str(tmp_path))
    po(tmp_path, "it", ("Invoice", "Fattura"), ("Quantity", "Quantità <b>"), ("Total", ""))
    invoice = march(lite, locale="it_IT")
    assert_says(text_of(invoice), "Fattura INV", "Germania", "Quantità <b>", "Total EUR")


def test_a_user_overrides_single_phrases(lite, tmp_path, monkeypatch):
    monkeypatch.setenv("METERBOOK_TRANSLATIONS", str(tmp_path))
    po(tmp_path, "de", ("Invoice", "Abrechnung"), ("Total", "Summe"))
    po(tmp_path, "de_AT", ("Invoice", "Honorarnote"))
    assert_says(text_of(march(lite, locale="de_AT")), "Honorarnote", "Summe EUR", "Einzelpreis")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'msgid "Discount of {percent}"\nmsgstr "Rabatt"', "same placeholders: {percent}"),
        (b'msgid "Invoice"\nmsgstr "{total}"', "same placeholders: none"),
        (b"Invoice = Rechnung", "not a gettext file"),
        (b'msgid "Invoice"\nmsgstr "\xff"', "not a gettext file"),
    ],
)
def test_a_broken_translation_is_refused(tmp_path, monkeypatch, content, said):
    monkeypatch.setenv("METERBOOK_TRANSLATIONS", str(tmp_path))
    (tmp_path / "de.po").write_bytes(content)
    with pytest.raises(Refused, match=f"de.po.*{re.escape(said)}"):
        Language("de")


def test_a_missing_folder_of_translations_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("METERBOOK_TRANSLATIONS", str(tmp_path / "slip"))
    with pytest.raises(Refused, match="not a folder"):
        Language("de")


@given(st.integers(-(10**40), 10**40), st.integers(0, 12))
def test_no_digit_of_a_number_changes(units, places):
    number, formats = Decimal(f"{units}e-{places}"), Language("de").formats
    german = f"{number:,f}".translate(str.maketrans(",.", ".,"))
    assert formats.number(number) == german
    assert formats.percent(number) == f"{german}\xa0%"
    assert formats.money(number, "JPY") == f"{german}\xa0¥"


@pytest.mark.parametrize("step", [40, long(1)])
def test_every_locale_can_write_every_value(step):
    first = date(2026, 3, 5)
    spans = [Days(first, last) for last in (first, date(2026, 4, 4), date(2027, 3, 4))]
    spans += [Days(first, first, name) for name in ("month", "month_name", "quarter", "year")]
    for locale in sorted(locale_identifiers())[::step]:
        formats = Language(locale).formats
        assert all(map(formats.days, spans))
        number = Decimal("-1234567.890")
        for text in formats.number(number), formats.percent(number), formats.money(number, "KWD"):
            assert re.sub(r"\D", "", text) == "1234567890", locale
            assert re.search("[-\u2212]", text), locale
