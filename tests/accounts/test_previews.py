"""The money preview of an edit is what the closes that follow go on to issue."""

from datetime import timedelta
from decimal import Decimal

import pytest

from meterbook.core.errors import Refused, RetroactiveEdit
from meterbook.operations.accounts import Ending, NewSubscription, Resumption, SubscriptionChange
from scenario import ANY_SIZE, catalog, first_on, long, time, use

pytestmark = first_on("sqlite")

PLANS = """
    [meters.seats]
    event = "seats"
    aggregation = "time_weighted"
    value = "units"
    [plans.pro]
    currency = "USD"
    fee = "199.99"
    fee_timing = "advance"
    credit = { amount = 20, rollover = 1 }
    prices = [{ meter = "units", price = "0.37", included = 10 }]
    [plans.yearly]
    currency = "USD"
    interval = "year"
    fee = 999
    fee_timing = "advance"
    prices = [{ meter = "units", price = "0.2" }]
    [plans.team]
    currency = "USD"
    in_advance = ["seats"]
    prices = [{ meter = "seats", price = "9.99" }]
"""
EDITS = {
    "plan now": SubscriptionChange(customer="acme", plan="pro"),
    "plan at the period's end": SubscriptionChange(customer="acme", plan="pro", at="period-end"),
    "plan on a date": SubscriptionChange(customer="acme", plan="pro", at="2026-05-11"),
    "plan in the past": SubscriptionChange(
        customer="acme", plan="pro", at="2026-04-03", retroactive=True
    ),
    "another interval": SubscriptionChange(customer="acme", plan="yearly"),
    "discount": SubscriptionChange(customer="acme", discount="12.5%"),
    "end now": Ending(customer="acme"),
    "end at the period's end": Ending(customer="acme", at="period-end"),
    "end where it is invoiced": Ending(customer="acme", at="2026-04-01", retroactive=True),
    "add": NewSubscription(customer="acme", plan="team"),
    "add later": NewSubscription(customer="acme", plan="team", start="2026-05-09", align="start"),
}


def in_april(shop, timing):
    """With tax, a grant, a waiting one-off and late usage, which all end up on some document."""
    plan = f'fee = "49.99"\nfee_timing = "{timing}"'
    shop.terms(catalog(policy=ANY_SIZE, plan=plan, customer='tax = "8.875%"', more=PLANS))
    shop.send(use(100, "03-10"))
    shop.close_on("04-02")
    shop.prepaid.add("acme", 30, "goodwill", free=True)
    shop.send(use(7, "03-30"), use(41, "04-02"), use(3, "04-05", type="seats"), use(23, "04-12"))
    shop.one_offs.charge("acme", "5.55", "setup")
    shop.close_on("04-14T09:30:07")


def issued_until(shop, last):
    """As a server would: at once, and then whenever something falls due."""
    issued, day = [], shop.now.replace(hour=0, minute=0, second=0)
    times = [day + timedelta(days=n, hours=h) for n in range(1, 70) for h in (0, 6)]
    for at in [shop.now, *(at for at in times if at.day in (1, 9, 11) and at <= last)]:
        issued += shop.close_on(at.isoformat()).issued
    return issued


def amounts(document):
    return document.purpose, document.period_start, document.total


@pytest.mark.parametrize(
    ("timing", "extra"),
    [
        ("advance", None),
        ("arrears", None),
        long("advance", "combined"),
        long("advance", "committed"),
    ],
)
@pytest.mark.parametrize("name", EDITS)
def test_the_documents_that_are_issued_equal_the_preview(shop, name, timing, extra):
    in_april(shop, timing)
    if extra == "combined":
        shop.customers.change("acme", combine_invoices=True)
    elif extra == "committed":
        terms = {"start": "2026-04-01", "end": "2026-06-01", "amount": 900, "invoice": "as_used"}
        shop.commitments.add("acme", **terms)
    preview = EDITS[name].preview(shop).money
    shop.at("04-14T09:41")
    EDITS[name].run_as_previewed(shop, preview.id)
    last = time("06-01T06:00")
    issued = issued_until(shop, last)
    promised = [its for its in preview.documents if its.total.after is not None]
    due = [its.document for its in promised if its.document.issued_at <= last]
    assert due
    for document in due:
        (same,) = (its for its in issued if amounts(its) == amounts(document))
        assert [(n.description, n.amount) for n in same.lines] == [
            (n.description, n.amount) for n in document.lines
        ]
    gone = {its.document.period_start for its in preview.documents if its.total.after is None}
    assert name.startswith("add") or not gone & {
        its.period_start for its in issued if its.purpose == "period"
    }


@pytest.mark.parametrize("timing", ["advance", "arrears"])
def test_things_as_they_are_is_what_is_issued_if_nothing_is_changed(shop, timing):
    in_april(shop, timing)
    documents = EDITS["plan now"].preview(shop).money.documents
    expected = [its.total.before for its in documents if its.total.before is not None]
    assert [its.total for its in issued_until(shop, time("06-01T06:00"))] == expected


def test_a_default_subscription_gives_way_in_the_preview(shop):
    default = '[default_subscription]\nplan = "basic"\nstart = 2026-03-01'
    shop.terms(catalog(plan="fee = 31", more=PLANS + default))
    shop.send(use(5, "03-02", customer="new"))
    request = NewSubscription(customer="new", plan="pro")
    preview = request.preview(shop.at("03-11")).money
    request.run_as_previewed(shop, preview.id)
    issued = [its for its in issued_until(shop, time("05-01T06:00")) if its.customer == "new"]
    promised = [its.total.after for its in preview.documents if its.total.after is not None]
    assert sorted(its.total for its in issued) == sorted(promised)
    assert Decimal("15.00") in promised


def test_an_edit_is_made_as_previewed_or_not_at_all(shop):
    in_april(shop, "arrears")
    request = EDITS["discount"]
    preview = request.preview(shop).money
    reaching_back = SubscriptionChange(customer="acme", discount="12.5%", retroactive=True)
    with pytest.raises(Refused, match="changed since the preview"):
        reaching_back.run_as_previewed(shop, preview.id)
    for stale in (preview.id, "", "x.y", "9" * 30):
        with pytest.raises(Refused, match="too old"):
            request.run_as_previewed(shop.at("04-14T09:46"), stale)
    preview = request.preview(shop).money
    shop.subscriptions.end("acme", at="period-end")
    with pytest.raises(Refused, match="changed since the preview"):
        request.run_as_previewed(shop, preview.id)
    assert shop.subscriptions.list("acme")[0].changes == ()


def test_the_past_needs_a_confirmation_even_where_the_charge_so_far_stays(shop):
    in_april(shop, "arrears")
    request = NewSubscription(customer="acme", plan="team", start="2026-04-10")
    preview = request.preview(shop).money
    assert preview.changes_the_past
    with pytest.raises(RetroactiveEdit):
        request.run_as_previewed(shop, preview.id)
    assert Resumption(customer="acme").preview(shop).money.since is None


def test_a_hold_hides_no_money_and_a_blocked_period_has_no_amount(shop):
    in_april(shop, "arrears")
    shop.customers.change("acme", hold=True)
    assert len(EDITS["end now"].preview(shop).money.documents) == 2
    shop.terms(
        catalog(plan='fee = "49.99"', more=PLANS, policy="review_charge_above = 1"),
        retroactive=True,
        overwrite=True,
    )
    preview = EDITS["end now"].preview(shop).money
    assert preview.blocked
    assert preview.documents == []
