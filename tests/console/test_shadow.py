"""Another biller's file, uploaded and read in the browser."""

import io

import pytest
from openpyxl import Workbook
from playwright.sync_api import expect

from browsing import downloaded, fits_a_phone
from meterbook import NotFound, Refused
from meterbook.operations.finance import ShadowUpload
from meterbook.shadowing import kept, uploads
from meterbook.shadowing.uploads import Upload
from scenario import first_on, use

pytestmark = first_on("sqlite")

PLAIN = "customer,period_start,total\n"


def march(site):
    """100 units come in time, and 15 on 3 April."""
    site.shop.send(use(100, "03-10"))
    site.at("04-03").shop.send(use(15, "03-30", id="late", user="ada@example.com"))
    return site.shop


def upload(page, content, name="theirs.csv"):
    content = content.encode() if isinstance(content, str) else content
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    page.get_by_label("Their file").set_input_files(file)
    with page.expect_navigation():
        page.get_by_role("button", name="Compare").dblclick()


def opened(page):
    page.sign_in()
    page.get_by_role("link", name="Shadow").click()


def test_from_a_file_to_the_event_behind_a_difference(any_site, staff):
    shop = march(any_site)
    opened(staff)
    strangers = "".join(f"<i>{n},2026-03-01,1\n" for n in range(51))
    upload(staff, f"{PLAIN}acme,2026-03-01,100\n{strangers}", "<b>März.csv")
    expect(staff.locator(".verdict")).to_have_text("Compared 52 bills: 0 agree, 52 differ.")
    assert fits_a_phone(staff)
    assert downloaded(staff, "totals")[1] == ["USD", "115.00", "151.00", "15.00", "51.00"]
    staff.get_by_role("link", name="Next").click()
    expect(staff.locator("#differences tbody tr")).to_have_count(2)
    _, first, *rest = downloaded(staff, "differences")
    assert first[:7] == ["acme", "March 2026", "late usage", "115.00", "100.00", "15.00", "15.00"]
    assert len(rest) == 51
    staff.get_by_role("link", name="Previous").click()
    staff.get_by_role("link", name="acme").click()
    assert fits_a_phone(staff)
    assert downloaded(staff, "events-1")[1][:2] == ["late", "use"]
    assert downloaded(staff, "lines")[1] == ["units", "115", "", "115.00", "", "USD"]
    staff.get_by_role("link", name="Smaller").click()
    expect(staff.get_by_role("heading", level=1)).to_contain_text("<i>0")
    staff.get_by_role("link", name="Larger").click()
    expect(staff.get_by_role("link", name="late", exact=True)).to_have_attribute(
        "href", "/console/events?id=late"
    )
    assert [its.file for its in shop.kept_shadows()] == ["<b>März.csv"]


def test_a_spreadsheet(any_site, staff):
    march(any_site)
    book = Workbook()
    for row in (["customer", "period_start", "total"], ["acme", "2026-03-01", 115]):
        book.active.append(row)
    book.save(content := io.BytesIO())
    opened(staff)
    upload(staff, content.getvalue(), "theirs.xlsx")
    expect(staff.locator(".verdict")).to_have_text("Compared 1 bill: all agree.")


def test_a_bad_file_says_which_field_of_the_form_mends_it(any_site, staff):
    march(any_site)
    opened(staff)
    for content, words in [
        (f"{PLAIN}acme,2026-03-01,lots", "theirs.csv, row 2: total: 'lots' is not an amount"),
        (f"{PLAIN}acme,01/03/2026,1", "say which with “Order of dates”"),
        (f'{PLAIN}acme,2026-03-01,"1,150"', "with “Decimal mark”"),
        (f"{PLAIN}é,2026-03-01,1".encode("cp1252"), "with “Encoding”, as in cp1252 or utf-16"),
        (b"PK\x03\x04 and no more", "theirs.csv"),
        (b"", "theirs.csv"),
        (sums := "customer,period_start,Summe\nacme,2026-03-01,115", "it with “Total column”"),
    ]:
        upload(staff, content)
        expect(staff.get_by_role("alert")).to_contain_text(words)
        assert "--" not in staff.get_by_role("alert").inner_text()
    assert fits_a_phone(staff)
    staff.get_by_label("Total column").fill("Summe")
    staff.get_by_label("Time zone").fill("Mars")
    upload(staff, sums)
    expect(staff.get_by_role("alert")).to_contain_text("“Time zone”: 'Mars' is not a time zone")
    staff.get_by_label("Time zone").fill("")
    upload(staff, sums)
    expect(staff.locator(".verdict")).to_contain_text("all agree")
    staff.goto("/console/shadow")
    upload(staff, b"x" * (11 << 20))
    expect(staff.get_by_role("alert")).to_contain_text("at most 10 MiB")


def test_comparisons_are_kept_for_a_while_and_not_past_an_erasure(any_site, monkeypatch):
    shop, file = march(any_site), Upload("a.csv", f"{PLAIN}acme,2026-03-01,100".encode())
    monkeypatch.setattr(kept, "MOST_KEPT", 2)
    for name in "abcc":
        ShadowUpload().run(shop, name, file)
    assert [its.id for its in shop.kept_shadows()] == ["c", "b"]
    assert [its.data for its in shop.kept_shadow("b")[1][0].causes[0].events] == [{}]
    with pytest.raises(NotFound, match="no longer kept"):
        shop.at("04-10").kept_shadow("b")
    ShadowUpload().run(shop, "d", file)
    shop.erase("acme", "they asked", dry_run=True)
    assert [its.id for its in shop.kept_shadows()] == ["d"]

    def erased_meanwhile(*arguments, shadow=uploads.shadow):
        found = shadow(*arguments)
        shop.erase("acme", "they asked")
        return found

    monkeypatch.setattr(uploads, "shadow", erased_meanwhile)
    with pytest.raises(Refused, match="erased or deleted meanwhile"):
        ShadowUpload().run(shop, "e", file)
    assert shop.kept_shadows() == []
