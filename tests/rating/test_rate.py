"""`rate`, from terms and quantities to lines. No test here opens books."""

from decimal import Decimal

import pytest

from meterbook.accounts import catalog_file
from meterbook.accounts.terms import open_periods
from meterbook.core.instants import FOREVER
from meterbook.metering.aggregations.base import Tally
from meterbook.rating.period import rate
from meterbook.rating.usage import MeterUsage
from scenario import SIGNED, catalog, lines, time, use

TIERS = "tiers = [{ up_to = 10, price = 2, flat = 5 }, { price = 1, flat = 7 }]"
GRADUATED, VOLUME = f'model = "graduated", {TIERS}', f'model = "volume", {TIERS}'
PACKAGE = 'model = "package", size = 100, price = 3'
APRIL = "start = 2026-04-01"
CHANGE = APRIL + '\nchanges = [{ at = 2026-04-11, plan = "next" }]'


def rated(toml, *events):
    """The first period's rating, for a meter whose partial result is one value, as a sum's is."""
    parsed = catalog_file.parse(toml)
    assert parsed.problems == ()
    (listing,) = parsed.listings
    terms = next(open_periods(parsed.catalog, listing.customer, listing.subscriptions[0], FOREVER))
    meter = terms.meters["units"]
    usage = MeterUsage(meter.aggregator)
    for event in events:
        at, data = time(event["occurred_at"]), event["data"]
        (place,) = (place for place, part in enumerate(terms.slices) if part.span.holds(at))
        dimensions = tuple(data[name] for name in meter.dimensions)
        usage.add((place, dimensions), Tally(1, (Decimal(data["units"]),)))
    return rate(terms, {"units": usage})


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
def test_price_models(price, units, total):
    rating = rated(catalog(price, meter=SIGNED), use(units, "03-10"))
    assert str(rating.amount) == total


@pytest.mark.parametrize(("currency", "total"), [("JPY", "2"), ("eur", "1.50"), ("KWD", "1.501")])
def test_a_line_rounds_to_its_currencys_minor_unit(currency, total):
    rating = rated(catalog(currency=currency), use("1.5005", "03-10"))
    assert str(rating.amount) == total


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
    ],
)
def test_a_plan_change_slices_the_period(aggregation, price, before, after, amounts):
    meter = SIGNED.replace("sum", aggregation)
    rating = rated(
        catalog(price, meter=meter, subscription=CHANGE, more='[plans.next]\nextends = "basic"'),
        use(before, "04-05"),
        use(after, "04-17"),
    )
    assert lines(rating) == [("usage", amount) for amount in amounts]


def test_an_override_drops_the_price_that_it_shadows():
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
    override = """[plans.deal]
        extends = "basic"
        prices = [
          { meter = "units", where = { model = "a" }, price = 1 },
          { meter = "units", where = { model = "b" }, price = 2 },
        ]"""
    toml = catalog(f'where = {{ model = ["a", "b"] }}, {GRADUATED}', meter=meter, more=override)
    rating = rated(toml.replace('plan = "basic"', 'plan = "deal"'), use(3, "03-10", model="b"))
    assert lines(rating) == [("usage", "6.00")]


def test_usage_that_just_meets_the_minimum_has_no_top_up():
    rating = rated(catalog(plan='minimum = 15\nfee = 5\ndescription = "Starter"'), use(10, "03-10"))
    assert lines(rating) == [("fee", "5.00"), ("usage", "10.00")]
    assert rating.lines[0].description == "Starter"


@pytest.mark.parametrize(
    ("price", "per"),
    [('model = "package", size = 100, price = 3', 100), ("price = 3, per = 50", 50)],
)
def test_a_line_says_what_its_price_is_for(price, per):
    rating = rated(catalog(price), use(1, "03-10"))
    assert rating.lines[0].per == per


def test_a_slice_with_no_usage_has_no_share_of_a_volume_price():
    change = 'start = 2026-04-01\nchanges = [{ at = 2026-04-11, plan = "next" }]'
    volume = 'model = "volume", tiers = [{ price = 1 }]'
    rating = rated(
        catalog(volume, subscription=change, more='[plans.next]\nextends = "basic"'),
        use(30, "04-20"),
    )
    assert lines(rating) == [("usage", "30.00")]


