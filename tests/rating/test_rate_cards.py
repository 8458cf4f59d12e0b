"""Rate cards: which row prices what, and what becomes of a card once it has been billed with."""

import json
import zipfile

import pytest
from sqlalchemy import func, select, update

from meterbook import Damaged, InvalidTerms, RetroactiveEdit, verify_bundle
from meterbook.catalog.rate_cards import store
from meterbook.storage import schema
from price_lists import LARGE, amounts, assert_proven, listed, with_card
from scenario import time, totals, use, write

CUT = LARGE + '{ model = "large", units = 2, from = 2026-03-16 },'


def test_a_dated_row_cuts_only_its_own_line(shop, tmp_path):
    shop.terms(with_card(CUT, plan="fee = 10"))
    for at in ("03-15T23:59:59", "03-16"):
        shop.send(use(10, at, model="large"), use(10, at, model="small"))
    shop.refresh()
    assert str(shop.usage("acme")[0].spend) == "80.00"
    invoice = shop.invoice_on("04-02")
    assert listed(invoice)[1:] == [
        ("Units (model: large), 1 March 2026 to 15 March 2026", "30.00"),
        ("Units (model: large), 16 March 2026 to 31 March 2026", "20.00"),
        ("Units (model: small)", "20.00"),
    ]
    stories = [shop.explain(invoice.number, n).lines[0] for n in (2, 3, 4)]
    assert [(story.event_count, len(story.days)) for story in stories] == [(1, 1), (1, 1), (2, 2)]
    assert_proven(shop, tmp_path)


def test_a_date_is_on_the_customers_clock_unless_it_has_an_offset(lite):
    rows = CUT + '{ model = "small", units = 5, from = 2026-03-16T00:00:00Z }'
    lite.terms(with_card(rows, customer='timezone = "America/New_York"'))
    lite.send(use(1, "03-16T02:00", model="large"), use(1, "03-16T02:00", model="small"))
    assert amounts(lite.invoice_on("04-02")) == ["3.00", "5.00"]


@pytest.mark.parametrize("order", [list, reversed])
def test_the_most_specific_row_wins_in_any_order(lite, order):
    rows = [
        "{ units = 1 }",
        '{ model = "gpt*", units = 10 }',
        '{ model = "gpt-5*", units = 100 }',
        '{ model = "gpt-5", units = 1000 }',
        '{ model = "gpt-5", tier = "eu", units = 10000, from = 2026-03-20 }',
    ]
    lite.terms(with_card(",".join(order(rows))))
    for model in (None, "gp", "gpt-4", "gpt-5-mini", "gpt-5"):
        lite.send(use(1, "03-10", model=model, tier="eu"))
    lite.send(use(1, "03-20", model="gpt-5", tier="eu"))
    assert totals(lite.close_on("04-02")) == ["11112.00"]


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        (
            '{ model = "a", units = 1 }, { tier = "b", units = 2 }',
            r"row for \(model = a, tier = b\)",
        ),
        (
            '{ model = "a", units = 1 }, { tier = "b", units = 2 },'
            '{ model = "a", tier = "b", units = 3, from = 2026-03-02 }',
            "neither is more specific",
        ),
        (
            '{ model = "a*", tier = "b", units = 1 }, { model = "ab", units = 2 }',
            r"row for \(model = ab, tier = b\)",
        ),
        (
            '{ model = "a", units = 1 }, { model = "a", units = 2 }',
            r"rows\[1\]: it prices the same",
        ),
        ('{ model = "a", unit = 1 }', "'unit' is no meter and no dimension; did you mean 'units'"),
        ('{ model = "a", units = 1 }, { model = "b" }', "has no price; write 0"),
        ('{ model = ">5", units = 1 }', "looks like a comparison"),
        ('{ model = "a", units = -1 }', "units: must not be negative"),
        ("", "has no price; give it"),
    ],
)
def test_a_card_that_could_be_read_two_ways_is_refused(lite, rows, problem):
    with pytest.raises(InvalidTerms, match=problem):
        lite.terms(with_card(rows))


def test_a_plan_needs_the_cards_currency(lite):
    with pytest.raises(InvalidTerms, match="list is in EUR, and the plan is not"):
        lite.terms(with_card(LARGE).replace("USD", "EUR", 1))


def test_usage_with_no_row_blocks_until_one_is_added(lite):
    rows = '{ model = "large*", units = 3 }, { model = "large-beta", units = "unpriced" },'
    lite.terms(with_card(rows))
    lite.send(use(1, "03-10", model="large-2"), use(2, "03-10", model="large-beta"))
    lite.send(use(4, "03-10", model="new"))
    assert "model = large-beta" in lite.close_on("04-02").blocked[0].reason
    assert lite.not_billed() == [("unpriced", None, 2)]
    lite.terms(with_card(rows.replace('"unpriced"', "10") + '{ model = "new", units = 100 }'))
    assert totals(lite.close()) == ["423.00"]


