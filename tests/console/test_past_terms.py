"""Pages tell what a customer has now from what they once had. In Chromium."""

import re

import pytest
from playwright.sync_api import expect

import browsing
from meterbook.invoicing.documents.invoices import Search
from scenario import catalog, first_on, use


@pytest.fixture
def admin(any_site, staff):
    browsing.sign_in(staff, any_site.url, any_site.key("admin"))
    return staff


@first_on("sqlite")
def test_a_child_who_has_left(any_site, admin):
    shop = any_site.shop
    shop.terms(catalog(more='[customers.east]\nparent = "acme"'))
    shop.send(use(40, "03-10", customer="east"))
    shop.customers.change("east", parent="")
    admin.goto("/console/customer/children?id=acme")
    expect(admin.get_by_role("row", name="east")).to_contain_text("Left on 20 March 2026")
    admin.get_by_role("link", name="east").click()
    expect(admin.get_by_text("Was paid for by")).to_contain_text("acme until 20 Mar 2026")
    admin.get_by_role("link", name="acme").first.click()
    expect(admin.get_by_text("Has paid for children in the past")).to_be_visible()


@first_on("sqlite")
def test_a_childs_page_leads_to_their_late_usage(any_site, staff):
    shop = any_site.shop
    shop.terms(catalog(more='[customers.east]\nparent = "acme"'))
    shop.send(use(40, "03-10", customer="east"))
    shop.close_on("04-02")
    shop.send(use(2, "03-11", "straggler", "east"))
    any_site.at("04-02")
    staff.sign_in()
    staff.goto("/console/customer?id=east")
    staff.get_by_role("link", name="Waits for the next invoice").click()
    expect(staff.get_by_role("row", name="straggler")).to_contain_text("east")


@first_on("sqlite")
def test_an_earlier_plan_and_what_each_edit_changed(any_site, admin):
    shop = any_site.shop
    shop.terms(catalog(more='[plans.max]\nextends = "basic"\nfee = 10'))
    shop.subscriptions.change("acme", plan="max")
    shop.customers.change("acme", spend_limit=400, quotas={"units": 9})
    admin.goto("/console/customer?id=acme")
    expect(admin.locator("#subscriptions")).to_contain_text("basic until 20 March 2026")
    limits, plan = admin.locator("#history tbody tr").all_inner_texts()[:2]
    assert "acme.spend_limit: set to 400" in limits
    assert "units 9" in limits
    assert re.search("subscription 1.*at 2026-03-20, plan max", plan)
    admin.get_by_role("link", name="Change…").click()
    expect(admin.get_by_text("They have max")).to_contain_text("from 20 Mar 2026")


@first_on("sqlite")
def test_taking_a_subscription_away_warns_of_the_default_plan(any_site, admin):
    shop = any_site.shop
    own = '[customers.later]\nsubscriptions = [{ plan = "basic", start = 2026-08-01 }]'
    shop.terms(catalog(more=f'{own}\n[default_subscription]\nplan = "basic"\nstart = 2026-03-01'))
    shop.send(use(3, "03-10", customer="later"))
    admin.goto("/console/customer?id=later")
    admin.get_by_role("link", name="End…").click()
    admin.get_by_role("button", name="Preview the money").click()
    expect(admin.locator("#preview")).to_contain_text("They fall back to the default plan, basic")
    expect(admin.locator("#preview .figures")).to_contain_text("+3.00 USD")


def test_a_name_is_found_without_its_strokes(lite):
    lite.customers.add("lo", name="Łukasz Ørsted")
    assert [its.id for its in lite.customers.search("lukasz orsted", limit=5)] == ["lo"]


def test_an_invoice_is_found_by_its_old_name_without_accents(shop):
    shop.terms(catalog(customer='name = "Müller GmbH"'))
    shop.close_on("04-02")
    shop.customers.change("acme", name="Zebra AG")
    assert [shop.invoices.count(Search(word)) for word in ("muller", "müller", "miller")] == [
        1,
        1,
        0,
    ]
