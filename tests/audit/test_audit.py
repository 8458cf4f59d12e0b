"""explain, evidence and reconcile."""

import json
from decimal import Decimal
from zipfile import ZipFile

import pytest
from sqlalchemy import text

from meterbook import FileOptions, NotFound, Refused, verify_bundle
from meterbook.audit.reconcile import reconcile
from meterbook.metering import rollups
from scenario import catalog, drop_guard, rewrite_last_segment, time, use, write

BY_MODEL = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
TIERS = "tiers = [{ up_to = 50, price = 2 }, { price = 1 }]"
PRICES = (
    f'where = {{ model = "big" }}, model = "graduated", {TIERS} }}, {{ meter = "units", price = 1'
)
RIVAL = """
    [plans.secret-deal]
    extends = "basic"
    fee = 77777
    [customers.globex]
    name = "Globex Corp"
    subscriptions = [{ plan = "secret-deal", start = 2026-03-01 }]"""


@pytest.fixture
def disputed(shop):
    """Acme's March is INV-000002. INV-000004 is April, with an adjustment to March."""
    shop.terms(
        catalog(PRICES, meter=BY_MODEL, customer='timezone = "America/Los_Angeles"', more=RIVAL)
    )
    shop.send(
        use(40, "03-10T07:00", "a", model="big", our_cost="0.123456"),
        use(60, "03-10T06:59", "=b", model="big"),
        use(5, "03-11", "c", model="small"),
        use(3, "03-12", "wrong", model="big"),
        use(99, "03-12", "theirs", customer="globex", model="big"),
        source="api",
    )
    shop.close_on("04-02")
    shop.at("04-05").send(use(10, "03-20", "late", model="big"), source="mobile")
    shop.events.void("acme", "use", "wrong", "a test call")
    shop.sources.retire("mobile")
    shop.close_on("05-02")
    return shop


def test_a_line_leads_to_its_tiers_its_days_and_its_events(disputed):
    (story,) = disputed.explain("INV-000002", 1).lines

    assert (str(story.line.amount), [tier.quantity for tier in story.line.tiers]) == (
        "153.00",
        [50, 53],
    )
    assert [(day.day.day, day.quantity, day.events) for day in story.days] == [
        (9, 60, 1),
        (10, 40, 1),
        (11, 3, 1),
    ]
    assert [(event.id, event.value) for event in story.events] == [
        ("=b", "60"),
        ("a", "40"),
        ("wrong", "3"),
    ]
    first = story.events[0]
    assert (first.occurred_at, first.ingested_at, first.source) == (
        time("03-10T06:59"),
        time("03-12"),
        "api",
    )
    assert [len(line.days) for line in disputed.explain("INV-000002").lines] == [3, 1]
    with pytest.raises(NotFound, match="1 to 2"):
        disputed.explain("INV-000002", 3)


def test_an_adjustment_shows_before_after_and_only_what_changed(disputed):
    (story,) = disputed.explain("INV-000004", 1).lines
    assert [str(one.amount) for one in (story.before, story.after, story.line)] == [
        "153.00",
        "160.00",
        "7.00",
    ]
    assert [(event.change, event.id, event.source) for event in story.events] == [
        ("removed", "wrong", "api"),
        ("added", "late", "mobile"),
    ]


def test_a_level_is_explained_by_the_report_that_carries_in(lite):
    lite.terms(catalog(meter='aggregation = "time_weighted"\nvalue = "units"'))
    lite.send(use(9, "01-05", "old"), use(31, "02-05", "carried"), use(0, "03-03", "off"))
    (story,) = lite.explain(lite.invoice_on("04-02").number, 1).lines
    assert [event.id for event in story.events] == ["carried", "off"]
    assert [(day.day.day, day.quantity) for day in story.days] == [(1, 1), (2, 1), (3, 0)]


def test_against_the_customers_own_log(disputed, tmp_path):
    theirs = [
        use("40.0", "03-10T07:00", "a", note="theirs"),
        use("40.0", "03-10T07:00", "a"),
        use(6, "03-10T06:59", "=b"),
        use(3, "03-12", "wrong"),
        use(10, "03-20", "late"),
        use(1, "03-21", "lost"),
        use(1, "04-21", "april"),
    ]
    found = disputed.compare("INV-000002", write(tmp_path / "theirs.jsonl", theirs))
    assert (found.same, found.ignored) == (2, 2)
    assert [
        (disagreement.kind, disagreement.id, disagreement.detail)
        for disagreement in found.disagreements
    ] == [
        ("different", "=b", "units: 60 here, 6 there"),
        ("missing_there", "c", "billed, but not in the file"),
        ("missing_here", "late", "received, but not in time for this document"),
        ("missing_here", "lost", "not in the log"),
    ]


