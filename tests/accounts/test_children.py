"""A parent pays for their children."""

import zipfile

import pytest

from credit_checks import ledger
from meterbook import InvalidTerms, Manner
from meterbook.audit.evidence import verify_bundle
from meterbook.core.errors import RetroactiveEdit
from price_lists import assert_proven
from scenario import catalog, lines, totals, use, write

TIERS = 'model = "graduated", tiers = [{ up_to = 100, price = 1 }, { price = "0.50" }]'
CHILDREN = '[customers.eu]\nparent = "acme"\n[customers.us]\nparent = "acme"\n'
GLOBEX = '[[customers.globex.subscriptions]]\nplan = "basic"\nstart = 2026-03-01\n'


def company(shop, price=TIERS, more="", **terms):
    terms = {"policy": "review_floor = 100000", "more": more + CHILDREN} | terms
    shop.at("03-01").terms(catalog(price, **terms))
    return shop


def shares(invoice):
    return {share.customer: str(share.total) for share in invoice.shares}


def test_one_invoice_has_each_childs_quantity_and_share(shop, tmp_path):
    company(shop).send(use(80, "03-10", customer="eu"), use(70, "03-11", customer="us"))
    assert [(its.customer, str(its.spend)) for its in shop.usage()] == [("acme", "125.00")]
    assert [(its.parent, str(its.spend)) for its in shop.usage("us")] == [("acme", "58.33")]
    invoice = shop.invoice_on("04-02")
    assert (invoice.customer, str(invoice.total)) == ("acme", "125.00")
    assert shares(invoice) == {"eu": "66.67", "us": "58.33"}
    assert [share.quantity for share in invoice.lines[0].shares] == [80, 70]
    assert shop.unbilled() == []
    shop.close()  # so that only the child's event can wake the parent
    shop.send(use(50, "03-12", customer="us", id="late"))
    assert shop.close().issued == []
    assert shop.not_billed() == [("pending", "25.00", 1)]
    april = shop.invoice_on("05-02")
    assert (lines(april), shares(april)) == (
        [("usage", "25.00", "Mar")],
        {"eu": "-6.67", "us": "31.67"},
    )
    assert shop.trace("late")[0].billed[0].number == april.number
    (story,) = shop.explain(april.number, 1).lines
    assert [event.dimensions for event in story.events] == [{"(customer)": "us"}]
    assert_proven(shop, tmp_path)


def test_the_parent_has_the_fee_and_shares_take_their_discount_and_tax(lite):
    subscription = 'start = 2026-03-01\ndiscount = "10%"'
    company(lite, "price = 1", plan="fee = 10", customer='tax = "7%"', subscription=subscription)
    lite.send(use(33, "03-10", customer="eu"), use(11, "03-11", customer="us"), use(1, "03-12"))
    invoice = lite.invoice_on("04-02")
    assert shares(invoice) == {"eu": "31.78", "us": "10.60", "acme": "10.59"}
    assert str(invoice.total) == "52.97"


@pytest.mark.parametrize(
    ("pooled", "expected"),
    [
        ('["tiers", "allowances"]', {"eu": "120.91", "us": "12.09"}),
        ('["tiers"]', {"eu": "123.00", "us": "0.00"}),
        ('["allowances"]', {"eu": "125.46", "us": "15.09"}),
        ("[]", {"eu": "123.00", "us": "0.00"}),
    ],
)
def test_tiers_and_allowances_are_pooled_or_not(lite, pooled, expected):
    # Of 220 units, 54 are included: together, or for each.
    company(lite, f"included = 54, {TIERS}", customer=f"pooled = {pooled}")
    lite.send(use(200, "03-10", customer="eu"), use(20, "03-11", customer="us"))
    assert shares(lite.invoice_on("04-02")) == expected


def test_tiers_apart_each_start_from_nothing(lite):
    company(lite, customer='pooled = ["credit"]')
    lite.send(use(120, "03-10", customer="eu"), use(70, "03-11", customer="us"))
    invoice = lite.invoice_on("04-02")
    assert shares(invoice) == {"eu": "110.00", "us": "70.00"}
    assert [tier.quantity for tier in invoice.lines[0].tiers] == [170, 20]


@pytest.mark.parametrize(("pooled", "total"), [('["credit"]', "15.00"), ("[]", "10.00")])
def test_a_plans_credit_is_shared_or_each_has_their_own(lite, pooled, total):
    company(lite, "price = 1", plan="credit = { amount = 20 }", customer=f"pooled = {pooled}")
    lite.send(use(30, "03-10", customer="eu"), use(5, "03-11", customer="us"))
    assert totals(lite.close_on("04-02")) == [total]
    assert ledger(lite) == {"revenue": int(total[:2])}


