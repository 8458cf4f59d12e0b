"""A line's amount, divided by a field that is no dimension."""

import pytest

from meterbook import Refused
from price_lists import LARGE, with_card
from scenario import ANY_SIZE, catalog, use


def shares(books, invoice, by="workspace"):
    """For each line, and then for the whole document."""
    found = books.explain(invoice.number, by_field=by)
    every = [*(story.shares for story in found.lines), found.shares]
    return [{share.value: str(share.amount) for share in its} for its in every]


def test_every_line_is_divided_and_the_parts_add_up(shop):
    terms = {"plan": "fee = 10", "customer": 'tax = "10%"'}
    shop.terms(catalog(subscription='start = 2026-03-01\ndiscount = "50%"', **terms))
    shop.send(use(30, "03-10", workspace="a"), use(50, "03-10", workspace="b"), use(10, "03-10"))
    assert shares(shop, shop.invoice_on("04-02")) == [
        {None: "10.00"},
        {"a": "30.00", "b": "50.00", None: "10.00"},
        {"a": "-15.00", "b": "-25.00", None: "-10.00"},
        {"a": "1.50", "b": "2.50", None: "1.00"},
        {"a": "16.50", "b": "27.50", None: "11.00"},
    ]


def test_no_cent_is_lost_among_equals(lite):
    lite.terms(catalog("price = 1, per = 3"))
    lite.send(*(use(1, "03-10", key={"id": name}) for name in "abc"))
    assert shares(lite, lite.invoice_on("04-02"), "key.id")[0] == {
        "a": "0.33",
        "b": "0.34",
        "c": "0.33",
    }


def test_an_adjustment_goes_to_those_whose_usage_changed(lite):
    lite.terms(with_card(LARGE + '{ model = "large", units = 2, from = 2026-03-16 }'))
    lite.send(use(5, "03-10", "slip", model="large", workspace="a"))
    lite.send(
        use(5, "03-10", model="large", workspace="b"), use(1, "03-20", model="large", workspace="b")
    )
    assert shares(lite, lite.invoice_on("04-02"))[:2] == [
        {"a": "15.00", "b": "15.00"},
        {"b": "2.00"},
    ]
    lite.events.void("acme", "use", "slip", "a slip")
    lite.send(use(7, "03-11", model="large", workspace="c"))
    april = lite.invoice_on("05-02")
    assert shares(lite, april)[0] == {"a": "-15.00", "c": "21.00"}
    lite.customers.change("acme", name="Acme Inc.")
    assert shares(lite, lite.reissue(april.number, "name").cancellation)[0] == {
        "a": "15.00",
        "c": "-21.00",
    }


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        # The one level is 30 for ten days, as `a` reported, and then 15 for twenty.
        ("time_weighted", {"a": "10.00", "b": "10.00"}),
        ("running_level", {"a": "30.00", "b": "10.00"}),
        ("max", {"a": "20.00", "b": "10.00"}),
    ],
)
def test_levels(lite, aggregation, expected):
    meter = f'aggregation = "{aggregation}"\nvalue = "units"'
    lite.terms(catalog(meter=meter, subscription="start = 2026-04-01"))
    lite.send(use(30, "04-01", workspace="a"), use(15, "04-11", workspace="b"))
    assert shares(lite, lite.invoice_on("05-02"))[0] == expected


def test_added_seats_go_to_those_who_added_them(lite):
    meter = 'aggregation = "running_level"\nvalue = "units"'
    terms = {"plan": 'in_advance = ["units"]', "subscription": "start = 2026-04-01"}
    lite.terms(catalog("price = 30", meter=meter, policy=ANY_SIZE, **terms))
    lite.send(use(2, "04-01", workspace="a"))
    lite.close()
    lite.send(use(1, "04-21", workspace="b"))
    assert shares(lite, lite.close().issued[0])[0] == {"b": "10.00"}


def test_a_field_that_cannot_be_named_is_refused(lite):
    lite.terms(catalog())
    with pytest.raises(Refused, match=r"--by-field: 'a..b' is not a field name"):
        lite.explain(lite.invoice_on("04-02").number, by_field="a..b")