def test_a_log_without_ids_is_matched_by_time_and_content(lite, tmp_path):
    lite.terms(catalog())
    lite.send(use(1, "03-10", "a"), use(2, "03-10", "b"))
    lite.close_on("04-02")
    file = write(
        tmp_path / "theirs.csv", "occurred_at,Units\n2026-03-10T00:00Z,3\n2026-03-10T00:00Z,1\n"
    )
    found = lite.compare(
        "INV-000001",
        file,
        FileOptions(set={"customer": "acme", "type": "use"}, id_from_content=True),
    )
    assert (found.same, [disagreement.detail for disagreement in found.disagreements]) == (
        1,
        ["units: 2 here, 3 there"],
    )


def contents(path):
    with ZipFile(path) as bundle:
        return {name: bundle.read(name).decode() for name in bundle.namelist()}


@pytest.mark.parametrize(("number", "events"), [("INV-000002", 4), ("INV-000004", 4)])
def test_a_bundle_verifies_alone_and_holds_nothing_of_anyone_elses(
    disputed, tmp_path, cli, number, events
):
    disputed.evidence(number, tmp_path / "bundle.zip")

    assert cli.json("verify --bundle bundle.zip") == {
        "checked": 1,
        "events": events,
        "mismatches": [],
    }
    files = contents(tmp_path / "bundle.zip")
    assert json.loads(files["invoice.json"])["number"] == number
    assert ",'=b," in files["events.csv"]
    whole = "".join(files.values()).lower()
    assert [
        word
        for word in ("globex", "secret", ":77777", '"77777', "theirs", "our_cost")
        if word in whole
    ] == []


@pytest.mark.parametrize(
    ("name", "old", "new", "places"),
    [
        (
            "events.csv",
            '""units"":40',
            '""units"":4',
            {"events.csv", "events.csv, row 2 (event a)", "INV-000002, total"},
        ),
        (
            "invoice.json",
            '"total":"158.00"',
            '"total":"15.00"',
            {"invoice.json", "INV-000002, total"},
        ),
        ("events.csv", "\n2,", "\n99999999999999999999999,", {"events.csv, row 2 (event a)"}),
        ("terms.json", '"up_to":"50"', '"up_to":"5"', {"terms.json"}),
    ],
)
def test_a_corrupted_bundle_is_found_and_located(disputed, tmp_path, name, old, new, places):
    disputed.evidence("INV-000002", tmp_path / "bundle.zip")
    files = contents(tmp_path / "bundle.zip")
    assert old in files[name]
    with ZipFile(tmp_path / "changed.zip", "w") as changed:
        for one, content in (files | {name: files[name].replace(old, new)}).items():
            changed.writestr(one, content)
    assert places <= {
        mismatch.where for mismatch in verify_bundle(tmp_path / "changed.zip").mismatches
    }
    (tmp_path / "cut.zip").write_bytes((tmp_path / "bundle.zip").read_bytes()[:-50])
    assert "not a whole bundle" in verify_bundle(tmp_path / "cut.zip").mismatches[0].problem


def change(shop, statement, **values):
    with shop.log.database.write() as tx:
        assert tx.execute(text(statement), values).rowcount


def test_sound_books_reconcile_and_each_run_is_stored(disputed):
    disputed.send(use(1, "03-10T07:00", "a"), use(1, "03-10", ""), use(1, "04-10"))
    disputed.send(use(1, "03-13"), backfill="waiting")
    disputed.ledger.lock("2026-03", "audited")
    assert [disputed.reconcile().diffs for _ in range(2)] == [[], []]
    assert [run.id for run in disputed.reconciliations()] == [1, 2]


@pytest.mark.parametrize(
    ("damage", "stored"),
    [
        ("UPDATE rollups SET body = (SELECT body FROM rollups WHERE customer = 'globex')", "99"),
        ("DELETE FROM rollups", None),
    ],
)
def test_a_wrong_rollup_is_located_and_rebuilt(disputed, damage, stored):
    disputed.refresh()
    day = (time("03-20") - time("1970-01-01")).days
    change(disputed, f"{damage} WHERE customer = 'acme' AND day = :day", day=day)

    (found,) = disputed.reconcile().diffs

    assert (found.kind, found.done) == ("rollup", "rebuilt")
    assert found.where.startswith("units of acme on 2026-03-20")
    assert (
        found.stored and found.stored["series"][0]["value"],
        found.recomputed["series"][0]["value"],
    ) == (stored, "10")
    assert disputed.reconcile().diffs == []


