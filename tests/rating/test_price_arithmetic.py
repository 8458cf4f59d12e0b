"""What each price model charges for a quantity, before rounding. No test here opens books."""

from decimal import Decimal
from fractions import Fraction

import pytest

from meterbook.accounts import catalog_file
from scenario import catalog

TIERS = "tiers = [{ up_to = 10, price = 2, flat = 5 }, { up_to = 20, price = 1 }, { flat = 7 }]"
GRADUATED, VOLUME = f'model = "graduated", {TIERS}', f'model = "volume", {TIERS}'
PACKAGE = 'model = "package", size = 100, price = 3'


def model_of(price):
    parsed = catalog_file.parse(catalog(price))
    assert parsed.problems == ()
    return parsed.catalog.plans["basic"].prices[0].price_model


@pytest.mark.parametrize(
    ("price", "quantity", "charge"),
    [
        ("price = 0.005", "3", "0.015"),
        ("price = 1, per = 3", "2", "2/3"),
        ("price = 2", "0", "0"),
        ("price = 2", "-4", "-8"),
        (PACKAGE, "0", "0"),
        (PACKAGE, "0.000000000001", "3"),
        (PACKAGE, "200", "6"),
        (PACKAGE, "201", "9"),
        (PACKAGE, "-150", "0"),
        (GRADUATED, "-4", "5"),
        (GRADUATED, "0", "5"),
        (GRADUATED, "10", "25"),
        (GRADUATED, "10.5", "25.5"),
        (GRADUATED, "20", "35"),
        (GRADUATED, "21", "42"),
        (f"{GRADUATED}, per = 3", "12", "37/3"),  # `per` does not divide a flat amount
        (VOLUME, "-4", "5"),
        (VOLUME, "10", "25"),
        (VOLUME, "10.5", "10.5"),
        (VOLUME, "20", "20"),
        (VOLUME, "21", "7"),
        (f"{VOLUME}, per = 3", "10", "35/3"),
    ],
)
def test_the_charge_is_exact(price, quantity, charge):
    assert model_of(price).charge(Decimal(quantity)) == Fraction(charge)


@pytest.mark.parametrize(
    ("price", "used"),
    [
        (GRADUATED, [(10, 10, 2, 5), (20, 4, 1, 0)]),
        (VOLUME, [(20, 14, 1, 0)]),
        (PACKAGE, []),
        ("price = 1", []),
    ],
)
def test_the_tiers_that_a_quantity_uses(price, used):
    uses = model_of(price).tiers_used(Decimal(14))
    assert [(use.up_to, use.quantity, use.unit_price, use.flat) for use in uses] == used


@pytest.mark.parametrize(
    ("price", "unit_price", "words"),
    [
        ("price = 3", 3, "3.00"),
        ("price = 3, per = 1000", 3, "3.00 per 1,000"),
        (PACKAGE, 3, "3.00 per pack of 100"),
        (f"{GRADUATED}, per = 10", None, "3.00 per 10"),
        (VOLUME, None, "3.00"),
    ],
)
def test_how_a_line_shows_its_price(price, unit_price, words):
    model = model_of(price)
    assert (model.unit_price, model.price_words("3.00", model.per)) == (unit_price, words)