def test_a_line_is_broken_down_by_its_dimensions():
    rating = rated(
        catalog(meter='aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'),
        use(1, "03-10", model="a"),
        use(2, "03-10", model="b"),
    )
    parts = rating.lines[0].breakdown
    assert [(part.dimensions["model"], part.quantity) for part in parts] == [("a", 1), ("b", 2)]


def test_a_bound_used_as_a_width():
    tiers = "[{ up_to = 4, price = 3 }, { up_to = 10, price = 2 }, { price = 1 }]"
    rating = rated(catalog(f'model = "graduated", tiers = {tiers}'), use(13, "03-10"))
    assert str(rating.amount) == "27.00"


def test_flat_fee_skipped_at_zero():
    rating = rated(catalog('model = "graduated", tiers = [{ up_to = 5, flat = 9 }, { price = 1 }]'))
    assert str(rating.amount) == "9.00"


def changing(first, second):
    """Half of April on each."""
    plans = "".join(
        f'[plans.{name}]\ncurrency = "USD"\nfee = {fee}\nprices = [{{meter = "units", {price}}}]\n'
        for name, (fee, price) in (("first", first), ("second", second))
    )
    change = f'{APRIL}\nchanges = [{{ at = 2026-04-16, plan = "second" }}]'
    return catalog(subscription=change, more=plans).replace('plan = "basic"', 'plan = "first"')


SMALL, BIG = (30, 'included = 1000, price = "0.10"'), (90, 'included = 3000, price = "0.05"')


@pytest.mark.parametrize(
    ("first", "second", "used", "owed"),
    [
        (SMALL, BIG, (800, 1_500), "75.00"),  # a pool of 2,000, and 300 more at 0.05
        (SMALL, SMALL, (1_000, 1_000), "130.00"),
        (SMALL, SMALL, (0, 1_000), "30.00"),
        ((0, "price = 0"), SMALL, (5_000, 500), "15.00"),  # a trial draws nothing
        (SMALL, (0, 'price = "0.20"'), (100, 100), "35.00"),  # nor does a plan with no allowance
        (SMALL, (0, 'price = "0.20"'), (1_000, 0), "30.00"),
    ],
)
def test_the_allowances_of_a_period_form_one_pool(first, second, used, owed):
    rating = rated(changing(first, second), use(used[0], "04-10"), use(used[1], "04-20"))
    assert str(rating.amount) == owed


def test_a_change_to_the_same_terms_does_not_move_the_cap():
    tiers = 'model = "volume", tiers = [{ up_to = 100, price = 2, flat = 10 }, { price = 1 }]'
    change = f'{APRIL}\nend = 2026-04-21\nchanges = [{{ at = 2026-04-11, plan = "same" }}]'
    same = '[plans.same]\nextends = "basic"'
    rating = rated(
        catalog(f"{tiers}, included = 30", plan="fee = 30", subscription=change, more=same),
        use(15, "04-02"),
        use(15, "04-12"),
    )
    assert str(rating.amount) == "40.00"


@pytest.mark.parametrize(("included", "owed"), [(10, "30.00"), (0, "35.00")])
def test_a_negative_quantity_before_an_allowance_is_credited_once(included, owed):
    toml = changing((0, "price = 1"), (0, f"price = 1, included = {included}"))
    rating = rated(
        toml.replace('value = "units"', 'value = "units"\nallow_negative = true'),
        use(-20, "04-02"),
        use(55, "04-20"),
    )
    assert str(rating.amount) == owed


def test_fee_discount_and_minimum_in_a_partial_period():
    partial = 'start = 2026-04-21\ndiscount = "10%"'
    rating = rated(catalog(plan="fee = 30\nminimum = 100", subscription=partial), use(5, "04-25"))
    assert [(line.ref, str(line.amount)) for line in rating.lines] == [
        ("fee.0", "10.00"),
        ("usage.0.0", "5.00"),
        ("discount", "-1.50"),
        ("minimum", "19.83"),
    ]


def test_usage_that_no_price_takes_is_in_no_line():
    meter = f'{SIGNED}\ndimensions = ["model"]'
    toml = catalog('where = { model = "a" }, price = 2', meter=meter)
    rating = rated(toml, use(3, "03-10", model="a"), use(5, "03-10", model="b"))
    assert (lines(rating), rating.unpriced) == ([("usage", "6.00")], {"units": [(0, ("b",))]})
