"""Usage by day or hour, and by one dimension."""

import pytest

from meterbook import Refused
from scenario import catalog, use

METER = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model", "region"]'
USERS = """
    [meters.users]
    event = "use"
    aggregation = "unique_count"
    value = "user"
    [customers.eu]
    parent = "acme"
"""


@pytest.mark.parametrize("has_rollups", [False, True])
def test_days_are_the_customers_own_and_a_parent_has_its_childrens_usage(shop, has_rollups):
    shop.terms(catalog(meter=METER, customer='timezone = "America/New_York"', more=USERS))
    shop.send(
        use(1, "03-08T04:59", model="a", region="x", user="u"),
        use(2, "03-08T05:00", model="a", region="x", user="u"),
        use(4, "03-09T03:59", model="a", region="y", user="u"),
        use(8, "03-09T04:00", model="b", region="y", user="v", customer="eu"),
    )
    if has_rollups:
        shop.refresh()
    days = shop.usage("acme", interval="day", dimension="model")
    assert [str(day.meters[0].quantity) for day in days] == [*"000000", "1", "6", "8"]
    assert [day.meters[1].quantity for day in days[6:]] == [1, 1, 1]
    assert [(its.dimensions, its.quantity) for its in days[7].meters[0].breakdown] == [
        ({"model": "a"}, 6)
    ]
    childs = shop.usage("eu", interval="day")
    assert [day.period_start for day in childs] == [day.period_start for day in days]
    assert len(shop.usage("acme", start="2026-03-08", end="2026-03-09", interval="hour")) == 23


def test_a_series_over_http(site):
    site.send(use(3, "03-19T10:30"), use(4, "03-19T10:59"), use(5, "03-19T12:00"))
    asked = {"customer": "acme", "from": "2026-03-19T10:00", "to": "2026-03-19T13:00"}
    hours = site.read.get("/v1/usage", params=asked | {"interval": "hour"}).json()["data"]
    assert [(hour["period_start"][11:13], hour["meters"][0]["quantity"]) for hour in hours] == [
        ("10", "7"),
        ("11", "0"),
        ("12", "5"),
    ]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"interval": "daily"}, "is one of hour, day"),
        ({"dimension": "modle"}, "did you mean 'model'"),
        ({"interval": "hour", "start": "2001-01-01"}, "more than 10,000 entries"),
    ],
)
def test_a_series_that_cannot_be_given_is_refused(lite, asked, words):
    lite.terms(catalog(meter=METER))
    with pytest.raises(Refused, match=words):
        lite.at("03-20").usage("acme", **asked)
