"""One month under an aggregation, through every part of Meterbook that reads its quantity."""

from decimal import Decimal

from meterbook import verify_bundle
from meterbook.metering import live, tables
from scenario import catalog, lines, use


def terms(aggregation, more="", **others):
    meter = f'aggregation = "{aggregation}"\nvalue = "units"\nallow_negative = true\n{more}'
    return catalog("price = 2", meter=meter, **{"subscription": "start = 2026-04-01", **others})


def quantity(lite, start, end):
    (period,) = lite.usage("acme", start=f"2026-{start}", end=f"2026-{end}")
    return period.meters[0].quantity


def assert_it_bills(lite, monkeypatch, tmp_path, quantities, owed, late):
    """The values are 6, 3, 9 and -1.5, and a late one is 12. Each unit costs 2.00.

    `quantities` are those of April, and of April from the 11th.
    """
    monkeypatch.setattr(tables, "_ROWS_AT_ONCE", 2)
    monkeypatch.setattr("meterbook.metering.measure._MANY_EVENTS", 2)
    monkeypatch.setattr("meterbook.metering.measure._MOST_HELD_CELLS", 3)
    for event in [(9, "04-11"), (6, "04-01"), ("-1.5", "04-21"), (3, "04-01T12:00")]:
        lite.send(use(*event))
    expected = list(map(Decimal, quantities))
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
