"""The ledger, revenue, usage, reprice and simulate prices."""

import pytest
from sqlalchemy import text

from meterbook import InvalidTerms, Manner, Refused
from meterbook.events.store import segments
from scenario import catalog, lines, time, totals, use, write


def report(shop, as_of=None):
    return {
        month.month: tuple(map(str, (month.recognized, month.accrued, month.invoiced)))
        for month in shop.revenue(as_of)
    }


@pytest.fixture
def spring(shop):
    """100 in March, 7 more for March that come late, and 50 in April, which is still open."""
    shop.terms(catalog(customer='tax = "10%"'))
    shop.send(use(100, "03-10"))
    shop.close_on("04-02")
    shop.at("04-20").send(use(7, "03-31"), use(50, "04-10"))
    return shop


def test_revenue_follows_the_month_of_the_usage(spring):
    assert report(spring) == {
        "2026-03": ("100.00", "7.00", "0.00"),
        "2026-04": ("0.00", "50.00", "100.00"),
    }
    spring.close_on("05-02")
    assert report(spring) == {
        "2026-03": ("107.00", "0.00", "0.00"),
        "2026-04": ("50.00", "0.00", "100.00"),
        "2026-05": ("0.00", "0.00", "57.00"),
    }
    april = [
        (entry.account, str(entry.amount), entry.month, entry.adjustment_for_period)
        for entry in spring.ledger.journal("2026-05-01")
    ]
    assert april == [
        ("receivable", "62.70", None, None),
        ("revenue", "-50.00", "2026-04", None),
        ("revenue", "-7.00", "2026-03", time("03-01")),
        ("tax", "-5.70", None, None),
    ]


def test_an_earlier_report_is_reproduced_whatever_came_after(spring):
    then = spring.revenue()
    spring.at("04-21").send(use(500, "03-11"), use(1, "04-11"))
    spring.reviews.waive(spring.close().held[0].id, reason="our fault")
    spring.terms(
        catalog("price = 2", subscription='start = 2026-03-01\ndiscount = "50%"', plan="fee = 9"),
        retroactive=True,
    )
    spring.reprice("INV-000001", confirm=True, reason="missed")
    spring.ledger.lock("2026-03", "audited")
    spring.close_on("05-02")
    assert spring.revenue("2026-04-20") == then != spring.revenue()


def test_a_correction_to_a_locked_month_is_a_catch_up_in_the_open_one(spring):
    with pytest.raises(Refused, match="not ended"):
        spring.ledger.lock("2026-04", "early")
    spring.ledger.lock("2026-03", "audited")
    assert report(spring)["2026-04"][1] == "57.00"
    spring.close_on("05-02")
    march, april, _ = spring.revenue()
    assert (str(march.recognized), march.locked) == ("100.00", True)
    assert (str(april.recognized), april.catch_ups, april.locked) == (
        "57.00",
        {"2026-03": 7},
        False,
    )
    assert "catch-up in 2026-04 for 2026-03" in [entry.label for entry in spring.ledger.journal()]
    assert spring.reconcile().diffs == []


def test_a_period_that_spans_months_is_split_by_when_its_usage_happened(lite):
    terms = {
        "plan": "fee = 31",
        "subscription": 'start = 2026-03-22\nalign = "start"\ndiscount = "10%"',
    }
    lite.terms(catalog("price = 1, included = 20", customer='timezone = "Asia/Tokyo"', **terms))
    lite.send(use(120, "03-31T14:59"), use(10, "03-31T15:00"))
    assert totals(lite.close_on("04-23")) == ["126.90"]
    lite.send(use(10, "03-25"))
    lite.close_on("05-23")
    revenue = [
        (entry.month, str(entry.amount))
        for entry in lite.ledger.journal()
        if entry.account == "revenue"
    ]
    assert revenue == [
        ("2026-03", "-99.00"),
        ("2026-04", "-27.90"),
        ("2026-04", "-8.37"),
        ("2026-05", "-19.53"),
        ("2026-03", "-9.00"),
    ]
    assert lite.verify().mismatches == []


def spend(shop):
    return [(period_use.period, str(period_use.spend)) for period_use in shop.usage()]


def test_usage_is_exact_before_and_after_a_refresh_and_at_any_age(shop):
    shop.terms(catalog(customer='timezone = "Asia/Kolkata"', subscription="start = 2026-02-01"))
    shop.send(use(1, "02-28T18:29"), use(2, "02-28T18:30"), use(4, "03-10", "a"))
    assert spend(shop) == [("February 2026", "1.00"), ("March 2026", "6.00")]
    assert shop.refresh().buckets == 2
    shop.send(use(8, "02-03"))
    shop.events.void("acme", "use", "a", "wrong")
    for buckets in (1, 0):
        assert spend(shop) == [("February 2026", "9.00"), ("March 2026", "2.00")]
        assert shop.refresh().buckets == buckets
    assert shop.reconcile().diffs == []


def test_a_new_meter_is_filled_from_history_and_then_needs_no_events(lite, monkeypatch):
    lite.terms(catalog())
    lite.send(use(4, "03-10", user="a"), use(1, "03-11", user="a"), use(1, "03-11", user="b"))
    lite.refresh()
    lite.at("03-20").terms(
        catalog(more='[meters.users]\nevent = "use"\naggregation = "unique_count"\nvalue = "user"')
    )

    def quantities():
        (found,) = lite.usage("acme", start="2026-03-01")
        return {meter.meter: meter.quantity for meter in found.meters}

    assert quantities() == {"units": 6, "users": 2}
    lite.refresh()
    monkeypatch.setattr(segments, "fetch", None)
    assert quantities() == {"units": 6, "users": 2}


