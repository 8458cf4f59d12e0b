from pathlib import Path

import pytest
from pypdf import PdfReader

from meterbook import Refused
from scenario import catalog, use, write

SELLER = '[seller]\nname = "Seller GmbH"\naddress = ["Weg 1", "Köln"]\ntax_id = "DE136695976"'
TIERS = 'model = "graduated", tiers = [{ up_to = 10, price = 2 }, { price = "0.5", flat = 3 }]'


def pages_of(shop, number, folder):
    shop.render(number, path := folder / f"{number}.pdf")
    return [" ".join(page.extract_text().split()) for page in PdfReader(path).pages]


def test_an_invoice_has_what_the_law_and_the_customer_need(lite, tmp_path):
    customer = """name = "Acme"
        address = "Street 2"
        tax_id = "FR40303265045"
        tax = "10%"
        po_number = "PO-9"
        timezone = "America/Los_Angeles" """
    lite.terms(catalog(TIERS, customer=customer, more=SELLER))
    lite.send(use(1_010, "03-10"))
    lite.close_on("04-02T03:00")
    lite.send(use(4, "03-11"))
    lite.close_on("05-02T03:00")
    (march,), (april,) = (pages_of(lite, f"INV-00000{n}", tmp_path) for n in (1, 2))
    for words in [
        "Seller GmbH Weg 1 Köln Tax ID DE136695976",
        "Acme Street 2 Tax ID FR40303265045",
        "Issued 1 April 2026 Due 1 May 2026 Period 1 to 31 March 2026",  # on the customer's clock
        "PO-9",
        "Units 1,010 10% 523.00 Tier up to 10 10 2.00 Top tier 1,000 0.50 + 3",
        "Subtotal 523.00 Tax at 10% on 523.00 52.30 Total USD 575.30",
    ]:
        assert words in march
    assert "Adjustments for March 2026 first billed on INV-000001 Units 4 10% 2.00" in april


def test_a_credit_note_says_so(lite, tmp_path):
    lite.terms(catalog(policy='adjustments = "amendment"'))
    lite.send(use(100, "03-10"), use(5, "03-10", "wrong"))
    lite.close_on("04-02")
    lite.events.void("acme", "use", "wrong", "a test")
    lite.close()
    (page,) = pages_of(lite, "CN-000001", tmp_path)
    assert page.startswith("Credit note CN-000001")
    assert ("Amends INV-000001" in page, "Total credit USD -5.00" in page) == (True, True)
    assert "Due" not in page


def test_a_long_invoice_repeats_its_headings_and_loses_no_line(lite, tmp_path):
    prices = ", ".join(
        f'{{meter = "units", where = {{m = "n{n}"}}, price = 1}}' for n in range(100)
    )
    by_model = catalog(meter='aggregation = "sum"\nvalue = "units"\ndimensions = ["m"]')
    lite.terms(by_model.replace('{ meter = "units", price = 1 }', prices))
    lite.send(*(use(n, "03-10", m=f"n{n}") for n in range(100)))
    lite.close_on("04-02")
    pages = pages_of(lite, "INV-000001", tmp_path)
    assert len(pages) >= 3
    for number, page in enumerate(pages, 1):
        assert f"Page {number} of {len(pages)}" in page
        assert "AMOUNT March 2026" in page.replace("A M O U N T", "AMOUNT")
    assert all(f"(m: n{n}) {n} 1.00 {n}.00" in " ".join(pages) for n in range(1, 100))
    assert "4,950.00" in pages[-1]


def named(shop, name):
    shop.terms(catalog())
    shop.customers.change("acme", name=name)
    shop.close_on("04-02")


@pytest.mark.parametrize(
    "name",
    ['#panic("x") *a* $b$ <i>', "Żółć Ελλάδα Привет", "株式会社 한국 中文", "bell \\x07 \\u0378"],
)
def test_a_name_is_shown_as_the_text_that_it_is(lite, tmp_path, name):
    named(lite, name.replace("\\x07", "\x07").replace("\\u0378", "\u0378"))
    assert name in pages_of(lite, "INV-000001", tmp_path)[0]
    lite.render("INV-000001", page := tmp_path / "a.html")
    assert "<i>" not in page.read_text(encoding="utf-8")


def test_a_missing_font_is_named_and_no_file_is_left(lite, tmp_path, monkeypatch):
    monkeypatch.setenv("METERBOOK_FONTS", str(tmp_path))
    named(lite, "株式会社")
    with pytest.raises(Refused, match=r"U\+682A.*install Noto Serif CJK"):
        lite.render("INV-000001", tmp_path / "a.pdf")
    assert not (tmp_path / "a.pdf").exists()


def test_an_emoji_that_no_font_has_is_written_as_its_name(lite, tmp_path, monkeypatch):
    monkeypatch.setenv("METERBOOK_FONTS", str(tmp_path))
    named(lite, "Café 🎉 👍🏽 👩\u200d💻 №1 2\ufe0f\u20e3 ©\ufe0f")
    first = " ".join(pages_of(lite, "INV-000001", tmp_path)[0].split())
    assert "Café [party popper] [thumbs up sign]" in first
    assert "№1 2 ©" in first


def test_the_commands_write_both_formats(cli):
    write("billing.toml", catalog(more='[numbering]\ninvoice = { prefix = "26/" }'))
    write("usage.jsonl", [use(7, "03-10")])
    cli("bill usage.jsonl --config billing.toml --out all --keep meterbook.db")
    assert sorted(path.name for path in Path("all").iterdir()) == [
        f"26-000001.{kind}" for kind in ("html", "json", "pdf")
    ]
    for kind in ("pdf", "html"):
        cli(f"invoices render 26/000001 --out one.{kind}")
        assert Path(f"one.{kind}").read_bytes() == Path(f"all/26-000001.{kind}").read_bytes()
    assert "exists" in cli("invoices render 26/000001 --out one.pdf", 2).stderr
    assert ".pdf, .html or .xml" in cli("invoices render 26/000001 --out one.doc", 2).stderr