@pytest.mark.parametrize(("pooled", "total"), [('["credit"]', "0.00"), ("[]", "30.00")])
def test_a_childs_grant_pays_only_for_them_and_the_parents_only_if_pooled(lite, pooled, total):
    company(lite, "price = 1", customer=f"pooled = {pooled}")
    lite.prepaid.add("acme", 100, "welcome", free=True)
    assert lite.prepaid.add("us", 50, "welcome", free=True).customer == "acme"
    lite.send(use(30, "03-10", customer="eu"), use(5, "03-11", customer="us"), use(2, "03-12"))
    assert [(its.id, its.available) for its in lite.balances("us")] == [(2, 45)]
    assert lite.balances("eu") == []
    invoice = lite.invoice_on("04-02")
    assert (str(invoice.total), shares(invoice)["us"]) == (total, "0.00")


def test_a_commitment_is_the_whole_companys_though_credit_is_not_pooled(lite):
    company(lite, "price = 1", customer="pooled = []")
    lite.commitments.add(
        "acme", start="2026-03-01", end="2026-04-01", amount=100, invoice="as_used"
    )
    lite.send(use(120, "03-10", customer="eu"))
    assert totals(lite.close_on("04-02")) == ["120.00"]


def test_a_childs_one_off_goes_to_the_parent_as_their_share(lite):
    company(lite, customer='tax = "10%"').one_offs.charge("eu", 500, "Workshop")
    assert [len(lite.one_offs.list(name)) for name in ("acme", "eu", "us")] == [1, 1, 0]
    invoice = lite.invoice_on("04-02")
    assert (invoice.customer, shares(invoice)) == ("acme", {"eu": "550.00"})


def test_a_child_who_is_added_for_a_closed_period_is_billed_by_repricing_it(lite):
    company(lite).send(use(5, "03-10", customer="new"))
    number = lite.invoice_on("04-02").number
    lite.customers.add("new", parent="acme")
    assert "reprice" in lite.unbilled()[0].detail
    lite.reprice(number, confirm=True, reason="it was theirs")
    assert (shares(lite.invoice_on("05-02")), lite.unbilled()) == ({"new": "5.00"}, [])


def test_new_prices_are_simulated_on_the_childrens_usage_too(lite, tmp_path):
    company(lite, "price = 1").send(use(5, "03-10", customer="eu"))
    (effect,) = lite.at("04-02").simulate_prices(write(tmp_path / "new.toml", catalog("price = 2")))
    assert (effect.customer, effect.difference) == ("acme", 5)


def test_a_child_moves_on_a_date_and_late_usage_goes_to_who_paid_then(shop):
    company(shop, "price = 1", more=GLOBEX)
    shop.send(use(1, "03-10", customer="eu"), use(2, "03-20", customer="eu"))
    with pytest.raises(RetroactiveEdit):
        shop.at("03-21").customers.change("eu", parent="globex", at="2026-03-15")
    shop.customers.change("eu", Manner(retroactive=True), parent="globex", at="2026-03-15")
    assert totals(shop.close_on("04-02")) == ["1.00", "2.00"]
    shop.send(use(4, "03-14", customer="eu"), use(8, "03-15", customer="eu"))
    assert totals(shop.close_on("05-02")) == ["4.00", "8.00"]
    with pytest.raises(InvalidTerms, match="globex is invoiced for them through 2026-05-01"):
        shop.customers.change("eu", Manner(retroactive=True), parent="acme", at="2026-04-15")
    shop.customers.change("eu", parent="")
    shop.send(use(16, "05-03", customer="eu"))
    assert shop.not_billed() == [("no_subscription", None, 1)]
    assert shop.terms(shop.export_catalog()).changes == []


@pytest.mark.parametrize(
    ("aggregation", "quantity"), [("max", 12), ("unique_count", 3), ("time_weighted", 10)]
)
def test_each_child_is_measured_by_themselves(lite, aggregation, quantity):
    company(lite, "price = 1", meter=f'aggregation = "{aggregation}"\nvalue = "units"')
    lite.send(use(5, "03-01", customer="eu"), use(5, "03-01", customer="us"))
    lite.send(use(7, "03-31T23:59:59.999", customer="us"))
    lite.refresh()
    assert round(lite.usage("acme")[0].meters[0].quantity) == quantity
    assert lite.invoice_on("04-02").total == quantity


