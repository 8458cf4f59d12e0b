"""Reviewing and issuing what is due, and voiding it, each held to what the page showed."""

import re

import pytest
from playwright.sync_api import expect

from browsing import downloaded, fits_a_phone
from scenario import catalog, first_on, use

pytestmark = first_on("sqlite")

ONE, REVIEW = "INV-000001", "/console/issue?customer=acme"
OTHERS = """
[plans.euro]
currency = "EUR"
prices = [{ meter = "units", price = 2 }]
[customers.bolt]
subscriptions = [{ plan = "basic", start = 2026-03-01 }]
[customers.ciel]
subscriptions = [{ plan = "euro", start = 2026-03-01 }]
"""


def terms(site, **how):
    site.shop.terms(catalog(**how), retroactive=True, reason="test")
    return site.shop


def issued(shop):
    return [(its.number, its.customer, str(its.total)) for its in shop.invoices.list()]


def click(page, name):
    page.get_by_role("button", name=name).click()


def test_only_what_this_page_showed_is_issued(any_site, staff):
    shop = terms(any_site, customer='tax = "19%"', policy='issue = "manual"', more=OTHERS)
    shop.send(use(100, "03-10"), use(5, "03-10", customer="bolt"), use(4, "03-10", customer="ciel"))
    any_site.at("04-02").shop.sources.heartbeat("api")
    staff.sign_in()
    staff.goto("/console/issue")
    assert fits_a_phone(staff)
    assert downloaded(staff, "totals")[1:] == [
        ["1", "8.00", "0.00", "8.00", "EUR"],
        ["2", "105.00", "19.00", "124.00", "USD"],
    ]
    staff.get_by_role("row", name="acme").get_by_role("link", name="Review").click()
    expect(staff.locator(".verdict")).to_have_text("1 document can be issued now, for 119.00 USD.")
    assert fits_a_phone(staff)

    shop.send(use(10, "03-30"))
    staff.context.new_page().goto(REVIEW)  # a look in another tab is no look at this one
    click(staff, "Issue as shown")
    expect(staff.get_by_role("alert")).to_contain_text("has changed since you looked")
    expect(staff.locator(".verdict")).to_contain_text("130.90 USD")
    assert issued(shop) == []

    form = staff.evaluate("Object.fromEntries(new FormData(document.querySelector('main form')))")
    click(staff, "Issue as shown")
    said = f"Issued invoice {ONE} for 130.90 USD."
    expect(staff.get_by_role("status")).to_have_text(said)
    staff.goto(staff.request.post("/console/issue", form=form).url)  # as a second click does
    expect(staff.get_by_role("status")).to_have_text(said)
    assert issued(shop) == [(ONE, "acme", "130.90")]
    for address in (f"/console/invoices/{ONE}", "/console/customer?id=acme", "/console/history"):
        staff.goto(address)
        expect(staff.get_by_role("row", name=f"controller issued {ONE}")).to_have_count(1)


def test_what_someone_else_has_issued_is_not_claimed(any_site, staff):
    any_site.shop.send(use(100, "03-10"))
    any_site.at("04-02").shop.sources.heartbeat("api")
    staff.sign_in()
    staff.goto(REVIEW)
    any_site.shop.close()
    click(staff, "Issue as shown")
    expect(staff.get_by_role("alert")).to_contain_text("nothing was issued")
    assert issued(any_site.shop) == [(ONE, "acme", "100.00")]


def test_it_says_why_nothing_can_be_issued(any_site, staff):
    shop = terms(any_site, policy='review_charge_above = 50\nissue = "manual"\ngrace = "1d"')
    shop.send(use(100, "03-10"), source="api")

    def says(words):
        staff.goto(REVIEW)
        expect(staff.locator("#due")).to_contain_text(words)
        expect(staff.get_by_role("button", name="Issue")).to_have_count(0)

    for now, words in [
        ("03-20", "March 2026 is still running"),
        ("04-01T01:00", "its grace for late usage runs until 2 Apr 2026"),
        ("04-03", "March 2026 is waiting for api to reach 2 Apr 2026"),
    ]:
        any_site.at(now)
        staff.sign_in()
        says(words)
    shop.sources.heartbeat("api")
    shop.customers.change("acme", hold=True)
    says("the customer is on hold; release it with the form on the customer's page")
    shop.customers.change("acme", hold=False)
    says("held for review: it comes to 100.00 USD")
    click(staff, "Open the review")  # the server's own close never gets as far as this period
    expect(staff.get_by_role("status")).to_have_text("No document was issued.")
    expect(staff.get_by_role("link", name="review 1")).to_be_visible()
    shop.reviews.approve(1, reason="it is right")
    staff.goto(REVIEW)
    click(staff, "Issue as shown")
    expect(staff.get_by_role("status")).to_contain_text("100.00 USD")
    assert staff.goto("/console/issue?customer=nobody").status == 404


