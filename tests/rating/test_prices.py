"""Which price takes which usage, what an allowance is worth, and what never becomes an invoice."""

from fractions import Fraction

import pytest

from meterbook import InvalidTerms, Manner, Refused
from scenario import SIGNED, catalog, lines, paid, totals, use

APRIL = "start = 2026-04-01"
BY_MODEL = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model", "tier"]'
BATCH = '{ meter = "units", where = { model = "large", tier = "batch" }, price = "1.50" }'
LARGE = '{ meter = "units", where = { model = "large" }, price = "3.00" }'


def priced(*prices, more="", meter=BY_MODEL):
    toml = catalog(meter=meter, subscription=APRIL, more=more)
    return toml.replace('{ meter = "units", price = 1 }', ", ".join(prices))


def deal(*prices):
    toml = priced(
        BATCH, LARGE, more=f'[plans.deal]\nextends = "basic"\nprices = [{", ".join(prices)}]'
    )
    return toml.replace('plan = "basic"', 'plan = "deal"')


def cheaper(more=""):
    return f'{{ meter = "units", where = {{ model = "large" }}, price = "2.50"{more} }}'


@pytest.mark.parametrize(
    ("prices", "owed"),
    [
        ([cheaper(', inherited = "keep"')], "175.00"),
        ([cheaper(', inherited = "replace"')], "275.00"),
        ([BATCH.replace("1.50", "1.00"), cheaper()], "125.00"),
    ],
)
def test_a_price_that_would_hide_an_inherited_one_must_say_which_is_meant(shop, prices, owed):
    with pytest.raises(InvalidTerms, match=r"plans.deal.prices.0.*tier = batch.*inherited ="):
        shop.terms(deal(cheaper()))
    shop.terms(deal(*prices))
    shop.send(use(100, "04-10", model="large", tier="batch"), use(10, "04-10", model="large"))
    assert totals(shop.close_on("05-02")) == [owed]


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        (priced(LARGE, BATCH), "prices before it take all"),
        (priced(LARGE, LARGE), "prices before it take all"),
        (priced(LARGE, meter=f'{BY_MODEL}\nwhere.model = "small"'), "own filters leave out"),
        (priced(BATCH, meter=f'{BY_MODEL}\nunless.tier = "batch"'), "own filters leave out"),
        (priced(LARGE, meter=f"{BY_MODEL}\nbillable = false"), "takes no price"),
    ],
)
def test_a_price_that_can_never_be_reached_is_refused(lite, toml, cause):
    with pytest.raises(InvalidTerms, match=cause):
        lite.terms(toml)


@pytest.mark.parametrize(
    "value", [">200000", "<= 5", "!=ok", "gpt-*", "a|b", "%mini", "1..5", "^a", "500+"]
)
def test_a_comparison_or_a_pattern_is_refused_unless_it_is_a_label(lite, value):
    def price(written):
        return priced(f'{{ meter = "units", where = {{ model = {written} }}, price = 2 }}')

    for toml in (price(f'"{value}"'), priced(LARGE, meter=f'{BY_MODEL}\nunless.x = ["{value}"]')):
        with pytest.raises(InvalidTerms, match="looks like a comparison or a pattern"):
            lite.terms(toml)
    lite.terms(price(f'[{{ label = "{value}" }}, "<unknown>", "10%", "gpt-4.1", "2xx", "c[1m]"]'))
    lite.send(use(3, "04-10", model=value))
    assert totals(lite.close_on("05-02")) == ["6.00"]


def test_a_comparison_as_a_table_is_refused(lite):
    with pytest.raises(InvalidTerms, match=r"size\.gt looks like a comparison"):
        lite.terms(priced(LARGE, meter=f"{BY_MODEL}\nwhere = {{ size = {{ gt = 5 }} }}"))
    assert lite.terms(priced(LARGE, meter=f'{BY_MODEL}\nwhere = {{ "size.gt" = 5 }}')).changes


def test_what_was_not_used_has_no_line_and_needs_no_price(shop):
    flat = 'where = { model = "xl" }, model = "graduated", tiers = [{ flat = 9, price = 1 }]'
    shop.terms(priced(f'{{ meter = "units", {flat} }}', LARGE))
    shop.send(use(0, "04-10", model="large"), use(0, "04-10", model="new"))
    shop.send(use(1, "05-10", model="xl"))
    assert [lines(invoice) for invoice in shop.close_on("06-02").issued] == [
        [],
        [("usage", "10.00")],
    ]
    assert shop.not_billed() == []


def test_a_repriced_tier_is_reversed_and_billed_afresh(shop):
    tiers = 'model = "graduated", tiers = [{{ up_to = 100, price = 1 }}, {{ price = {} }}]'
    shop.terms(catalog(tiers.format(1)))
    shop.send(use(280, "03-10"))
    march = shop.invoice_on("04-02")
    shop.terms(catalog(tiers.format(2)))
    assert len(shop.reprice(march.number, confirm=True, reason="agreed").lines) == 2
    april = shop.invoice_on("05-02")
    assert [
        (line.quantity, line.amount, [t.unit_price for t in line.tiers]) for line in april.lines
    ] == [
        (-280, -280, [1, 1]),
        (280, 460, [1, 2]),
    ]
    assert shop.reconcile().diffs == []


