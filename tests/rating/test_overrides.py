"""Multipliers, and the overrides of one subscription."""

import re
from zipfile import ZipFile

import pytest

from meterbook import InvalidTerms, RetroactiveEdit
from price_lists import LARGE, amounts, assert_proven, listed, with_card
from scenario import totals, use, write

BATCH = 'multipliers = [{ where = { tier = "batch" }, times = "0.5" }]'
BY_TIER = 'multipliers = [{ by = "tier", times = { batch = "0.5", standard = 1 } }]'
TIERS = """prices = [
    { meter = "units", model = "graduated", included = 20, tiers = [
        { up_to = 100, price = 2 }, { price = 1 }] }]"""


def overriding(*overrides, rows=LARGE, **terms):
    return with_card(rows, subscription=f"overrides = [{', '.join(overrides)}]", **terms)


def send_each(shop, at="03-10"):
    for model in ("large", "small"):
        shop.send(*(use(10, at, model=model, tier=tier) for tier in ("standard", "batch")))


@pytest.mark.parametrize("terms", [{"card": BATCH}, {"plan": BATCH}, {"card": BY_TIER}])
def test_half_for_batch_is_said_once(lite, tmp_path, terms):
    lite.terms(with_card(LARGE, **terms))
    send_each(lite)
    invoice = lite.invoice_on("04-02")
    assert listed(invoice) == [
        ("Units (model: large)", "30.00"),
        ("Units (model: large; tier: batch)", "15.00"),
        ("Units (model: small)", "10.00"),
        ("Units (model: small; tier: batch)", "5.00"),
    ]
    assert str(invoice.lines[1].unit_price) == "1.5"
    assert [
        event.dimensions["tier"] for event in lite.explain(invoice.number, 2).lines[0].events
    ] == ["batch"]
    assert_proven(lite, tmp_path)


def test_a_value_that_a_table_of_factors_lacks_has_no_price(lite):
    lite.terms(with_card(LARGE, card=BY_TIER))
    lite.send(use(10, "03-10", model="large", tier="priority"))
    assert "tier = priority" in lite.close_on("04-02").blocked[0].reason
    lite.terms(with_card(LARGE, card=BY_TIER.replace("standard = 1", '"*" = 2')))
    assert totals(lite.close()) == ["60.00"]


def test_multipliers_multiply_and_a_plan_replaces_one_that_it_inherits(lite):
    plans = f'[plans.parent]\ncurrency = "USD"\nrate_cards = "list"\n{BATCH}'
    own = 'extends = "parent"\n' + BATCH.replace("0.5", "0.4")
    double = 'multipliers = [{ where = { model = "la*" }, times = 2 }]'
    lite.terms(with_card(LARGE, card=double, plan=own, more=plans))
    send_each(lite)
    assert amounts(lite.invoice_on("04-02")) == ["60.00", "24.00", "10.00", "4.00"]


def test_all_usage_shares_the_tiers_and_the_allowance_that_a_multiplier_applies_to(lite, tmp_path):
    lite.terms(with_card(LARGE, plan=f"{TIERS}\n{BATCH}"))
    lite.send(use(150, "03-10"), use(50, "03-10", tier="batch"))
    # 180 are paid for: 200.00 + 80.00. A quarter of that is batch, at half.
    assert amounts(lite.invoice_on("04-02")) == ["210.00", "35.00"]
    lite.send(use(100, "03-11", tier="batch"))
    # Now 380.00, of which half is batch.
    assert amounts(lite.invoice_on("05-02")) == ["-20.00", "60.00"]
    assert_proven(lite, tmp_path)


@pytest.mark.parametrize("times", ["batch = 3", '"*" = 3'])
def test_a_period_without_usage_keeps_its_override_and_takes_no_factor_from_a_table(lite, times):
    plan = f"""prices = [{{ meter = "units", model = "graduated", tiers = [{{ flat = 100 }}] }}]
        multipliers = [{{ by = "tier", times = {{ {times} }} }}]"""
    lite.terms(overriding('{ discount = "10%" }', plan=plan))
    assert totals(lite.close_on("04-02")) == ["90.00"]


