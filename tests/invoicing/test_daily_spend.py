"""Spend day by day adds up to the period's lines."""

from datetime import date

import pytest

from scenario import catalog, use

BY_MODEL = 'aggregation = "{}"\nvalue = "units"\ndimensions = ["model"]'


def days(shop, customer="acme", by=None):
    found = shop.daily_spend(customer, date(2026, 3, 1), date(2026, 4, 30), by)
    return [(f"{it.day:%m-%d}", it.group, str(it.quantity), str(it.amount)) for it in found.uses]


def test_the_allowance_goes_first_and_days_are_the_customers_own(shop):
    zone = 'timezone = "Europe/Berlin"'
    shop.terms(catalog("price = 1, included = 10", meter=BY_MODEL.format("sum"), customer=zone))
    shop.send(use(8, "03-02T12:00", model="big"), use(6, "03-28T23:30", model="big"))
    shop.send(use(2, "03-29T21:30", model="small"))
    shop.close_on("04-02")
    shop.send(use(13, "03-31T22:30", model="small"), use(1, "03-30", model="small"))
    assert days(shop) == [
        ("03-02", "big", "8", "0.00"),
        ("03-29", "big", "6", "4.50"),
        ("03-29", "small", "2", "1.50"),
        ("03-30", "small", "1", "1.00"),
        ("04-01", "small", "13", "3.00"),
    ]


@pytest.mark.parametrize(
    ("aggregation", "amounts"),
    [("max", ["5.00", "0.00", "2.00"]), ("unique_count", ["1.00", "0.00", "1.00"])],
)
def test_a_day_costs_what_it_adds(lite, aggregation, amounts):
    lite.terms(catalog(meter=BY_MODEL.format(aggregation)))
    lite.send(*(use(units, f"03-0{day}", model="m") for day, units in enumerate((5, 5, 7), 1)))
    assert [amount for *_, amount in days(lite)] == amounts


def test_a_parent_sees_each_child_and_a_child_only_themselves(shop):
    children = '[customers.east]\nparent = "acme"\n[customers.west]\nparent = "acme"'
    shop.terms(catalog(more=children))
    shop.send(use(1, "03-02"), use(2, "03-02", None, "east"), use(4, "03-02", None, "west"))
    assert [row[1:] for row in days(shop)] == [
        (None, "1", "1.00"),
        ("east", "2", "2.00"),
        ("west", "4", "4.00"),
    ]
    assert days(shop, "east", "(child)") == [("03-02", "units", "2", "2.00")]