def test_a_negative_value_is_unreadable_unless_the_meter_allows_it(shop):
    meter = 'aggregation = "sum"\nformula = "units - cached"'
    shop.terms(catalog(meter=meter))
    shop.send(use(2, "03-10", "odd", cached=80), use(5, "03-11", cached=1))
    (blocked,) = shop.close_on("04-02").blocked
    assert "event odd, units - cached is -78, and the meter has no allow_negative" in blocked.reason
    assert shop.not_billed() == [("unreadable", None, 1)]
    shop.terms(catalog(meter=f"{meter}\nallow_negative = true"), retroactive=True)
    assert totals(shop.close()) == ["-74.00"]


def test_an_absurd_charge_is_held_until_it_is_voided_or_approved(shop):
    shop.terms(catalog())
    shop.send(use(999999999999999999, "03-10", "slip"), use(100, "03-11"))
    closing = shop.close_on("04-02")
    assert (closing.issued, [review.kind for review in closing.held]) == ([], ["large_charge"])
    assert shop.not_billed() == [("held", "1000000000000000099.00", 2)]
    with pytest.raises(Refused, match="void or correct"):
        shop.reviews.waive(closing.held[0].id, reason="no")
    shop.events.void("acme", "use", "slip", "a slip")
    assert (totals(shop.close()), shop.reviews.list()) == (["100.00"], [])

    shop.send(use(5_000_000, "04-10"))
    (first,) = shop.close_on("05-02").held
    assert (first.limit, shop.close().held) == (100_000, [first])
    shop.send(use(1, "04-11"))
    with pytest.raises(Refused, match="have changed"):
        shop.reviews.approve(first.id, reason="real")
    shop.reviews.approve(shop.close().held[0].id, reason="real")
    shop.send(use(90_000_000, "04-12", "second slip"))
    assert shop.close().issued == []
    shop.events.void("acme", "use", "second slip", "a slip")
    assert totals(shop.close()) == ["5000001.00"]


@pytest.mark.parametrize(
    ("terms", "months", "issued"),
    [
        ({}, [20_000_000], 1),
        ({}, [1, 90_000, 80_000_000], 3),
        ({"currency": "IDR"}, [300_000_000_000], 1),
        ({"currency": "JPY"}, [100, 9_000_000], 2),
        ({}, [1_772_000_000], 0),
        ({"meter": SIGNED}, [-1_772_000_000], 0),
        ({"policy": "review_charge_above = 50"}, [50, 51], 1),
        ({"policy": 'review_charge_above = "never"'}, [10**17], 1),
    ],
)
def test_the_bound_on_a_charge_leaves_ordinary_business_alone(lite, terms, months, issued):
    lite.terms(catalog(**terms))
    lite.send(*(use(units, f"0{month}-10") for month, units in enumerate(months, 3)))
    assert len(lite.close_on(f"0{3 + len(months)}-02").issued) == issued


def test_the_review_of_a_default_subscription_goes_with_its_events(lite):
    lite.terms(catalog(more='[default_subscription]\nplan = "basic"\nstart = 2026-01-01'))
    lite.send(*(use(10**12, "03-10", "slip", customer=name) for name in ("new", "real")))
    assert [review.customer for review in lite.close_on("04-02").held] == ["new", "real"]
    lite.events.void("new", "use", "slip", "a slip")
    lite.reviews.approve(2, reason="real")
    assert (totals(lite.close()), lite.reviews.list()) == (["1000000000000.00"], [])


@pytest.mark.parametrize(
    ("plan", "price", "used", "owed"),
    [
        ('fee = 200\nfee_timing = "advance"', 'included = 2000, price = "0.10"', 2_000, "200.00"),
        ("fee = 49", 'included = 10000, price = "0.02"', 10_000, "49.00"),
        ("fee = 49", 'included = 10000, price = "0.02"', 11_000, "69.00"),
        ("fee = 49\nminimum = 60", 'included = 10000, price = "0.02"', 10_000, "60.00"),
        ("fee = 30", 'included = 3000, price = "0.02"', 150, "2.00"),
        ("fee = 30\nprorate_included = false", 'included = 3000, price = "0.02"', 3_000, "1.00"),
        ("", 'included = 3000, price = "0.02"', 3_000, "0.00"),
    ],
)
def test_one_day_on_a_plan_brings_one_days_allowance(shop, plan, price, used, owed):
    shop.terms(catalog(price, plan=plan, subscription=APRIL))
    shop.close_on("04-01")
    shop.send(use(used, "04-01T12:00"))
    shop.at("04-02").subscriptions.end("acme")
    shop.close_on("04-03")
    assert paid(shop) == Fraction(owed)
    assert shop.reconcile().diffs == []


def test_a_unique_count_keeps_its_whole_allowance(lite):
    meter = 'aggregation = "unique_count"\nvalue = "user"'
    late = "start = 2026-04-28"
    lite.terms(catalog("included = 3, price = 5", meter=meter, plan="fee = 30", subscription=late))
    lite.send(*(use(None, "04-29", user=name) for name in "abcd"))
    assert totals(lite.close_on("05-02")) == ["8.00"]


def test_what_has_accrued_counts_on_the_allowance_that_is_to_come(lite):
    lite.terms(catalog('included = 3000, price = "0.10"', plan="fee = 30", subscription=APRIL))
    lite.send(use(2_000, "04-01T12:00"))
    assert [month.accrued for month in lite.at("04-03").revenue()] == [2]
    assert lite.subscriptions.end("acme", Manner()).retroactive == []
