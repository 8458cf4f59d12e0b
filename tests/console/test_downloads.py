"""Each table goes to a spreadsheet whole, with numbers as numbers and text as text."""

from playwright.sync_api import expect

from browsing import downloaded
from meterbook.console import tables
from scenario import catalog, first_on, use

pytestmark = first_on("sqlite")


def test_a_download_has_every_row_that_the_search_found(any_site, staff):
    shop = any_site.shop
    shop.terms(catalog(more='[default_subscription]\nplan = "basic"\nstart = 2026-03-01'))
    shop.customers.add("odd", name="=1+1 Müller")
    many = [use(1, "03-10", customer=f"c{n:02}") for n in range(60)]
    shop.send(*many, use(7, "03-10"), use("1234.5", "03-10", customer="odd"))
    any_site.at("04-02").shop.close_on("04-02")
    staff.sign_in()
    staff.goto("/console/invoices?kind=invoice")
    staff.get_by_role("link", name="Older").click()
    header, *rows = downloaded(staff, "invoices")
    found = [dict(zip(header, row, strict=True)) for row in rows]
    assert len(found) == 62
    assert [found[0][name] for name in ("Customer", "Issued", "Total", "Currency")] == [
        "'=1+1 Müller",
        "2026-04-02",
        "1234.50",
        "USD",
    ]
    staff.goto("/console/invoices?q=acme")
    assert len(downloaded(staff, "invoices")) == 1 + 1
    staff.get_by_role("link", name="INV-000001").click()
    assert downloaded(staff, "lines")[1] == [
        *("INV-000001", "March 2026", "usage", "Units", "units", "7", "1", "1", "", ""),
        *("7.00", "USD"),
    ]


def test_a_lines_events_are_downloaded_whole_up_to_a_limit(any_site, staff, monkeypatch):
    shop, long_id = any_site.shop, "x" * 120
    shop.send(use(1000, "03-09T10:00:05", long_id), *(use(1, "03-10") for _ in range(59)))
    any_site.at("04-02").shop.close_on("04-02")
    for address in ("/console", shop.portal.create("acme").path):
        staff.sign_in() if address == "/console" else staff.context.clear_cookies()
        staff.goto(f"{address}/invoices/INV-000001/lines/1")
        expect(staff.get_by_text("50 of 60")).to_be_visible()
        _, first, *rest = downloaded(staff, "events")
        assert first == [long_id, "2026-03-09T10:00:05Z", "2026-03-20T00:00:00Z", "", "1000"]
        assert len(rest) == 59
    staff.sign_in()
    monkeypatch.setattr(tables, "MOST_DOWNLOADED", 59)
    assert staff.goto("/console/invoices/INV-000001/lines/1?download=events").status == 413
    expect(staff.get_by_role("alert")).to_contain_text("at most 59 rows")
    assert staff.goto("/console/invoices?download=nothing").status == 404


def test_the_history_says_how_long_it_is(any_site, staff):
    for number in range(55):
        any_site.shop.one_offs.charge("acme", 1, f"postage {number}")
    staff.sign_in()
    staff.goto("/console/history?q=postage")
    expect(staff.get_by_text("50 of 55")).to_be_visible()
    assert [row[-1] for row in downloaded(staff, "history")[1::54]] == ["postage 54", "postage 0"]
