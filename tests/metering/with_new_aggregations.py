"""test_aggregations.py runs these against a copy of Meterbook that has three more aggregations."""

from decimal import Decimal

import pytest

from meterbook import InvalidTerms, verify_bundle
from meterbook.metering import live, tables
from scenario import catalog, lines, totals, use

APRIL = "start = 2026-04-01"


def terms(aggregation, more="", **others):
    meter = f'aggregation = "{aggregation}"\nvalue = "units"\nallow_negative = true\n{more}'
    return catalog("price = 2", meter=meter, **{"subscription": APRIL, **others})


def quantity(lite, start, end):
    (period,) = lite.usage("acme", start=f"2026-{start}", end=f"2026-{end}")
    return period.meters[0].quantity


@pytest.mark.parametrize(
    ("aggregation", "keys", "april", "from_the_11th", "owed", "late"),
    [
        # The values are 6, 3, 9 and -1.5, and the late one is 12.
        ("spread", "", "10.5", "10.5", "21.00", "6.00"),
        ("nth_greatest", "rank = 2", "6", "-1.5", "12.00", "6.00"),
        # It is 6 for half a day, 9 for 9.5 days, 18 for 10 and 16.5 for 10. Then 12 more for 5.
        ("balance", "", "14.45", "17.25", "28.90", "4.00"),
    ],
)
def test_it_bills(lite, monkeypatch, tmp_path, aggregation, keys, april, from_the_11th, owed, late):
    monkeypatch.setattr(tables, "_ROWS_AT_ONCE", 2)
    lite.terms(terms(aggregation, keys))
    for event in [(9, "04-11"), (6, "04-01"), ("-1.5", "04-21"), (3, "04-01T12:00")]:
        lite.send(use(*event))
    expected = [Decimal(april), Decimal(from_the_11th)]
    assert [quantity(lite, start, "05-01") for start in ("04-01", "04-11")] == expected

    assert lite.refresh().buckets == 3
    with monkeypatch.context() as only_rollups:
        only_rollups.setattr(live, "summarize", lambda *_: {})
        assert [quantity(lite, start, "05-01") for start in ("04-01", "04-11")] == expected

    invoice = lite.invoice_on("05-02")
    assert lines(invoice) == [("usage", owed)]
    (story,) = lite.explain(invoice.number, 1).lines
    assert [event.value for event in story.events] == ["6", "3", "9", "-1.5"]
    assert [day.events for day in story.days if day.events] == [2, 1, 1]

    lite.send(use(12, "04-26"))
    for review in lite.close().held:
        lite.reviews.approve(review.id, reason="real")
    may = lite.invoice_on("06-02")
    assert lines(may)[-1] == ("usage", late, "Apr")
    verification = lite.verify()
    assert (verification.checked, list(verification.mismatches)) == (2, [])
    lite.evidence(may.number, bundle := tmp_path / "may.zip")
    assert not verify_bundle(bundle).mismatches
    lite.refresh()
    assert lite.reconcile().diffs == []


def test_a_level_is_shared_between_slices_by_time(lite):
    change = APRIL + '\nchanges = [{ at = 2026-04-11, plan = "next" }]'
    lite.terms(terms("spread", subscription=change) + '[plans.next]\nextends = "basic"')
    lite.send(use(1, "04-05"), use(10, "04-20"))
    assert lines(lite.invoice_on("05-02")) == [("usage", "6.00"), ("usage", "12.00")]


def test_a_key_of_its_own_is_required_and_is_refused_elsewhere(lite):
    with pytest.raises(InvalidTerms, match="rank: is required by nth_greatest"):
        lite.terms(terms("nth_greatest"))
    with pytest.raises(InvalidTerms, match="rank: unknown key"):
        lite.terms(terms("spread", "rank = 2"))


def test_a_level_that_events_add_to_carries_in_from_all_of_them(lite):
    lite.terms(terms("balance"))
    lite.send(use(5, "03-10"), use(-2, "03-20"), use(4, "04-16"))
    assert quantity(lite, "04-01", "05-01") == 5
    closing = lite.close_on("05-02")
    assert totals(closing) == ["10.00"]
    assert lite.explain(closing.issued[0].number, 1).lines[0].event_count == 3


def test_no_later_event_mends_such_a_level_once_one_is_unreadable(lite):
    lite.terms(terms("balance"))
    lite.send(use("many", "03-10"), use(2, "03-20"))
    assert "unreadable" in lite.close_on("05-02").blocked[0].reason