def test_a_price_cut_is_one_row_and_reaches_every_plan(lite):
    more = (
        '[plans.more]\nextends = "basic"\n[default_subscription]\nplan = "more"\nstart = 2026-03-01'
    )
    lite.terms(with_card(LARGE, more=more))
    lite.send(*(use(1, "03-10", customer=name, model="large") for name in ("acme", "bolt")))
    with pytest.raises(RetroactiveEdit, match=r"3.00 USD would become 2.00 USD"):
        lite.at("03-11").terms(with_card(LARGE.replace("3", "2"), more=more))
    (change,) = lite.terms(with_card(CUT, more=more)).changes
    assert str(change) == """+ rate_cards.list.'model large, from 2026-03-16' = {"units":"2"}"""
    lite.send(*(use(1, "03-20", customer=name, model="large") for name in ("acme", "bolt")))
    assert totals(lite.close_on("04-02")) == ["5.00", "5.00"]
    assert lite.apply_text(lite.export_catalog()).changes == []


def test_own_prices_come_first_and_then_each_card(lite):
    partner = '[rate_cards.partner]\ncurrency = "USD"\nrows = [{ model = "large", units = 20 }]'
    own = 'prices = [{ meter = "units", where = { tier = "free" }, price = 0 }]'
    terms = with_card(LARGE, plan=own, more=partner)
    lite.terms(terms.replace('["list"]', '["partner", "list"]'))
    for model, tier in [("large", "free"), ("large", None), ("small", None)]:
        lite.send(use(1, "03-10", model=model, tier=tier))
    assert amounts(lite.invoice_on("04-02")) == ["0.00", "20.00", "1.00"]


@pytest.mark.parametrize(
    ("aggregation", "owed"),
    [
        ("max", ["75.00", "50.00"]),
        ("unique_count", ["6.00", "2.00"]),
        ("time_weighted", ["45.00", "10.00"]),
    ],
)
def test_a_peak_or_a_user_is_not_billed_twice_when_its_price_changes(
    lite, tmp_path, aggregation, owed
):
    rows = CUT.replace("03-16", "04-16")
    lite.terms(with_card(rows, aggregation=aggregation, start="2026-04-01"))
    for units, at in [(10, "04-01"), (50, "04-08T12:00"), (10, "04-16"), (7, "04-30T23:59:59")]:
        lite.send(use(units, at, model="large"))
    assert amounts(lite.invoice_on("05-02")) == owed
    assert_proven(lite, tmp_path)


def test_a_row_that_repeats_the_price_of_a_peak_cuts_no_slice(lite):
    rows = LARGE + '{ model = "large", units = 3, from = 2026-03-16 }'
    lite.terms(with_card(rows, aggregation="max", plan="fee = 10"))
    lite.send(use(10, "03-10", model="large"))
    assert amounts(lite.invoice_on("04-02")) == ["10.00", "30.00"]


def test_late_usage_is_billed_by_the_card_of_its_time(shop, tmp_path):
    shop.terms(with_card(CUT))
    shop.send(use(100, "03-10", "first", model="large"), use(1, "03-10", "slip", model="large"))
    march = shop.invoice_on("04-02")
    shop.terms(with_card('{ model = "large", units = 9 }, { model = "new", units = 7 }'))
    store._remembered.cache_clear()  # as in another process
    shop.send(use(5, "03-20", model="large"), use(4, "03-20", model="small"))
    shop.send(use(1, "03-20", model="new"))
    shop.events.void("acme", "use", "slip", "a slip")
    april = shop.invoice_on("05-02")
    assert amounts(april) == ["-3.00", "10.00", "4.00"]
    assert [event.change for event in shop.explain(april.number, 2).lines[0].events] == ["added"]
    assert shop.not_billed() == [("unpriced", None, 1)]
    assert_proven(shop, tmp_path)

    shop.events.void("acme", "use", shop.explain(april.number, 3).lines[0].events[0].id, "gone")
    assert str(shop.reprice(march.number, confirm=True, reason="agreed").rated) == "952.00"
    assert totals(shop.close_on("06-02")) == ["638.00"]
    assert_proven(shop, tmp_path)


def test_a_card_is_stored_once_and_evidence_shows_only_the_rows_that_were_used(lite, tmp_path):
    rows = "".join(f'{{ model = "m{n}", units = {n} }},' for n in range(1_000))
    lite.terms(with_card(rows))
    lite.terms(with_card(rows, plan="fee = 0"))
    lite.send(use(1, "03-10", model="m7"))
    lite.evidence(lite.invoice_on("04-02").number, bundle := tmp_path / "bundle.zip")
    with lite.log.database.read() as tx:
        assert tx.scalar(select(func.count()).select_from(schema.rate_cards)) == 1
        assert len(tx.scalar(select(schema.documents.c.basis))) < 4_000
    with zipfile.ZipFile(bundle) as opened:
        (part,) = json.loads(opened.read("terms.json"))["postings"][0]["terms"]["slices"]
    assert [row[0] for row in part["plan"]["rate_cards"][0]["excerpt"]] == [["m7"]]
    assert not verify_bundle(bundle).mismatches