def test_a_void_says_first_what_it_will_do(any_site, staff):
    shop = any_site.shop
    shop.prepaid.add("acme", "30", "welcome", free=True)
    shop.send(use(100, "03-10"))
    any_site.at("04-02").shop.close_on("04-02")
    shop.payments.add(ONE, "20", "TX-1")
    before = shop.history()
    staff.sign_in()
    staff.goto(f"/console/invoices/{ONE}")
    staff.get_by_role("link", name="Void it").click()
    expect(staff.locator("#money")).to_contain_text("no longer owes the 50.00 USD")
    expect(staff.locator("#payments")).to_contain_text("20.00 USD is owed to the customer")
    assert downloaded(staff, "grants")[1:] == [
        ["No. 1, free credit", "0.00", "30.00", "30.00", "USD"]
    ]
    assert fits_a_phone(staff)
    assert (shop.history(), len(issued(shop))) == (before, 1)

    shop.payments.add(ONE, "5", "TX-2")
    staff.get_by_label("Reason").fill("still on <b>trial")
    click(staff, "Void it")
    expect(staff.get_by_role("alert")).to_contain_text("has changed since you looked")
    expect(staff.locator("#payments")).to_contain_text("25.00 USD is owed to the customer")
    expect(staff.get_by_label("Reason")).to_have_value("still on <b>trial")
    staff.get_by_role("button", name="Void it").dblclick()
    expect(staff.get_by_role("status")).to_have_text(
        f"Issued credit note CN-000001 for -70.00 USD, which cancels {ONE}."
    )
    expect(staff.locator("#history")).to_contain_text(re.compile("controller.*<b>trial", re.DOTALL))
    assert [str(grant.left) for grant in shop.balances("acme")] == ["30.00"]
    assert shop.verify().mismatches == []
    staff.goto(f"/console/invoices/{ONE}/void")
    expect(staff.get_by_role("alert")).to_contain_text("was voided, by CN-000001")


def test_a_void_shows_what_the_grant_then_pays_of_a_later_invoice(any_site, staff):
    shop = any_site.shop
    shop.prepaid.add("acme", "100", "welcome", free=True)
    shop.send(use(120, "03-10"), use(30, "04-10"))
    any_site.at("05-02").shop.close_on("05-02")
    staff.sign_in()
    staff.goto(f"/console/invoices/{ONE}/void")
    expect(staff.locator("#money")).to_contain_text("a further credit note for -30.00 USD")
    assert downloaded(staff, "grants")[1][1:4] == ["0.00", "70.00", "70.00"]
    staff.get_by_label("Reason").fill("a trial")
    click(staff, "Void it")
    expect(staff.get_by_role("status")).to_contain_text("CN-000002 for -30.00 USD")
    assert [total for *_, total in issued(shop)] == ["20.00", "30.00", "-20.00", "-30.00"]


@pytest.mark.parametrize("page", [REVIEW, f"/console/invoices/{ONE}", "/console/shadow"])
def test_a_read_key_gets_no_form(any_site, page):
    any_site.shop.send(use(100, "03-10"))
    any_site.shop.close_on("04-02")
    any_site.at("05-02").shop.sources.heartbeat("api")
    client = any_site.with_key(None)
    client.post("/console/sign-in", data={"key": any_site.key("read")})
    for address in (page, f"/console/invoices/{ONE}/void"):
        html = client.get(address).raise_for_status().text
        assert 'method="post"' not in html.partition("<main")[2]
