import json
import shlex
from pathlib import Path

from scenario import ROOT, catalog, time, use, write

EXAMPLE = ROOT / "examples/ai-api"


def arriving(event, at, source=None):
    return {**event, "ingested_at": time(at).isoformat(), **({"source": source} if source else {})}


def billed(cli, events, status=0, **terms):
    write("billing.toml", catalog(**terms))
    result = cli.json(f"bill {write('usage.jsonl', events)} --config billing.toml", status)
    amounts = [
        [line["amount"] + "*" * bool(line["adjustment_for_period"]) for line in invoice["lines"]]
        for invoice in result["issued"]
    ]
    return amounts, [(entry["reason"], entry["amount"]) for entry in result["unbilled"]]


def test_files_are_complete_through_the_period_of_the_last_event(cli):
    assert billed(cli, [use(2, "05-01"), use(1, "03-10")]) == ([["1.00"], [], ["2.00"]], [])
    assert sorted(path.name for path in Path().iterdir()) == ["billing.toml", "usage.jsonl"]


def test_arrivals_are_replayed_in_their_own_order(cli):
    events = [
        arriving(use(7, "03-31"), "04-01T06:00:02"),
        arriving(use(100, "03-10"), "03-10"),
        arriving(use(50, "04-01T06:00"), "04-01T06:00:01"),
        arriving(use(3, "03-31"), "04-01T06:00:01"),
    ]
    assert billed(cli, events) == ([["103.00"], ["50.00", "7.00*"]], [])


def test_a_slow_source_holds_the_replayed_close(cli):
    retried = use(100, "03-10")
    events = [
        arriving(retried, "03-10", "web"),
        arriving(retried, "03-11", "mobile"),
        arriving(use(1, "04-05"), "04-05", "web"),
        arriving(use(40, "03-30"), "04-06", "mobile"),
        arriving(use(1, "04-07"), "04-07", "mobile"),
        arriving(use(60, "03-30"), "04-08", "mobile"),
    ]
    assert billed(cli, events) == ([["140.00"], ["2.00"]], [("held", "60.00")])
    idle = '[sources.mobile]\nidle_after = "2d"'
    assert billed(cli, events, more=idle) == ([["100.00"], ["2.00"]], [("held", "100.00")])


def test_amendments_are_replayed_a_day_apart(cli):
    late = [
        arriving(use(n, "03-20"), at)
        for n, at in ((1, "04-05"), (2, "04-05T01:00"), (4, "04-05T02:00"), (8, "04-20"))
    ]
    events = [arriving(use(100, "03-10"), "03-10"), arriving(use(50, "04-02"), "04-02"), *late]
    amounts, _ = billed(cli, events, policy='adjustments = "amendment"')
    assert amounts == [["100.00"], ["1.00*"], ["6.00*"], ["8.00*"], ["50.00"]]


def test_a_blocked_period_or_a_bad_row_needs_a_person(cli):
    assert billed(cli, [use("?", "03-10")], 1) == ([], [("unreadable", None)])
    assert billed(
        cli, [use(1, "03-10"), arriving(use(2, "03-10"), "03-10") | {"ingested_at": "?"}], 1
    ) == ([["1.00"]], [])


def test_the_example_shows_an_adjustment_a_hold_and_usage_that_came_too_late(cli):
    files = shlex.join([str(EXAMPLE / "usage.jsonl"), "--config", str(EXAMPLE / "billing.toml")])
    result = cli.json(f"bill {files} --out invoices --keep kept.db")
    assert [invoice["total"] for invoice in result["issued"]] == [
        "43.41",
        "126.99",
        "46.01",
        "127.96",
        "41.13",
        "108.80",
    ]
    assert [(entry["reason"], entry["amount"]) for entry in result["unbilled"]] == [
        ("too_old", "1.86"),
        ("held", "30.48"),
    ]
    assert (
        "Usage for January 2026, billed in February" in Path("invoices/INV-000004.json").read_text()
    )
    assert json.loads(Path("invoices/INV-000004.json").read_text()) == result["issued"][3]
    assert cli.json("verify --books kept.db") == {"checked": 6, "events": 154, "mismatches": []}
    cli(f"bill {files} --keep kept.db", 2)


def test_a_busy_source_is_not_taken_for_idle_while_another_holds_the_replay(cli):
    backlog = [arriving(use(1, "03-20"), day, "b") for day in ("03-31", "04-01", "04-02", "04-03")]
    events = [
        arriving(use(100, "03-30"), "03-31", "a"),
        *backlog,
        arriving(use(1, "04-03"), "04-03T13:00", "a"),
        arriving(use(50, "03-21"), "04-04", "b"),
    ]
    assert billed(cli, events, more='[sources.b]\nidle_after = "36h"') == (
        [["154.00"], ["1.00"]],
        [],
    )


def test_the_replay_ages_periods_when_live_books_would(cli):
    first, late = arriving(use(100, "03-10"), "03-10"), arriving(use(9, "03-11"), "07-10")
    others = [
        arriving(use(1, f"0{month}-02", type="ping"), f"0{month}-02") for month in range(4, 8)
    ]
    ended = "start = 2026-03-01\nend = 2026-04-01"
    assert ("too_old", "9.00") in billed(cli, [first, *others, late], 1, subscription=ended)[1]
    idle, last = '[sources.feed]\nidle_after = "1h"', arriving(use(1, "07-11"), "07-11")
    assert billed(cli, [first, late, last], more=idle)[1] == [("too_old", "9.00")]
    assert billed(cli, [first, late], more=idle) == ([["100.00"]], [("pending", "9.00")])


def test_names_that_are_nearly_known_are_pointed_out_even_beside_csv(cli):
    write(
        "billing.toml",
        catalog(meter='aggregation = "sum"\nvalue = "units"\ndefault = { units = 0 }'),
    )
    events = [
        use(None, "03-10", unit=5),
        use(1, "03-10", type="Use."),
        use(None, "03-10", customer="acmee"),
    ]
    notes = cli(f"bill {write('usage.jsonl', events)} --config billing.toml --csv", 1).stderr
    assert "no meter reads the type 'Use.'; did you mean 'use'?" in notes
    assert "no meter reads the field 'unit'; did you mean 'units'?" in notes
    assert "the customer 'acmee' is unknown; did you mean 'acme'?" in notes
    assert "no_subscription" in notes


def test_two_spellings_of_one_customer_are_pointed_out_under_a_default_subscription(cli):
    write(
        "billing.toml", catalog(more='[default_subscription]\nplan = "basic"\nstart = 2026-03-01')
    )
    cli("apply billing.toml")
    events = [use(1, "03-10", customer=name) for name in ("ACME", "acme2", "beta", "Beta")]
    assert cli.json(f"ingest {write('usage.jsonl', events)}")["slips"] == [
        "the customer 'ACME' is unknown; did you mean 'acme'?",
        "the customer 'Beta' is unknown; did you mean 'beta'?",
    ]


def test_bill_does_not_write_over_another_months_invoices(cli):
    for month, status in (("03", 0), ("03", 0), ("04", 2)):
        write("billing.toml", catalog(subscription=f"start = 2026-{month}-01"))
        write("usage.jsonl", [use(1, f"{month}-10")])
        cli.at("06-01")("bill usage.jsonl --config billing.toml --out out", status)
    assert time("03-01").isoformat()[:10] in Path("out/INV-000001.json").read_text()