def test_an_override_replaces_the_base_price_and_multipliers_still_apply(shop, tmp_path):
    rows = LARGE + '{ model = "large", units = 2, from = 2026-03-16 }'
    agreed = '{ meter = "units", where = { model = "large" }, price = "1.80" }'
    shop.terms(overriding(agreed, '{ discount = "10%" }', rows=rows, card=BATCH))
    send_each(shop)
    send_each(shop, "03-20")
    assert listed(shop.invoice_on("04-02")) == [
        ("Units (model: large)", "36.00"),
        ("Units (model: large; tier: batch)", "18.00"),
        ("Units (model: small; 10% off)", "18.00"),
        ("Units (model: small; tier: batch; 10% off)", "9.00"),
    ]
    assert_proven(shop, tmp_path)
    assert shop.apply_text(shop.export_catalog()).changes == []


def test_overrides_have_dates_and_the_later_of_two_holds(lite, tmp_path):
    always = '{ meter = "units", price = 10, from = 2026-03-05 }'
    for_a_while = '{ meter = "units", price = 100, from = 2026-03-11, until = 2026-03-21 }'
    lite.terms(overriding(for_a_while, always))
    lite.send(*(use(1, f"03-{day:02}", model="large") for day in (4, 5, 11, 20, 21)))
    assert amounts(lite.invoice_on("04-02")) == ["3.00", "10.00", "200.00", "10.00"]
    assert_proven(lite, tmp_path)


@pytest.mark.parametrize(
    ("override", "owed"),
    [
        ('{ discount = "25%" }', "210.00"),
        ('{ meter = "units", price = 3 }', "540.00"),
        ('{ meter = "units", tiers = [{ up_to = 10, price = 5 }, { price = 0 }] }', "50.00"),
        # The tiers go on: the first 100 cost 160.00, and the next 100 cost 120.00, at half.
        ('{ discount = "50%", from = 2026-03-16 }', "220.00"),
    ],
)
def test_an_override_keeps_the_allowance(lite, tmp_path, override, owed):
    lite.terms(overriding(override, plan=TIERS))
    lite.send(use(100, "03-10"), use(100, "03-20"))
    assert totals(lite.close_on("04-02")) == [owed]
    assert_proven(lite, tmp_path)


def test_an_override_can_price_what_the_list_does_not(lite, tmp_path):
    private = '{ meter = "units", where = { model = "own-*" }, price = 7, per = 10 }'
    lite.terms(overriding(private, card="per = 10"))
    lite.send(use(20, "03-10", model="own-1"))
    assert totals(lite.close_on("04-02")) == ["14.00"]
    assert_proven(lite, tmp_path)


def test_an_override_keeps_its_units_when_the_plan_changes(lite):
    agreed = '{ meter = "units", price = 1500 }'
    with pytest.raises(InvalidTerms, match="as in per = 1_000"):
        lite.terms(overriding(agreed, card="per = 1000"))
    lite.terms(
        with_card(
            LARGE,
            card="per = 1000",
            subscription=f"overrides = [{agreed[:-1]}, per = 1000 }}]\n"
            'changes = [{ at = 2026-03-16, plan = "next" }]',
            more='[plans.next]\ncurrency = "USD"\nprices = [{ meter = "units", price = 2 }]',
        )
    )
    lite.send(use(10, "03-10", model="large"), use(10, "03-20", model="large"))
    assert amounts(lite.invoice_on("04-02")) == ["15.00", "15.00"]


def test_a_cards_multipliers_reach_the_prices_that_stand_before_it(lite):
    partner = '[rate_cards.partner]\ncurrency = "USD"\nrows = [{ model = "large", units = 20 }]'
    own = 'prices = [{ meter = "units", where = { model = "small" }, price = 200 }]'
    terms = with_card(LARGE, card=BY_TIER, plan=own, more=partner)
    lite.terms(terms.replace('["list"]', '["partner", "list"]'))
    lite.send(*(use(1, "03-10", model=model, tier="batch") for model in ("large", "small")))
    assert amounts(lite.invoice_on("04-02")) == ["100.00", "10.00"]


def test_a_plans_multiplier_replaces_its_cards(lite):
    lite.terms(with_card(LARGE, card=BATCH, plan=BATCH.replace("0.5", "0.4")))
    lite.send(use(10, "03-10", model="large", tier="batch"))
    assert totals(lite.close_on("04-02")) == ["12.00"]


def test_free_usage_leaves_the_allowance_to_the_rest(lite):
    lite.terms(with_card(LARGE, plan=f"{TIERS}\n{BATCH.replace('0.5', '0')}"))
    lite.send(use(20, "03-10"), use(900, "03-10", tier="batch"))
    assert totals(lite.close_on("04-02")) == ["0.00"]