def test_usage_never_trusts_a_rollup_whose_checksum_fails(lite):
    lite.terms(catalog())
    lite.send(use(4, "03-10"), use(1, "03-11"))
    lite.refresh()
    with lite.log.database.write() as tx:
        tx.execute(text("UPDATE rollups SET body = (SELECT min(body) FROM rollups)"))
    assert spend(lite) == [("March 2026", "5.00")]


def test_reprice_shows_the_difference_and_confirming_approves_it(shop):
    shop.terms(catalog(policy="max_age_periods = 0"))
    shop.send(use(100, "03-10"))
    march = shop.invoice_on("04-02")
    shop.send(use(10, "03-11"))
    shop.terms(catalog('price = "0.5"', policy="max_age_periods = 0"))

    assert str(shop.reprice(march.number).due) == "-50.00"
    assert shop.not_billed() == [("too_old", "10.00", 1)]
    assert (
        str(shop.reprice(march.number, too_old=True, confirm=True, reason="the contract").due)
        == "-45.00"
    )

    shop.send(use(4, "03-12"))
    note = shop.invoice_on("05-02")
    assert lines(note) == [("usage", "55.00", "Mar"), ("usage", "-100.00", "Mar")]
    assert shop.not_billed() == [("too_old", "2.00", 1)]
    assert shop.history()[-1].reason == "the contract"
    assert shop.invoices.show(march.number) == march
    assert shop.reconcile().diffs == []
    assert [shop.explain(note.number, line).lines[0].event_count for line in (1, 2)] == [1, 0]


def test_reprice_applies_a_plan_change_that_was_missed(lite):
    lite.terms(catalog(more='[plans.gold]\nextends = "basic"\nfee = 31'))
    lite.close_on("04-02")
    lite.subscriptions.change("acme", "gold", Manner(retroactive=True), at="2026-03-22")
    assert str(lite.reprice("INV-000001", confirm=True, reason="signed in March").due) == "10.00"
    assert totals(lite.close_on("05-02")) == ["41.00"]


def test_reprice_takes_too_old_events_but_not_waived_ones(lite):
    lite.terms(catalog(policy="max_age_periods = 1"))
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    lite.send(use(50, "03-11"))
    (review,) = lite.close_on("05-02").held
    lite.send(use(3, "03-12"))
    lite.reviews.waive(review.id, reason="ours")
    assert str(lite.reprice("INV-000001", too_old=True).due) == "3.00"


def test_reprice_refuses_to_lose_usage_or_to_bill_it_twice(lite):
    calls = '[meters.calls]\nevent = "use"\naggregation = "count"'
    calls += '\n[plans.support]\ncurrency = "USD"\nprices = [{ meter = "calls", price = 1 }]'
    lite.terms(catalog(more=calls))
    lite.subscriptions.add("acme", "support", start="2026-03-01", end="2026-04-01")
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    lite.terms(catalog(meter='aggregation = "sum"\nvalue = "tokens"', more=calls))
    with pytest.raises(Refused, match="cannot read or price"):
        lite.reprice("INV-000001")
    lite.terms(catalog('price = 1 }, { meter = "calls", price = 1', more=calls))
    with pytest.raises(InvalidTerms, match="both bill calls"):
        lite.reprice("INV-000001")


def test_simulate_prices_with_a_new_meter_changes_nothing(spring, tmp_path):
    spring.at("05-01")
    before = spring.history(), spring.export_catalog()
    calls = '[meters.calls]\nevent = "use"\naggregation = "count"'
    other = write(
        tmp_path / "new.toml", catalog('price = "0.5" }, { meter = "calls", price = 10', more=calls)
    )

    (effect,) = spring.simulate_prices(other)

    assert (effect.customer, effect.periods) == ("acme", 2)
    assert [str(one) for one in (effect.current, effect.simulated, effect.difference)] == [
        "157.00",
        "108.50",
        "-48.50",
    ]
    assert str(spring.simulate_prices(other, start="2026-04-01")[0].simulated) == "35.00"
    assert (spring.history(), spring.export_catalog()) == before


def test_a_locked_month_keeps_what_an_open_period_had_earned_in_it(shop):
    shop.terms(catalog(plan='interval = "quarter"', subscription="start = 2026-01-01"))
    shop.send(use(100, "01-10"), use(50, "02-10"))
    shop.at("02-15").ledger.lock("2026-01", "reported")
    shop.send(use(3, "01-11"))
    assert [(month.month, str(month.accrued)) for month in shop.revenue()] == [
        ("2026-01", "100.00"),
        ("2026-02", "53.00"),
    ]
    shop.close_on("04-02")
    january, february, *_ = shop.revenue()
    assert (str(january.recognized), str(january.accrued)) == ("100.00", "0.00")
    assert (str(february.recognized), str(february.accrued), february.catch_ups) == (
        "53.00",
        "0.00",
        {"2026-01": 3},
    )
    assert shop.reconcile().diffs == []


def test_simulate_prices_compares_the_same_time_when_the_interval_differs(spring, tmp_path):
    other = write(tmp_path / "new.toml", catalog(plan='interval = "quarter"'))
    (effect,) = spring.at("05-02").simulate_prices(other)
    assert (str(effect.current), str(effect.difference)) == ("107.00", "0.00")


def test_a_month_is_not_locked_before_its_close(lite):
    lite.at("04-02").terms(catalog())
    with pytest.raises(Refused, match="have not closed, for acme"):
        lite.ledger.lock("2026-03", "reported")
    lite.ledger.lock("2026-02", "reported")