def test_childrens_seats_are_billed_in_advance_for_as_long_as_they_stay(lite, tmp_path):
    meter = 'aggregation = "time_weighted"\nvalue = "units"'
    company(lite, "price = 31", meter=meter, plan='in_advance = ["units"]')
    lite.send(use(2, "03-01", customer="eu"), use(1, "03-01", customer="us"))
    assert shares(*lite.close().issued) == {"eu": "62.00", "us": "31.00"}
    lite.send(use(3, "03-22", customer="us"))
    assert shares(*lite.close().issued) == {"us": "20.00"}
    lite.customers.change("eu", parent="")
    assert shares(*lite.close().issued) == {"eu": "-20.00"}
    assert shares(lite.invoice_on("04-02")) == {"us": "93.00"}
    assert_proven(lite, tmp_path)


def test_a_default_subscription_gives_way_to_a_parent_whose_own_begins_with_the_child(lite):
    default = '[default_subscription]\nplan = "basic"\nstart = 2026-03-01\n[customers.globex]'
    lite.at("03-01").terms(catalog(more=default))
    lite.send(use(1, "03-10", customer="eu"))
    lite.at("03-15").customers.change("eu", parent="globex")
    lite.send(use(2, "03-20", customer="eu"))
    issued = lite.close_on("04-02").issued
    assert {its.customer: its.total for its in issued} == {"eu": 1, "acme": 0, "globex": 2}


def test_a_childs_unreadable_event_blocks_the_parent_and_is_named(lite):
    company(lite).send(use("many", "03-10", customer="us", id="odd"))
    (blocked,) = lite.close_on("04-02").blocked
    assert (blocked.customer, "odd" in blocked.reason) == ("acme", True)


def test_a_backfill_for_a_child_is_worth_what_the_parent_would_pay(lite):
    company(lite, "price = 1").close_on("04-02")
    lite.send(use(3, "03-10", customer="us"), backfill="old")
    assert [(its.customer, its.amount) for its in lite.backfills.show("old").worth] == [("acme", 3)]


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ('[customers.x]\nparent = "acne"', "there is no customer 'acne'.*acme"),
        ('[customers.x]\nparent = "eu"', "they pay for x"),
        ('[customers.x]\nparent = "x"', "their own parent"),
        ('[customers.globex]\nparent = "acme"\n' + GLOBEX, "would run while acme pays"),
    ],
)
def test_mistakes_are_named(lite, more, problem):
    with pytest.raises(InvalidTerms, match=problem):
        company(lite, more=more + "\n")


def test_a_childs_portal_and_evidence_show_only_their_own(site, tmp_path):
    shop = site.shop
    shop.terms(
        catalog(TIERS, plan="fee = 777", more=CHILDREN.replace("us]", "secret]")), retroactive=True
    )
    shop.send(use(80, "03-10", customer="eu"), use(70, "03-11", "hidden", customer="secret"))
    number = shop.invoice_on("04-02").number
    shop.send(use(3, "04-02", customer="eu"), use(4321, "04-02", customer="secret"))
    home, visitor = shop.portal.create("eu").path, site.with_key(None)
    pages = [visitor.get(home).text, visitor.get(f"{home}/invoices/{number}").text]
    assert all("66.67" in page for page in pages)
    assert visitor.get(f"{home}/invoices/{number}/lines/2").status_code == 404
    assert visitor.get(f"{home}/invoices/{number}/pdf").status_code == 200
    (path := tmp_path / "eu.zip").write_bytes(
        visitor.get(f"{home}/invoices/{number}/evidence").content
    )
    assert (verify_bundle(path).mismatches, verify_bundle(path).events) == ([], 1)
    with zipfile.ZipFile(path) as bundle:
        pages += (
            bundle.read(name).decode() for name in ("invoice.json", "terms.json", "events.csv")
        )
    for word in ("secret", "hidden", "58.33", "125.00", "777.00", '"777"', '"150"', "4,32"):
        assert [page for page in pages if word in page] == [], word


def test_the_commands(cli):
    cli.at("03-01")("init --sandbox")
    cli(f"apply {write('billing.toml', catalog(TIERS))}")
    cli("customers add eu --parent acme")
    cli("customers add eu --parent acme")
    cli("customers add us --parent acme --at 2026-03-05")
    cli("customers change acme --pooled tiers")
    assert "eu, us" in cli("customers show acme").stdout
    events = [use(80, "03-10", "a", customer="eu"), use(70, "03-11", "a", customer="us")]
    cli.at("04-02")(f"ingest {write('usage.jsonl', events)}")
    cli("close --through 2026-04-01")
    assert "66.67" in cli("invoices show INV-000001").stdout
    cli("evidence INV-000001 --customer us")
    cli("verify --bundle INV-000001-us.zip")
    assert cli.json("explain INV-000001 --against usage.jsonl")["same"] == 2