def test_evidence_shows_no_multiplier_of_another_customers_usage(lite, tmp_path):
    card = """multipliers = [
        { by = "tier", times = { batch = "0.5", megacorp = "0.1" } },
        { where = { model = "secret" }, times = 9, description = "Hidden uplift" }]"""
    lite.terms(with_card(LARGE, card=card))
    lite.send(use(10, "03-10", model="large", tier="batch"))
    lite.evidence(lite.invoice_on("04-02").number, bundle := tmp_path / "bundle.zip")
    with ZipFile(bundle) as opened:
        assert not re.search('megacorp|secret|Hidden|"list"', opened.read("terms.json").decode())
    assert_proven(lite, tmp_path)


def test_an_override_that_reaches_into_the_past_must_be_confirmed(lite):
    lite.terms(with_card(LARGE))
    send_each(lite)
    with pytest.raises(RetroactiveEdit, match=r"80.00 USD would become 72.00 USD"):
        lite.at("03-11").terms(overriding('{ discount = "10%" }'))
    lite.terms(overriding('{ discount = "10%", from = 2026-03-11 }'))
    assert totals(lite.close_on("04-02")) == ["80.00"]


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (["{ price = 1 }"], "a price is for one meter"),
        (['{ meter = "units" }'], "needs one of price, tiers and discount"),
        (['{ meter = "unit", price = 1 }'], "prices no meter 'unit'; did you mean 'units'"),
        (['{ where = { region = "eu" }, discount = "5%" }'], "'region' is no dimension of units"),
        (['{ where = { model = "lrage" }, discount = "5%" }'], "did you mean 'large'"),
        (['{ discount = "5%" }', '{ discount = "6%" }'], "for the same usage, from the same time"),
        (
            ['{ where.model = "large", discount = "5%" }', '{ where.tier = "b", discount = "6%" }'],
            "neither is more specific",
        ),
        (['{ discount = "5%", from = 2026-04-01, until = 2026-03-01 }'], "must be after from"),
    ],
)
def test_an_override_that_is_unclear_is_refused(lite, overrides, problem):
    with pytest.raises(InvalidTerms, match=problem):
        lite.terms(overriding(*overrides))


def test_an_override_for_what_two_others_share_settles_their_tie(lite):
    wheres = ['model = "large", tier = "batch"', 'model = "large"', 'tier = "batch"']
    lite.terms(
        overriding(
            *(f'{{ where = {{ {w} }}, discount = "{n}0%" }}' for n, w in enumerate(wheres, 1))
        )
    )
    send_each(lite)
    assert amounts(lite.invoice_on("04-02")) == ["27.00", "24.00", "10.00", "7.00"]


@pytest.mark.parametrize(
    ("terms", "problem"),
    [
        ({"card": BATCH.replace("tier", "teir")}, "did you mean 'tier'"),
        ({"card": BATCH.replace("tier", "model") + '\nprefixes = "model"'}, r"write 'batch\*'"),
    ],
)
def test_a_multiplier_that_would_miss_or_repeat_is_refused(lite, terms, problem):
    with pytest.raises(InvalidTerms, match=problem):
        lite.terms(with_card(LARGE, **terms))


def test_an_override_is_made_repeated_and_ended_by_command(cli):
    write("billing.toml", with_card(LARGE))
    days = ("03-02", "03-12", "03-22")
    write("usage.jsonl", [use(10, day, model="large") for day in days])
    cli.at("03-01")("init --sandbox")
    cli("apply billing.toml")
    command = "subscriptions override acme --meter units --where model=large"
    assert (
        "a price of 1.80 for units, model = large ends"
        in cli.at("03-10")(f"{command} --price 1.80 --until 2026-06-01").stdout
    )
    assert cli.at("03-11").json(f"{command} --price 1.80 --until 2026-06-01")["changes"] == []
    assert "take back" in cli("apply billing.toml", status=2).output
    cli.at("03-20")(f"{command} --remove")
    cli.at("04-02")("ingest usage.jsonl")
    (invoice,) = cli.json("close --through 2026-04-01 --force --reason test")["issued"]
    assert [line["amount"] for line in invoice["lines"]] == ["30.00", "18.00", "30.00"]
    assert "  large" in cli("explain INV-000001 --by-field model").stdout