def test_a_card_that_has_been_altered_bills_nothing(lite):
    lite.terms(with_card(LARGE))
    lite.send(use(1, "03-10", model="large"))
    with lite.log.database.write() as tx:
        body = func.replace(schema.rate_cards.c.body, '"3"', '"4"')
        tx.execute(update(schema.rate_cards).values(body=body))
    store._remembered.cache_clear()
    assert [mismatch.where for mismatch in lite.verify().mismatches] == ["the rate card list"]
    with pytest.raises(Damaged, match="the rate card list"):
        lite.close_on("04-02")


def test_another_card_can_be_tried_on_past_usage(lite, tmp_path):
    lite.terms(with_card(LARGE))
    lite.send(use(10, "03-10", model="large"), use(10, "03-20", model="large"))
    lite.close_on("04-02")
    (effect,) = lite.simulate_prices(write(tmp_path / "cut.toml", with_card(CUT)))
    assert (str(effect.current), str(effect.simulated)) == ("60.00", "50.00")


def test_a_price_change_leaves_what_a_grant_pays_to_the_time_of_the_usage(lite, tmp_path):
    lite.terms(with_card(CUT))
    lite.at("03-01").prepaid.add("acme", 100, "deal", start=time("03-12"), expires=time("03-18"))
    lite.send(*(use(1, f"03-{day}", model="large") for day in (11, 13, 17, 19)))
    assert amounts(lite.invoice_on("04-02")) == ["6.00", "4.00", "-5.00"]
    assert_proven(lite, tmp_path)


CLEAN = "model,units,from\nlarge,3.5,\nlarge,2.25,2026-03-16\n007,1200,\n"


@pytest.mark.parametrize(
    ("saved", "keys"),
    [
        (CLEAN.encode(), ""),
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), ""),
        (CLEAN.replace(",", "\t").encode("utf-16"), 'encoding = "utf-16"'),
        (b"Model;Units;From\nlarge;3,50;\n;;\nlarge;2,25;16.03.2026\n007;1.200,00;\n", ""),
        (
            b'List\n\nfrom, model ,units\n3/16/2026,large,$2.25\n,large,$3.50\n,007,"$1,200.00"',
            "",
        ),
        (
            b"model,units,from,Notes\nlarge,3.5,,x\nlarge,2.25,16 Mar 2026,\n007,1.2E+3,,\n",
            'ignore = "notes"',
        ),
    ],
)
def test_a_file_is_read_as_people_save_it(lite, tmp_path, saved, keys):
    (tmp_path / "prices.csv").write_bytes(saved)
    lite.apply(write(tmp_path / "billing.toml", with_card(card=f'file = "prices.csv"\n{keys}')))
    lite.send(use(1, "03-10", model="large"), use(1, "03-20", model="large"))
    lite.send(use(1, "03-20", model="007"))
    assert amounts(lite.invoice_on("04-02")) == ["1200.00", "3.50", "2.25"]


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        ("model,units,from\na,1,03/04/2026\n", 'date_order = "dmy"'),
        ("model;units\na;1,200\n", "could have decimals or thousands"),
        ("model,units\na,3,50\n", "row 2: has 3 cells"),
        ("model,units\na,€3\n", "row 2: units: '€3' is no number in the card's currency"),
        ("model,units\n4.47701E+11,3\n", "a spreadsheet has rounded"),
        ("model,units\na,1\nb,2\na,3\n", "row 4: it prices the same units .* as prices.csv, row 2"),
        ("model,units,notes\na,1,x\n", "list it in `ignore`"),
        (None, "No such file"),
    ],
)
def test_a_file_that_is_unclear_is_refused(lite, tmp_path, saved, problem):
    if saved:
        write(tmp_path / "prices.csv", saved)
    with pytest.raises(InvalidTerms, match=problem):
        lite.apply(write(tmp_path / "billing.toml", with_card(card='file = "prices.csv"')))


def test_a_catalog_that_is_sent_as_text_reads_no_file(lite, tmp_path):
    path = write(tmp_path / "prices.csv", CLEAN)
    with pytest.raises(InvalidTerms, match="has no files beside it"):
        lite.terms(with_card(card=f'file = "{path}"'))


def test_a_markup_is_part_of_the_price(lite):
    lite.terms(with_card(LARGE, card='markup = "12.5%"'))
    lite.send(use(8, "03-10", model="large"))
    (line,) = lite.invoice_on("04-02").lines
    assert (str(line.unit_price), str(line.amount)) == ("3.375", "27.00")
