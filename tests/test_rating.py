from zoneinfo import ZoneInfo

import pytest

from meterbook.core.periods import Calendar
from scenario import ANY_SIZE, SIGNED, catalog, lines, time, totals, use

TIERS = "tiers = [{ up_to = 10, price = 2, flat = 5 }, { price = 1, flat = 7 }]"
GRADUATED, VOLUME = f'model = "graduated", {TIERS}', f'model = "volume", {TIERS}'
PACKAGE = 'model = "package", size = 100, price = 3'
APRIL = "start = 2026-04-01"
CHANGE = APRIL + '\nchanges = [{ at = 2026-04-11, plan = "next" }]'


@pytest.mark.parametrize(
    ("price", "units", "total"),
    [
        ("price = 0.005", 1, "0.01"),
        ("price = 0.005", -1, "-0.01"),
        ("price = 0.004", -1, "0.00"),
        ("price = 1, per = 3", 2, "0.67"),
        ("price = 1, included = 5", 3, "0.00"),
        ("price = 1, included = 5", -3, "0.00"),
        ("price = 1, included = 5", 8, "3.00"),
        (GRADUATED, 10, "25.00"),
        (GRADUATED, "10.5", "32.50"),
        (GRADUATED, -4, "5.00"),
        (GRADUATED + ", included = 5, per = 10", 15, "7.00"),
        (VOLUME, 0, "5.00"),
        (VOLUME, 10, "25.00"),
        (VOLUME, 11, "18.00"),
        (PACKAGE, 0, "0.00"),
        (PACKAGE, 100, "3.00"),
        (PACKAGE, "100.000000000001", "6.00"),
        (PACKAGE, -150, "0.00"),
        ('price = "123456789.123456789"', 10**17, "12345678912345678900000000.00"),
    ],
)
def test_price_models(lite, price, units, total):
    lite.terms(catalog(price, meter=SIGNED, policy=ANY_SIZE))
    lite.send(use(units, "03-10"))
    assert totals(lite.close_on("04-02")) == [total]


@pytest.mark.parametrize(("currency", "total"), [("JPY", "2"), ("eur", "1.50"), ("KWD", "1.501")])
def test_a_line_rounds_to_its_currencys_minor_unit(lite, currency, total):
    lite.terms(catalog(currency=currency))
    lite.send(use("1.5005", "03-10"))
    assert totals(lite.close_on("04-02")) == [total]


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


@pytest.mark.parametrize(
    ("aggregation", "price", "before", "after", "amounts"),
    [
        # f(8) = 21, f(14) = 36 and f(0) = 5, of which the slices take a third and two thirds.
        ("sum", GRADUATED, 8, 6, ["17.67", "18.33"]),
        ("sum", "price = 1, included = 10", 8, 6, ["0.00", "4.00"]),
        ("sum", PACKAGE, 60, 30, ["3.00", "0.00"]),
        ("sum", VOLUME, 8, 6, ["12.00", "9.00"]),
        ("sum", VOLUME, 20, -6, ["7.00", "14.00"]),
        ("sum", VOLUME, 0, 0, ["1.67", "3.33"]),
        ("max", "price = 3", 8, 6, ["8.00", "16.00"]),
        ("time_weighted", "price = 3", 30, 60, ["18.00", "102.00"]),
    ],
)
def test_a_plan_change_slices_the_period(lite, aggregation, price, before, after, amounts):
    meter = SIGNED.replace("sum", aggregation)
    lite.terms(
        catalog(price, meter=meter, subscription=CHANGE, more='[plans.next]\nextends = "basic"')
    )
    lite.send(use(before, "04-05"), use(after, "04-17"))
    assert lines(lite.invoice_on("05-02")) == [("usage", amount) for amount in amounts]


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


def test_an_override_drops_the_price_that_it_shadows(lite):
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
    override = """[plans.deal]
        extends = "basic"
        prices = [
          { meter = "units", where = { model = "a" }, price = 1 },
          { meter = "units", where = { model = "b" }, price = 2 },
        ]"""
    toml = catalog(f'where = {{ model = ["a", "b"] }}, {GRADUATED}', meter=meter, more=override)
    lite.terms(toml.replace('plan = "basic"', 'plan = "deal"'))
    lite.send(use(3, "03-10", model="b"))
    assert lines(lite.invoice_on("04-02")) == [("usage", "6.00")]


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
