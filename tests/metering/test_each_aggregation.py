"""What every aggregation must do, and the percentile and the running level by hand."""

import random

import pytest

from aggregation_checks import assert_it_bills, quantity, terms
from meterbook import InvalidTerms
from meterbook.metering import tables
from meterbook.metering.aggregations import AGGREGATIONS
from scenario import catalog, totals, use


@pytest.mark.parametrize("name", AGGREGATIONS)
def test_the_quantity_is_the_same_in_any_batches_and_order(lite, monkeypatch, name):
    kind, chance = AGGREGATIONS[name], random.Random(1)
    keys = [f'aggregation = "{name}"', *(f"{key} = 3" for key in kind.required_keys)]
    keys += ['value = "units"'] * kind.takes_value
    default = '[default_subscription]\nplan = "basic"\nstart = 2026-03-01'
    lite.terms(catalog(meter="\n".join(keys), more=default))
    events = [(chance.randint(1, 30), f"03-{chance.randint(1, 9):02}") for _ in range(40)]
    lite.send(*(use(*event) for event in events))
    (at_once,) = lite.at("03-31").preview().issued
    monkeypatch.setattr(tables, "_ROWS_AT_ONCE", 2)
    chance.shuffle(events)
    for start in range(0, len(events), 8):
        lite.send(*(use(*event, customer="bolt") for event in events[start : start + 8]))
    lite.refresh()
    found = [use.meters[0].quantity for use in lite.usage()]
    found += (invoice.lines[0].quantity for invoice in lite.close_on("04-02").issued)
    assert found == [at_once.lines[0].quantity] * 4


@pytest.mark.parametrize(
    ("aggregation", "keys", "quantities", "owed", "late"),
    [
        ("percentile", "percentile = 75", ["6", "9"], "12.00", "6.00"),
        # It is 6 for half a day, 9 for 9.5 days, 18 for 10 and 16.5 for 10. Then 12 more for 5.
        ("running_level", "", ["14.45", "17.25"], "28.90", "4.00"),
    ],
)
def test_it_bills(lite, monkeypatch, tmp_path, aggregation, keys, quantities, owed, late):
    lite.terms(terms(aggregation, keys))
    assert_it_bills(lite, monkeypatch, tmp_path, quantities, owed, late)


@pytest.mark.parametrize(
    ("percentile", "owed"), [(1, "2.00"), (50, "10.00"), ('"50.1%"', "12.00"), (100, "20.00")]
)
def test_a_percentile_is_the_value_at_the_nearest_rank(lite, percentile, owed):
    lite.terms(terms("percentile", f"percentile = {percentile}"))
    lite.send(*(use(n, f"04-{n:02}") for n in range(1, 11)))
    assert totals(lite.close_on("05-02")) == [owed]


@pytest.mark.parametrize(
    ("aggregation", "keys", "problem"),
    [
        ("percentile", "", "percentile: is required by percentile"),
        ("percentile", "percentile = 0.99", "must be from 1 to 100"),
        ("max", "percentile = 99", "percentile: unknown key"),
    ],
)
def test_a_key_of_its_own_is_checked(lite, aggregation, keys, problem):
    with pytest.raises(InvalidTerms, match=problem):
        lite.terms(terms(aggregation, keys))


def test_a_level_that_events_add_to_carries_in_from_all_of_them(lite):
    lite.terms(terms("running_level"))
    lite.send(use(5, "03-10"), use(-2, "03-20"), use(4, "04-16"))
    assert quantity(lite, "04-01", "05-01") == 5
    closing = lite.close_on("05-02")
    assert totals(closing) == ["10.00"]
    assert lite.explain(closing.issued[0].number, 1).lines[0].event_count == 3


def test_no_later_event_mends_such_a_level_once_one_is_unreadable(lite):
    lite.terms(terms("running_level"))
    lite.send(use("many", "03-10"), use(2, "03-20"))
    assert "unreadable" in lite.close_on("05-02").blocked[0].reason
