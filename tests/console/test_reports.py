"""Lateness and the overview. In Chromium."""

import pytest
from playwright.sync_api import expect

from browsing import downloaded
from meterbook.console.staff import reports
from meterbook.monitoring import figures
from meterbook.monitoring.leases import Leases
from meterbook.server.routine import LANES
from scenario import catalog, first_on, use

pytestmark = first_on("sqlite")


def test_lateness_is_of_every_customer_and_of_no_voided_import(any_site, staff):
    shop = any_site.shop
    shop.at("03-20T00:01").send(*(use(1, "03-20", None, f"c{n}") for n in range(60)), source="api")
    shop.at("03-21T00:02").send(use(1, "03-21"), source="app")
    shop.send(*(use(1, "03-02") for _ in range(5)), source="api")
    assert shop.lateness().recommended_grace == "39d"
    shop.events.void_import(3, "the wrong file")
    any_site.at("03-21T01:00")
    staff.sign_in()
    staff.goto("/console/lateness")
    expect(staff.get_by_text("Recommended: 5m")).to_be_visible()
    expect(staff.get_by_text("50 of 61")).to_be_visible()
    header, latest, *rest = downloaded(staff, "by-customer")
    assert (header[2], latest[:3], len(rest)) == ("p50, seconds", ["acme", "1", "120"], 60)
    staff.get_by_label("Source").select_option("app")
    staff.get_by_role("button", name="Filter").click()
    assert [row[:3] for row in downloaded(staff, "by-source")[1:]] == [["app", "1", "120"]]
    staff.get_by_label("Source").select_option("All")
    staff.get_by_label("Through").fill("2026-03-20")
    staff.get_by_role("button", name="Filter").click()
    assert [row[:3] for row in downloaded(staff, "by-source")[1:]] == [["api", "60", "60"]]


def test_the_cost_is_by_month_with_what_is_pending_held_and_waived(any_site, staff):
    shop, names = any_site.shop, [f"c{day}" for day in range(2, 8)]
    for day, name in enumerate(names, 2):
        shop.customers.add(name)
        shop.subscriptions.add(name, "basic", start=f"2026-03-0{day}", align="start")
    shop.send(*(use(100, "03-10", None, name) for name in names))
    shop.close_on("04-09")
    shop.send(
        use(5, "03-11", None, "c2"), use(50, "03-11", None, "c3"), use(70, "03-11", None, "c4")
    )
    shop.close()
    shop.reviews.waive(2, reason="our fault")
    any_site.at("04-09")
    staff.sign_in()
    staff.goto("/console/lateness")
    assert downloaded(staff, "cost-by-month")[1:] == [
        ["March 2026", "600.00", "0", "0.00", "5.00", "50.00", "70.00", "0.00", "82.76", "USD"]
    ]


def test_the_overview_names_unpriced_usage_of_a_closed_period(any_site, staff):
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
    any_site.shop.terms(catalog('price = 1, where = { model = "big" }', meter=meter))
    any_site.shop.close_on("04-02")
    any_site.at("04-02").shop.send(use(9, "03-13", model="tiny"))
    staff.sign_in()
    staff.get_by_role("link", name="Has no price: 1 event").click()
    expect(staff.get_by_role("row", name="acme")).to_contain_text("9 units")


@pytest.mark.parametrize("by", ["a command", "the scheduler"])
def test_on_large_books_the_overview_is_right_just_after_a_close(shop, monkeypatch, by):
    monkeypatch.setitem(figures.SMALL, "events", 0)
    shop.terms(catalog())
    shop.send(use(100, "03-10"))
    shop.at("04-02").sources.heartbeat("api")
    tasks, leases = (
        {task.name: task for lane in LANES for task in lane},
        Leases(shop.log.database, ""),
    )
    for task in map(tasks.get, ("outlook", "spend")):
        leases.succeeded(task.name, task.every, shop.now, shop.now, task(shop))
    before = reports._overview(shop)
    assert (before["outlook"].value.ready, before["spend"].is_outdated) == (1, False)
    assert leases.claim(["spend"], shop.now) is None
    shop.close() if by == "a command" else tasks["close"](shop)
    after = reports._overview(shop)
    assert (after["outlook"].value.ready, after["spend"].is_outdated) == (0, True)
    assert leases.claim(["spend"], shop.now) == "spend"
