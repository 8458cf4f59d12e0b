"""Why an event was or was not billed. In Chromium."""

import re

from playwright.sync_api import expect

from browsing import downloaded
from scenario import catalog, first_on, use

pytestmark = first_on("sqlite")

TERMS = catalog(
    'price = 2, where = { model = "big" }',
    meter="""aggregation = "sum"
        value = "units"
        dimensions = ["model"]
        unless = { status = "error" }""",
    policy="max_age_periods = 1",
    more="""[meters.spare]
        event = "spare"
        aggregation = "count"
        [meters.pings]
        event = "ping"
        aggregation = "count"
        billable = false""",
)


def big(units, at, id=None, **more):
    return use(units, at, id, model="big", **more)


def with_one_of_each(site):
    """March and April are invoiced, at 200.00 each, and it is May."""
    shop = site.shop
    shop.terms(TERMS, retroactive=True)
    shop.send(big(100, "03-10", "first"))
    shop.close_on("04-02")
    shop.send(big(40, "03-11", "waived"))
    shop.close()
    shop.reviews.waive(1, reason="our fault")
    shop.send(big(100, "04-10", "second"))
    shop.close_on("05-02")
    shop.send(
        *(big(7, "03-12", "old"), big(3, "04-12", "late"), big(5, "05-01", "open")),
        *(use(9, "04-13", "unpriced", model="tiny"), big("many", "05-01", "unreadable")),
        *(big(1, "05-01", "filtered", status="error"), big(4, "05-01", "stray", customer="acne")),
        *(use(None, "05-01", kind, type=kind) for kind in ("spare", "ping", "usee")),
    )
    shop.send(big(6, "05-01", "open"), {**big(1, "05-01", "rejected"), "type": ""})
    shop.send(big(8, "04-14", "staged"), backfill="logs")
    return site.at("05-02").shop


def facts(page):
    names, values = (page.locator(f".facts {tag}").all_inner_texts() for tag in ("dt", "dd"))
    found = dict(zip(names, values, strict=True))
    return found.get("Worth", "").partition(" USD")[0], found.get("Quantity", "")


def test_each_event_has_one_status_with_its_worth_or_its_quantity(any_site, staff):
    with_one_of_each(any_site)
    staff.sign_in()
    for name, (status, *figures) in {
        "first": ("Billed on INV-000001.", "200.00", "100 units"),
        "waived": ("Waived.", "80.00", "40 units"),
        "old": ("Came too late to bill.", "14.00", "7 units"),
        "late": ("Waits for the next invoice.", "6.00", "3 units"),
        "open": ("Not billed yet.", "10.00", "5 units"),
        "unpriced": ("Has no price.", "", "9 units"),
        "unreadable": ("Cannot be read.", "", ""),
        "filtered": ("Left out by a filter.", "", ""),
        "stray": ("No subscription.", "", "4 units"),
        "spare": ("Not in their plan.", "", "1 spare"),
        "ping": ("Not billable.", "", ""),
        "usee": ("No meter reads it.", "", ""),
    }.items():
        staff.goto(f"/console/events?id={name}")
        expect(staff.locator(".verdict")).to_have_text(re.compile(rf"^\s*{re.escape(status)}"))
        assert facts(staff) == tuple(figures), name
    assert any_site.shop.trace("waived")[0].outcomes[0].review == 1
    for name, heading, said in (
        ("staged", "In a backfill", "logs"),
        ("open", "In conflict", "units: 5 -> 6"),
        ("rejected", "Rejected", "type"),
    ):
        staff.goto(f"/console/events?id={name}")
        card = staff.locator("section", has=staff.get_by_role("heading", name=heading))
        expect(card).to_contain_text(said)
    staff.goto("/console/events?id=reject")
    expect(staff.get_by_text("No event with that id")).to_be_visible()


def test_each_row_of_unbilled_usage_leads_to_its_events(any_site, staff):
    with_one_of_each(any_site)
    staff.sign_in()
    for why, name in {
        "Came too late to bill": "old",
        "Waived": "waived",
        "Waits for the next invoice": "late unpriced",
        "In a staged backfill": "staged",
        "Has no price": "unpriced",
        "In conflict": "open",
        "Cannot be read": "unreadable",
        "Not in their plan": "spare",
        "Left out by a filter": "filtered",
        "No meter reads it": "usee",
        "No subscription": "stray",
    }.items():
        staff.goto(f"/console/customer?id={'acne' if name == 'stray' else 'acme'}")
        staff.locator("#unbilled").get_by_role("link", name=why).click()
        assert [row[0] for row in downloaded(staff, "events")[1:]] == name.split(), why
    staff.goto("/console/events")
    staff.get_by_label("Why").select_option("Waived")
    staff.get_by_role("button", name="Filter").click()
    assert downloaded(staff, "unbilled")[1:] == [
        ["acme", "March 2026", "Waived", "40 units", "1", "80.00", "USD"]
    ]


def test_a_voided_event_names_its_credit_and_a_held_one_its_review(any_site, staff):
    shop, verdict = any_site.shop, staff.locator(".verdict")
    shop.send(use(100, "03-10"), use(4, "03-10", "wrong"))
    shop.close_on("04-02")
    shop.acting_as("ada").events.void("acme", "use", "wrong", "a test call")
    any_site.at("04-02")
    staff.sign_in()
    staff.goto("/console/events?id=wrong")
    expect(verdict).to_have_text("Voided. Its adjustment waits for the next invoice.")
    shop.close_on("05-02")
    shop.send(use(60, "03-11", "large"))
    any_site.at("05-02").shop.close()
    staff.sign_in()
    staff.goto("/console/events?id=wrong")
    expect(verdict).to_have_text("Voided. It was credited on CN-000001.")
    expect(staff.locator(".facts")).to_contain_text(
        re.compile("4.00 USD.*ada.*a test call", re.DOTALL)
    )
    staff.goto("/console/events?id=large")
    expect(verdict).to_contain_text(re.compile("Held for review.*review 1", re.DOTALL))
    shop.void("INV-000001", "a trial")
    assert shop.trace("wrong")[0].billed[0].voided_by == "CN-000002"


def test_an_id_that_many_customers_use_has_pages(any_site, staff):
    any_site.shop.send(*(use(1, "03-10", "1", f"c{n:02}") for n in range(23)))
    assert len(any_site.shop.trace("1")) == 23
    staff.sign_in()
    staff.goto("/console/events?id=1&after=10")
    expect(staff.get_by_text("23 stored events")).to_be_visible()
    staff.get_by_role("link", name="Next").click()
    expect(staff.get_by_role("heading", level=2)).to_have_text(
        [f"use of c{n}" for n in (20, 21, 22)]
    )


def test_a_late_peak_under_the_billed_one_is_due_nothing(shop):
    peak = '[meters.peak]\nevent = "load"\naggregation = "max"\nvalue = "units"'
    shop.terms(catalog('price = 1 }, { meter = "peak", price = 1', more=peak))
    shop.send(use(10, "03-10", type="load"), use(100, "03-10"))
    shop.close_on("04-02")
    shop.send(
        use(6, "03-11", "low", type="load"), use(1, "03-11", "more"), use("?", "03-11", "bad")
    )
    low, more, bad = (shop.trace(name)[0].outcomes[0] for name in ("low", "more", "bad"))
    assert (low.state, str(low.amount), more.state) == ("no_change", "0.00", "pending")
    assert bad.detail.endswith("it is left out until it is corrected")
