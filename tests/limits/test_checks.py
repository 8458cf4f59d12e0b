"""Whether a request may go ahead: limits, features and reservations."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from meterbook import Refused
from meterbook.core.errors import InvalidTerms
from scenario import Shop, catalog, time, totals, use

BY_MODEL = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
IMAGES = """
    [meters.images]
    event = "image"
    aggregation = "count"
    [plans.art]
    currency = "USD"
    prices = [{ meter = "images", price = 2 }]
"""
CHILDREN = """
    [customers.eu]
    parent = "acme"
    {eu}
    [customers.us]
    parent = "acme"
"""


def left(shop, customer="acme", **asked):
    """The reason, if it is refused, and what remains."""
    check = shop.checks.check(customer, **asked)
    assert check.allowed == (check.reason is None) == (check.detail is None)
    remaining = check.remaining if check.remaining is not None else check.remaining_quantity
    return check.reason, None if remaining is None else str(remaining)


def test_a_limit_that_is_reached_refuses_until_the_next_period(shop):
    shop.terms(catalog(customer='spend_limit = 10\ntax = "20%"'))
    assert left(shop.at("03-02")) == (None, "10.00")
    shop.send(use("9.99", "03-02"))
    assert left(shop) == (None, "0.01")
    shop.send(use("0.01", "03-03"))
    assert left(shop) == ("spend_limit", "0.00")
    shop.send(use(5, "03-04"))
    assert left(shop) == ("spend_limit", "0.00")
    assert left(shop.at("04-01")) == (None, "10.00")
    assert totals(shop.close_on("04-02")) == ["18.00"]


def test_spend_has_the_fee_tiers_allowance_and_discount_but_no_top_up_to_a_minimum(lite):
    tiers = 'model = "graduated", included = 5, tiers = [{ up_to = 10, price = 2 }, { price = 1 }]'
    plan = "fee = 20\nminimum = 60\nspend_limit = 100"
    lite.terms(catalog(tiers, plan=plan, subscription='start = 2026-03-01\ndiscount = "50%"'))
    lite.send(use(5, "03-02"))
    assert left(lite) == (None, "90.00")
    lite.send(use(14, "03-03"))
    assert left(lite) == (None, "78.00")


def test_voids_corrections_and_new_terms_show_in_the_next_check(lite):
    lite.terms(catalog(plan="spend_limit = 10"))
    lite.send(use(4, "03-02", "a"), use(3, "03-02", "b"))
    assert left(lite) == (None, "3.00")
    lite.events.void("acme", "use", "a", "a test")
    assert left(lite) == (None, "7.00")
    lite.send(use(9, "03-02", "b"), correct=True, reason="recount")
    assert left(lite) == (None, "1.00")
    lite.customers.change("acme", spend_limit=50)
    assert left(lite) == (None, "41.00")
    lite.customers.change("acme", spend_limit="")
    lite.terms(catalog(plan="spend_limit = 9"))
    assert left(lite) == ("spend_limit", "0.00")


def test_with_no_limit_anyone_who_has_a_subscription_may_go_ahead(lite):
    lite.terms(catalog(subscription="start = 2026-03-01\nend = 2026-03-20"))
    assert left(lite.at("02-28")) == ("no_subscription", None)
    assert left(lite.at("03-01"), reserve=5, request_id="r") == (None, None)
    assert left(lite, "nobody") == ("no_subscription", None)
    assert left(lite.at("03-20")) == ("no_subscription", None)


def test_a_newcomer_has_the_limits_of_the_default_plan(lite):
    default = '[default_subscription]\nplan = "basic"\nstart = 2026-01-01'
    lite.terms(catalog(plan="spend_limit = 5", more=default))
    assert left(lite.at("03-10"), "new") == (None, "5.00")
    lite.send(use(2, "03-10", customer="new"), use(4, "02-10", customer="new"))
    assert left(lite, "new") == (None, "3.00")


def test_an_external_id_stands_for_its_customer_from_when_it_is_linked(lite):
    lite.terms(catalog(plan="spend_limit = 5"))
    assert left(lite.at("03-02"), "cus_1") == ("no_subscription", None)
    lite.customers.change("acme", external_ids={"stripe": "cus_1"})
    assert left(lite, "cus_1", reserve=2, request_id="r") == (None, "3.00")
    lite.send(use(1, "03-02", customer="cus_1", request_id="r"))
    assert left(lite) == (None, "4.00")


def test_prepaid_only_goes_by_what_unbilled_usage_leaves(shop):
    shop.terms(catalog(customer="prepaid_only = true"))
    assert left(shop.at("03-01")) == ("balance", "0.00")
    shop.prepaid.add("acme", 10, "top-up")
    shop.send(use(12, "03-02"))
    assert left(shop) == ("balance", "0.00")
    shop.prepaid.add("acme", 10, "top-up")
    assert left(shop) == (None, "8.00")
    assert left(shop.at("04-01")) == (None, "8.00")
    assert totals(shop.close_on("04-02")) == ["0.00"]
    assert left(shop) == (None, "8.00")
    shop.prepaid.revoke(2, "refund")
    assert left(shop) == ("balance", "0.00")


def test_late_usage_and_expiry_take_from_the_balance(lite):
    lite.terms(catalog(customer="prepaid_only = true"))
    lite.at("03-01").prepaid.add("acme", 10, "top-up", expires="2026-04-10T12:00:00")
    lite.close_on("04-02")
    assert left(lite) == (None, "10.00")
    lite.send(use("0.50", "03-30"))
    assert left(lite.at("04-10T11:59")) == (None, "9.50")
    assert left(lite.at("04-10T12:00")) == ("balance", "0.00")


def test_a_plans_credit_in_credits_is_a_balance_in_money(lite):
    plan = 'prepaid_only = true\ncredit_rate = "0.01"\ncredit = { credits = 1000 }'
    lite.terms(catalog("price = 5", plan=plan))
    lite.send(use(20, "03-02"))
    assert left(lite) == (None, "9.00")
    assert left(lite.at("04-01")) == (None, "10.00")


def test_limited_credit_counts_only_for_the_usage_that_it_can_pay(lite):
    lite.terms(catalog(meter=BY_MODEL, customer="prepaid_only = true"))
    lite.at("03-01").prepaid.add("acme", 7, "launch", free=True, where={"model": "new*"})
    assert left(lite) == ("balance", "0.00")
    assert left(lite, meter="units", dimensions={"model": "old"}) == ("balance", "0.00")
    assert left(lite, meter="units", dimensions={"model": "new-1"}) == (None, "7.00")


def test_a_commitments_overage_counts_as_spend(lite):
    commitment = 'start = 2026-03-01, end = 2026-04-01, amount = 10, overage = "150%"'
    lite.terms(catalog(customer=f"spend_limit = 30\ncommitments = [{{ {commitment} }}]"))
    lite.send(use(20, "03-02"))
    assert left(lite) == (None, "5.00")


@pytest.mark.parametrize("event", [{"units": 1, "model": "new"}, {"units": "many", "model": "a"}])
def test_usage_that_cannot_be_priced_refuses_only_under_a_limit(lite, event):
    lite.terms(catalog('price = 1, where = { model = "a" }', meter=BY_MODEL))
    lite.send(use(at="03-02", id="odd", **event))
    assert left(lite) == (None, None)
    lite.customers.change("acme", spend_limit=10)
    assert left(lite, reserve=1, request_id="r") == ("unpriced", "10.00")
    lite.events.void("acme", "use", "odd", "a test")
    assert left(lite) == (None, "10.00")


def test_a_meter_that_the_plan_does_not_price_is_refused_under_a_limit(lite):
    lite.terms(catalog(plan="spend_limit = 10", more=IMAGES))
    assert left(lite.at("03-02"), meter="images") == ("unpriced", None)
    with pytest.raises(Refused, match="no meter 'image'; did you mean 'images'"):
        left(lite, meter="image")


def test_a_model_with_no_price_is_refused_before_it_is_used(lite):
    meter = f"""{BY_MODEL.replace('"]', '", "size"]')}
        derive = {{ model = "lower(model)", size = "if(units > 9, 'long', 'short')" }}"""
    price = 'price = 1, where = { model = "a1", size = "short" }'
    lite.terms(catalog(price, meter=meter, plan="spend_limit = 10"))
    asked = [{"model": "A1"}, {"size": "short"}, {"model": "b"}, {"model": "a1", "units": "10"}]
    reasons = [left(lite.at("03-02"), meter="units", dimensions=its)[0] for its in asked]
    assert reasons == [None, None, "unpriced", "unpriced"]
    with pytest.raises(Refused, match="no dimension 'modle'; did you mean 'model'"):
        left(lite, meter="units", dimensions={"modle": "a"})


@pytest.mark.parametrize(
    ("limit", "later", "remaining"),
    [
        ("spend_limit = 100", "fee = 5_000\nspend_limit = 9_000", "96.00"),
        ("prepaid_only = true\ncredit = { amount = 10 }", "credit = { amount = 900 }", "6.00"),
        ("prepaid_only = true\ncredit = { amount = 62 }", "credit = { amount = 31 }", "46.00"),
    ],
)
def test_a_change_that_is_yet_to_come_brings_no_fee_and_no_credit(lite, limit, later, remaining):
    lite.terms(catalog(plan=limit, more=f'[plans.next]\nextends = "basic"\n{later}'))
    lite.send(use(4, "03-02"))
    lite.subscriptions.change("acme", plan="next", at="2026-03-20")
    assert left(lite) == (None, remaining)


def test_an_allowance_that_a_downgrade_will_take_away_cannot_be_spent(lite):
    less = '[plans.less]\ncurrency = "USD"\nprices = [{ meter = "units", price = 1 }]'
    lite.terms(catalog("price = 1, included = 310", customer="spend_limit = 200", more=less))
    lite.send(use(300, "03-03"))
    lite.subscriptions.change("acme", plan="less", at="2026-03-17")
    assert left(lite) == (None, "60.00")
    assert totals(lite.close_on("04-02")) == ["140.00"]


def test_a_reservation_for_one_model_holds_that_models_credit(lite):
    lite.terms(catalog(meter=BY_MODEL, customer="prepaid_only = true"))
    for model in "xy":
        lite.at("03-01").prepaid.add("acme", 10, "launch", free=True, where={"model": model})

    def reserving(model, request_id):
        asked = {"meter": "units", "dimensions": {"model": model}, "request_id": request_id}
        return left(lite, reserve=10, **asked)[0]

    assert [reserving("x", "a"), reserving("x", "b"), reserving("y", "c")] == [
        None,
        "balance",
        None,
    ]
    assert [reserving("x", "a"), reserving("z", "a")] == [None, "balance"]


def test_money_is_held_beside_a_quota_on_a_meter_with_no_price(lite):
    lite.terms(catalog(plan="spend_limit = 10\nquotas = { images = 5 }", more=IMAGES))
    asked = {"meter": "images", "reserve": 6, "reserve_quantity": 1}
    assert left(lite.at("03-02"), **asked, request_id="a") == (None, "4.00")
    assert left(lite, **asked, request_id="b") == ("spend_limit", "4.00")
    assert left(lite, meter="units") == (None, "4.00")


def test_a_misspelt_option_is_not_ignored(lite):
    lite.terms(catalog())
    with pytest.raises(Refused, match="no option 'meter'; did you mean 'meters'"):
        lite.prepaid.add("acme", 5, "for one meter", meter=["units"])
    with pytest.raises(Refused, match="no option 'descripton'"):
        lite.one_offs.charge("acme", 5, "setup", descripton="Setup")
    with pytest.raises(Refused, match="no option 'reserved'"):
        lite.checks.check("acme", reserved=1)


def test_a_yearly_fee_is_not_part_of_a_months_spend(lite):
    yearly = '[plans.support]\ncurrency = "USD"\ninterval = "year"\nfee = 1200'
    lite.terms(catalog(customer="spend_limit = 100\nquotas = { images = 3 }", more=IMAGES + yearly))
    lite.at("03-01").subscriptions.add("acme", "support")
    lite.send(use(30, "03-02"), use(None, "03-02", type="image"))
    assert [left(lite), left(lite, meter="images")] == [(None, "70.00"), (None, "2")]
    lite.customers.change("acme", prepaid_only=True)
    lite.prepaid.add("acme", 50, "top-up")
    assert left(lite) == (None, "20.00")
    assert left(lite.at("04-01"), meter="images") == (None, "3")


def test_a_reservation_holds_only_what_its_meter_would_use(lite):
    lite.terms(catalog(plan="spend_limit = 10", customer="prepaid_only = true", more=IMAGES))
    lite.at("03-01").subscriptions.add("acme", "art")
    lite.prepaid.add("acme", 20, "for images", meters=["images"])
    lite.prepaid.add("acme", 15, "for anything")
    assert left(lite, meter="images", reserve=20, request_id="a") == (None, "15.00")
    assert left(lite, meter="units") == (None, "10.00")
    assert left(lite, meter="images", reserve=9, request_id="b") == (None, "6.00")
    assert left(lite, meter="units") == (None, "6.00")


@pytest.mark.parametrize("limit", ["spend_limit = 10", "prepaid_only = true"])
def test_usage_that_a_fast_clock_puts_in_the_next_period_counts(lite, limit):
    lite.terms(catalog(customer=limit))
    lite.at("03-31T23:50").prepaid.add("acme", 10, "top-up")
    assert left(lite) == (None, "10.00")
    lite.send(use(7, "04-01T00:01", request_id="r"))
    assert left(lite.at("03-31T23:59")) == (None, "3.00")
    lite.send(use(3, "04-01T00:01"))
    assert left(lite.at("03-31T23:59"))[1] == "0.00"


def test_a_plans_limit_is_on_its_subscription_and_a_customers_on_all(lite):
    lite.terms(catalog(plan="spend_limit = 10", more=IMAGES))
    lite.at("03-01").subscriptions.add("acme", "art")
    lite.send(use(10, "03-02"), use(None, "03-02", type="image"))
    assert left(lite) == left(lite, meter="units") == ("spend_limit", "0.00")
    assert left(lite, meter="images") == (None, None)
    lite.customers.change("acme", spend_limit=15)
    assert left(lite, meter="images") == left(lite) == (None, "3.00")


def test_a_quota_holds_for_its_meter_priced_or_not(lite):
    lite.terms(catalog(plan="quotas = { images = 2 }", more=IMAGES))
    lite.send(use(None, "03-02", type="image"))
    asked = {"meter": "images", "reserve_quantity": 1}
    assert left(lite, **asked, request_id="a") == (None, "0")
    assert left(lite, **asked, request_id="b") == ("quota", "0")
    assert left(lite) == ("quota", None)
    assert left(lite, meter="units") == (None, None)
    lite.customers.change("acme", quotas={"images": 5})
    assert left(lite, meter="images") == (None, "3")


def test_features_follow_the_plan_and_a_customer_may_have_more(lite):
    pro = '[plans.pro]\nextends = "basic"\nfeatures = ["sso"]'
    lite.terms(catalog(plan='features = ["api"]', more=pro))
    lite.at("03-02").subscriptions.change("acme", plan="pro", at="2026-03-02T06:00:00")
    features = lambda: [left(lite, feature=name)[0] for name in ("api", "sso", "beta")]  # noqa: E731
    assert features() == [None, "feature", "feature"]
    lite.at("03-02T06:00")
    assert features() == [None, None, "feature"]
    lite.customers.change("acme", features=["beta"])
    assert features() == [None, None, None]


def test_a_child_counts_toward_its_parents_limit_and_its_own(shop):
    shop.terms(catalog(customer="spend_limit = 10", more=CHILDREN.format(eu="spend_limit = 4")))
    shop.at("03-02")
    assert [left(shop, name)[1] for name in ("acme", "eu", "us")] == ["10.00", "4.00", "10.00"]
    shop.send(use(3, "03-02", customer="eu"), use(2, "03-02", customer="us"))
    assert left(shop, "us", reserve=3, request_id="r") == (None, "2.00")
    assert [left(shop, name)[1] for name in ("acme", "eu", "us")] == ["2.00", "1.00", "2.00"]
    shop.send(use(5, "03-02", customer="us", request_id="r"))
    assert left(shop, "eu") == ("spend_limit", "0.00")


def test_a_childs_own_credit_is_not_its_siblings(lite):
    lite.terms(catalog(customer="prepaid_only = true", more=CHILDREN.format(eu="")))
    lite.at("03-01").prepaid.add("eu", 5, "theirs")
    lite.prepaid.add("acme", 2, "everyone's")
    assert left(lite, "eu", reserve=6, request_id="r") == (None, "1.00")
    assert left(lite, "us") == (None, "1.00")


@pytest.fixture
def ten(shop):
    shop.terms(catalog(customer="prepaid_only = true"))
    shop.at("03-02").prepaid.add("acme", 10, "top-up")
    return shop


def test_the_event_takes_the_place_of_its_reservation(ten):
    assert left(ten, reserve=4, request_id="a") == (None, "6.00")
    assert left(ten, reserve=7, request_id="b") == ("balance", "6.00")
    assert left(ten, reserve=6, request_id="b") == (None, "0.00")
    assert left(ten) == ("balance", "0.00")
    assert left(ten, reserve=4, request_id="a") == (None, "0.00")
    ten.send(use("1.50", "03-02", request_id="a"))
    assert left(ten) == left(ten, reserve=4, request_id="a") == (None, "2.50")
    assert [ten.checks.release("acme", name) for name in "abb"] == [False, True, False]
    assert left(ten) == (None, "8.50")


def test_a_request_whose_event_came_first_reserves_nothing(ten):
    ten.send(use(1, "03-02", request_id="a"))
    assert left(ten, reserve=4, request_id="a") == left(ten) == (None, "9.00")


def test_a_reservation_times_out_and_its_usage_is_still_billed(ten):
    check = ten.checks.check("acme", reserve=10, request_id="a", expires_in="30s")
    assert check.reserved_until == time("03-02T00:00:30")
    assert left(ten.at("03-02T00:00:29")) == ("balance", "0.00")
    assert left(ten.at("03-02T00:00:30"), reserve=10, request_id="b") == (None, "0.00")
    ten.send(use(8, "03-02", request_id="a"), use(8, "03-02", request_id="b"))
    ten.at("03-03").compact()
    assert totals(ten.close_on("04-02")) == ["6.00"]


def test_a_reservation_can_grow_and_stays_if_it_cannot(ten):
    assert left(ten, reserve="0.004", request_id="a") == (None, "9.996")
    assert left(ten, reserve=9, request_id="a") == (None, "1.00")
    assert left(ten, reserve=11, request_id="a")[0] == "balance"
    assert left(ten) == (None, "1.00")


def test_a_balance_of_ten_allows_ten_however_many_race(ten):
    def serve(number):
        with Shop(ten.location) as own:
            own.at("03-02")
            asked = [f"{number}-{turn}" for turn in range(4)]
            for request in asked:
                if own.checks.check("acme", reserve="1.00", request_id=request).allowed:
                    own.send(use(1, "03-02", request_id=request))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(serve, range(6)))
    assert str(ten.usage("acme")[0].spend) == "10.00"


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"reserve": 1}, "needs --request-id"),
        ({"reserve": "-1", "request_id": "r"}, "must not be negative"),
        ({"reserve": 1.5, "request_id": "r"}, "not an exact number"),
        ({"reserve": 1, "request_id": "undefined"}, "is no id"),
        ({"reserve": 1, "request_id": "r", "expires_in": "2d"}, "from 1s to 1d"),
        ({"reserve_quantity": 1, "request_id": "r"}, "needs --meter"),
    ],
)
def test_a_question_that_cannot_be_meant_is_refused(lite, asked, words):
    with pytest.raises(Refused, match=words):
        lite.checks.check("acme", **asked)


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"plan": "quotas = { unit = 1 }"}, "plans.basic.quotas.unit: .* did you mean 'units'"),
        ({"customer": "quotas = { unit = 1 }"}, "customers.acme.quotas.unit: there is no meter"),
        ({"plan": "fee = 20\nspend_limit = 10"}, "is less than the fee"),
        ({"customer": "top_up = { below = 1, amount = 5 }"}, "top_up.cap: is required"),
        ({"more": CHILDREN.format(eu="invoice_threshold = 5")}, "give it to acme"),
    ],
)
def test_limits_that_could_not_work_are_refused(lite, terms, words):
    with pytest.raises(InvalidTerms, match=words):
        lite.terms(catalog(**terms))


def test_limits_by_command_survive_an_export(lite, cli):
    lite.terms(catalog())
    cli.at("03-02").env["METERBOOK_BOOKS"] = lite.location
    top_up = "--top-up below=5 --top-up amount=20 --top-up cap=40"
    cli(f"customers change acme --spend-limit 9 --quota units=7 --feature sso {top_up}")
    assert lite.apply_text(lite.export_catalog()).changes == []
    assert cli.json("limits check acme --reserve 9 --request-id r")["remaining"] == "0.00"
    assert "nothing is left of the spend limit" in cli("limits check acme", 1).stdout
    cli("limits release acme --request-id r")
    assert cli.json("limits act")["issued"] == ["INV-000001"]
    cli('customers change acme --spend-limit "" --quota "" --feature "" --top-up ""')
    assert not lite.customers.show("acme").is_watched
