"""test_aggregations.py runs these against a copy of Meterbook that has one more aggregation."""

from aggregation_checks import assert_it_bills, terms
from scenario import lines, use


def test_it_bills(lite, monkeypatch, tmp_path):
    lite.terms(terms("spread"))
    assert_it_bills(lite, monkeypatch, tmp_path, ["10.5", "10.5"], "21.00", "6.00")


def test_a_level_is_shared_between_slices_by_time(lite):
    change = 'start = 2026-04-01\nchanges = [{ at = 2026-04-11, plan = "next" }]'
    lite.terms(terms("spread", subscription=change) + '[plans.next]\nextends = "basic"')
    lite.send(use(1, "04-05"), use(10, "04-20"))
    assert lines(lite.invoice_on("05-02")) == [("usage", "6.00"), ("usage", "12.00")]
