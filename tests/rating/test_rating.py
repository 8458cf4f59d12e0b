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


def test_usage_that_just_meets_the_minimum_has_no_top_up(lite):
    lite.terms(catalog(plan='minimum = 15\nfee = 5\ndescription = "Starter"'))
    lite.send(use(10, "03-10"))
    march = lite.invoice_on("04-02")
    assert lines(march) == [("fee", "5.00"), ("usage", "10.00")]
    assert march.lines[0].description == "Starter"


@pytest.mark.parametrize(
    ("price", "per"),
    [('model = "package", size = 100, price = 3', 100), ("price = 3, per = 50", 50)],
)
def test_a_line_says_what_its_price_is_for(lite, price, per):
    lite.terms(catalog(price))
    lite.send(use(1, "03-10"))
    assert lite.invoice_on("04-02").lines[0].per == per


def test_a_slice_with_no_usage_has_no_share_of_a_volume_price(lite):
    change = 'start = 2026-04-01\nchanges = [{ at = 2026-04-11, plan = "next" }]'
    volume = 'model = "volume", tiers = [{ price = 1 }]'
    lite.terms(catalog(volume, subscription=change, more='[plans.next]\nextends = "basic"'))
    lite.send(use(30, "04-20"))
    assert lines(lite.invoice_on("05-02")) == [("usage", "30.00")]


def test_a_line_is_broken_down_by_its_dimensions(lite):
    lite.terms(catalog(meter='aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'))
    lite.send(use(1, "03-10", model="a"), use(2, "03-10", model="b"))
    parts = lite.invoice_on("04-02").lines[0].breakdown
    assert [(part.dimensions["model"], part.quantity) for part in parts] == [("a", 1), ("b", 2)]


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


def test_a_bound_used_as_a_width(lite):
    tiers = "[{ up_to = 4, price = 3 }, { up_to = 10, price = 2 }, { price = 1 }]"
    lite.terms(catalog(f'model = "graduated", tiers = {tiers}'))
    lite.send(use(13, "03-10"))
    assert totals(lite.close_on("04-02")) == ["27.00"]


def test_flat_fee_skipped_at_zero(lite):
    lite.terms(catalog('model = "graduated", tiers = [{ up_to = 5, flat = 9 }, { price = 1 }]'))
    assert totals(lite.close_on("04-02")) == ["9.00"]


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