def test_a_rollup_that_stays_wrong_is_retried_with_backoff(lite, monkeypatch):
    lite.terms(catalog())
    lite.send(use(5, "03-10"))
    monkeypatch.setattr(rollups, "summarize", lambda *_: {})
    waits = []
    (found,) = reconcile(lite.log, None, waits.append).diffs
    assert (waits, found.done) == ([0, 1, 2, 4], "still wrong after 4 rebuilds")


def test_a_changed_ledger_entry_is_located_and_opens_one_review(disputed):
    drop_guard(disputed, "entries")
    change(disputed, "UPDATE entries SET amount = '-9.00' WHERE adjustment_for_period IS NOT NULL")

    assert disputed.reconcile(Decimal(2)).diffs[0].done is None
    (found,) = disputed.reconcile().diffs

    assert (found.kind, found.where) == ("ledger", "INV-000004, revenue in 2026-03")
    assert (str(found.stored), str(found.recomputed), found.done) == (
        "-9.00",
        "-7.00",
        "review 1 is open",
    )
    disputed.reconcile()
    disputed.close_on("06-02")
    (review,) = disputed.reviews.list()
    assert (review.kind, str(review.amount), disputed.status().discrepancies) == (
        "discrepancy",
        "2.00",
        [review],
    )
    with pytest.raises(Refused, match="discrepancy"):
        disputed.reviews.waive(review.id, reason="no")
    disputed.reviews.approve(review.id, reason="restored by hand")
    assert disputed.reconcile().diffs[0].done == "review 1 is approved"


def test_a_changed_event_is_located_with_the_money_that_it_moves(disputed):
    rewrite_last_segment(disputed, lambda rows: [{**rows[0], "data": '{"model":"big","units":30}'}])
    found = {difference.where: difference for difference in disputed.reconcile().diffs}
    assert any(where.startswith("event late of acme") for where in found)
    total = found["INV-000004, total"]
    assert (total.stored, total.recomputed, total.done) == ("7.00", "27.00", "review 1 is open")


def test_counts_that_do_not_add_up_are_found(lite):
    lite.send(use(1, "03-10"), use(1, "03-10", ""))
    change(lite, "DELETE FROM rejects")
    change(lite, "UPDATE imports SET received = 3")
    assert [
        (difference.kind, difference.stored, difference.recomputed)
        for difference in lite.reconcile().diffs
    ] == [
        ("counts", 3, 2),
        ("counts", 1, 0),
    ]


def test_revenue_moved_out_of_a_locked_month_is_found(disputed):
    disputed.ledger.lock("2026-03", "reported")
    drop_guard(disputed, "entries")
    change(
        disputed,
        "UPDATE entries SET month = '2026-04' WHERE document = 'INV-000002' AND month > ''",
    )
    assert [difference.where for difference in disputed.reconcile().diffs] == [
        "INV-000002, revenue in 2026-04",
        "INV-000002, revenue in 2026-03",
    ]


def test_against_covers_the_events_of_an_adjustment_too(disputed, tmp_path):
    theirs = write(tmp_path / "theirs.jsonl", [use(1, "03-20", "late"), use(5, "03-11", "c")])
    (found,) = disputed.compare("INV-000004", theirs).disagreements
    assert (found.id, found.detail) == ("late", "units: 10 here, 1 there")


def test_a_bundle_has_no_price_or_filter_that_names_another(lite, tmp_path):
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["org"]'
    meter += '\nunless = { org = ["initech", "test"] }'
    lite.terms(
        catalog(
            'where = { org = "globex" }, price = "0.37" }, { meter = "units", price = 1',
            meter=meter,
        )
    )
    lite.send(use(5, "03-10", org="acme"), use(9, "03-10", "internal", org="test"))
    lite.evidence(lite.invoice_on("04-02").number, tmp_path / "bundle.zip")
    whole = "".join(contents(tmp_path / "bundle.zip").values())
    assert [word for word in ("globex", "0.37", "initech", "internal") if word in whole] == []
    assert verify_bundle(tmp_path / "bundle.zip").mismatches == []


def test_a_draw_is_explained_by_the_time_that_its_grant_covers(lite):
    lite.terms(catalog(plan="fee = 31"))
    lite.at("03-01").prepaid.add("acme", 60, "deal", start="2026-03-11", expires="2026-03-21")
    lite.send(use(35, "03-05"), use(35, "03-15"))
    stories = lite.explain(lite.invoice_on("04-02").number).lines
    assert [story.note for story in stories] == [
        *(None, None),
        "Of the grant's 60.00, this document leaves 15.00."
        " It pays for 11 March 2026 to 20 March 2026, whose charges come to 45.00.",
    ]
