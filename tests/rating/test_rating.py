from zoneinfo import ZoneInfo

import pytest

from meterbook.core.periods import Calendar
from scenario import SIGNED, catalog, lines, time, totals, use

APRIL = "start = 2026-04-01"
CHANGE = APRIL + '\nchanges = [{ at = 2026-04-11, plan = "next" }]'


def test_fee_discount_minimum_and_tax_in_a_partial_period(lite):
    partial = 'start = 2026-04-21\ndiscount = "10%"'
    lite.terms(
        catalog(plan="fee = 30\nminimum = 100", customer='tax = "8.5%"', subscription=partial)
    )
    lite.send(use(5, "04-25"), use(50, "04-20"))
    assert lines(lite.invoice_on("05-02")) == [
        ("fee", "10.00"),
        ("usage", "5.00"),
        ("discount", "-1.50"),
        ("minimum", "19.83"),
        ("tax", "2.83"),
    ]


def test_a_plan_change_slices_the_area_under_a_level(lite):
    meter, same = SIGNED.replace("sum", "time_weighted"), '[plans.next]\nextends = "basic"'
    lite.terms(catalog("price = 3", meter=meter, subscription=CHANGE, more=same))
    lite.send(use(30, "04-05"), use(60, "04-17"))
    assert lines(lite.invoice_on("05-02")) == [("usage", "18.00"), ("usage", "102.00")]


def test_each_slice_has_its_own_prices_fee_and_minimum_and_the_last_has_the_policy(lite):
    upgrade = """[plans.next]
        extends = "basic"
        fee = 90
        minimum = 150
        prices = [{ meter = "units", price = 2, included = 10 }]
        policy = { grace = "3d" }"""
    lite.terms(catalog(plan="fee = 30", subscription=CHANGE, more=upgrade))
    lite.send(use(8, "04-10T23:59:59.999999"), use(6, "04-11"))
    assert lite.close_on("05-03").issued == []
    assert lines(lite.invoice_on("05-04")) == [
        ("fee", "10.00"),
        ("usage", "8.00"),
        ("fee", "60.00"),
        ("usage", "0.00"),
        ("minimum", "22.00"),
    ]


def test_dated_price_changes_follow_each_other_on_the_customers_clock(lite):
    dated = """
        [plans.spring]
        extends = "basic"
        replaces = "basic"
        from = 2026-04-01
        prices = [{ meter = "units", price = 2 }]
        [plans.summer]
        extends = "basic"
        replaces = "spring"
        from = 2026-05-16
        prices = [{ meter = "units", price = 3 }]"""
    lite.terms(catalog(customer='timezone = "Asia/Tokyo"', more=dated))
    lite.send(*(use(1, at) for at in ("03-31T14:59", "03-31T15:00", "05-10", "05-20")))
    assert [lines(invoice) for invoice in lite.close_on("06-02").issued] == [
        [("usage", "1.00")],
        [("usage", "2.00")],
        [("usage", "2.00"), ("usage", "3.00")],
    ]


@pytest.mark.parametrize(
    ("interval", "zone", "at", "start", "end"),
    [
        ("hour", "Asia/Kolkata", "03-10T10:00", "03-10T09:30", "03-10T10:30"),
        ("hour", "America/New_York", "11-01T06:30", "11-01T06:00", "11-01T07:00"),
        ("day", "America/New_York", "03-08T12:00", "03-08T05:00", "03-09T04:00"),
        ("day", "America/Santiago", "09-06T12:00", "09-06T04:00", "09-07T03:00"),  # no midnight
        ("day", "America/Havana", "11-01T05:30", "11-01T04:00", "11-02T05:00"),  # two midnights
        ("week", "UTC", "03-15T23:59", "03-09", "03-16"),
        ("quarter", "Europe/Berlin", "05-15", "03-31T22:00", "06-30T22:00"),
        ("year", "UTC", "2028-02-29", "2028-01-01", "2029-01-01"),
    ],
)
def test_calendar_periods(interval, zone, at, start, end):
    for anchor in ("2025-02-14T17:45:10", at):
        period = Calendar(interval, "calendar", time(anchor), ZoneInfo(zone)).period_at(time(at))
        assert (period.start, period.end) == (time(start), time(end))


def test_hourly_periods_each_get_an_invoice(lite):
    lite.terms(catalog(plan='interval = "hour"', policy='grace = "0s"'))
    lite.send(*(use(hour, f"03-01T{hour:02}:30") for hour in range(5)))
    assert totals(lite.close_on("03-01T04:59")) == ["0.00", "1.00", "2.00", "3.00"]


def test_zero_decimal_currency(shop):
    shop.terms(catalog("price = 450", currency="JPY"))
    shop.send(use(3, "03-10"))
    assert totals(shop.close_on("04-02")) == ["1350"]


def test_tax_rounded_by_line(lite):
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["kind"]'
    prices = ' }, { meter = "units", '.join(
        f'where = {{ kind = "{k}" }}, price = 0.05' for k in "abc"
    )
    lite.terms(catalog(prices, meter=meter, customer='tax = "10%"'))
    lite.send(*(use(1, "03-10", kind=kind) for kind in "abc"))
    assert lines(lite.invoice_on("04-02")) == [*[("usage", "0.05")] * 3, ("tax", "0.02")]


def test_floor_here_round_there(lite):
    lite.terms(catalog(meter=SIGNED))
    lite.send(use("-4.3499999999999996", "03-10"))
    note = lite.invoice_on("04-02")
    assert (note.kind, lines(note), str(note.total)) == (
        "credit_note",
        [("usage", "-4.35")],
        "-4.35",
    )


def test_more_usage_costs_less(shop):
    shop.terms(catalog('model = "volume", tiers = [{ up_to = 15, price = 10 }, { price = 5 }]'))
    shop.send(use(15, "03-10"))
    assert totals(shop.close_on("04-02")) == ["150.00"]
    shop.send(use(1, "03-11"))
    (review,) = shop.close().held
    assert str(review.amount) == "-70.00"
    shop.reviews.approve(review.id, reason="the cheaper tier")
    note = shop.invoice_on("05-02")
    assert (note.number, lines(note)[-1]) == ("CN-000001", ("usage", "-70.00", "Mar"))
