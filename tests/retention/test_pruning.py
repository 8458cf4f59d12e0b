import shutil
from random import Random

import pyarrow.parquet as pq
import pytest
from sqlalchemy import func, select, update

import s3_server
from meterbook import InvalidTerms, Refused, Unavailable
from meterbook.core.decimals import total
from meterbook.events.store import archive_files
from meterbook.restoring import restore
from meterbook.retention import pruning
from meterbook.storage import schema
from scenario import (
    ANY_SIZE,
    Shop,
    catalog,
    first_on,
    killed_after,
    lines,
    long,
    paid,
    start,
    time,
    totals,
    use,
)

DELETE = "[retention]\nmonths = 2\ndelete = true"
LEVEL = 'aggregation = "time_weighted"\nvalue = "units"\ndimensions = ["disk"]'
RUNNING = 'aggregation = "running_level"\nvalue = "units"'


def moving_to(folder):
    return f'[retention]\nmonths = 2\nmove_to = "{folder}"'


def through_july(shop, **terms):
    """March has 3 units, April 4, and so on. On 2 August, March to May are past the age bound."""
    shop.terms(catalog(**{"more": DELETE} | terms))
    for month in range(3, 8):
        shop.send(use(month, f"{month:02}-10", id=f"m{month}"))
        shop.close_on(f"{month + 1:02}-02")
    return shop


def ids(shop):
    return [event.id for event in shop.events.list()]


def held(pruned):
    return [(hold.customer, f"{hold.since:%m-%d}", hold.why) for hold in pruned.held]


def is_sound(shop):
    return (shop.verify().mismatches, shop.reconcile().diffs) == ([], [])


def in_database(shop):
    table = schema.segments
    local = select(func.sum(table.c.events)).where(table.c.live, table.c.place.is_(None))
    with shop.log.database.read() as tx:
        return tx.scalar(local) or 0


def test_old_events_are_deleted_and_verify_says_what_it_could_not_recompute(shop):
    through_july(shop).refresh()
    assert (shop.prune(dry_run=True).events, len(ids(shop))) == (3, 5)
    done = shop.prune()
    assert (done.events, done.before, ids(shop)) == (3, time("06-01"), ["m6", "m7"])
    checked = shop.verify()
    assert (checked.events, checked.deleted) == (2, 3)
    assert checked.not_recomputed == ["INV-000001", "INV-000002", "INV-000003"]
    assert is_sound(shop)
    assert shop.prune().events == 0
    assert [its.kind for its in shop.history()].count("events.delete") == 1
    assert total(month.recognized for month in shop.revenue()) == 25


def test_a_repeat_of_a_deleted_event_is_no_new_event(lite):
    through_july(lite).prune()
    assert lite.send(use(3, "03-10", id="m3"), use("4.0", "04-10", id="m4")) == {"duplicate": 2}
    assert lite.send(use(9, "08-01", id="m5")) == {"conflict": 1}
    assert lite.invoice_on("09-02").total == 0


def test_a_sealed_period_is_never_rated_again(lite, tmp_path):
    through_july(lite).prune()
    lite.send(use(1, "03-20"), use(1, "06-20"))
    lite.send(use(5, "04-20"), backfill="lost")
    assert "sealed" in lite.backfills.show("lost").worth[0].detail
    lite.backfills.approve("lost", "found")
    assert lines(lite.invoice_on("09-02"))[-1:] == [("usage", "1.00", "Jun")]
    assert lite.not_billed() == [("too_old", None, 1), ("too_old", None, 1)]
    assert lite.send(use(9, "03-10", id="m3"), correct=True, reason="r") == {"rejected": 1}
    assert lite.send(use(7, "03-11", id="m7"), correct=True, reason="r") == {"rejected": 1}
    for refused in (
        lambda: lite.reprice("INV-000001", too_old=True),
        lambda: lite.events.void("acme", "use", "m3", "wrong"),
        lambda: lite.events.void_import(1, "wrong"),
        lambda: lite.evidence("INV-000001", tmp_path / "bundle.zip"),
        lambda: lite.explain("INV-000001", by_field="user"),
        lambda: lite.usage("acme", start="2026-05-01"),
        lambda: lite.revenue("2026-03-20"),
    ):
        with pytest.raises(Refused, match="the retention period has deleted"):
            refused()
    (story,) = lite.explain("INV-000001", 1).lines
    assert (story.line.amount, story.note) == (3, "The retention period has deleted its events.")
    assert is_sound(lite)


def test_reports_and_documents_go_on_after_a_deletion(lite, tmp_path):
    through_july(lite).prune()
    (other := tmp_path / "other.toml").write_text(catalog("price = 2"))
    assert [(its.periods, its.difference) for its in lite.simulate_prices(other)] == [(2, 13)]
    assert lite.simulate_grace("1h")
    assert total(month.recognized for month in lite.revenue("2026-08-02")) == 25
    lite.lateness(), lite.status(), lite.alerts()
    lite.terms(catalog(more=DELETE, customer='name = "Acme, Inc."'))
    lite.reissue("INV-000001", "a new name")
    lite.void("INV-000002", "a gift")
    assert paid(lite) == 21
    assert is_sound(lite)


def test_sealed_time_cannot_be_given_a_subscription(lite):
    lite.send(use(100, "03-10", customer="zed"))
    through_july(lite).prune()
    zed = '\n[[customers.zed.subscriptions]]\nplan = "basic"\nstart = 2026-03-01'
    with pytest.raises(InvalidTerms, match=r"customers\.zed: this would bill time that is sealed"):
        lite.terms(catalog(more=DELETE + zed), retroactive=True)
    default = '\n[default_subscription]\nplan = "basic"\nstart = 2026-03-01'
    lite.send(use(1, "03-11", customer="zed"))
    lite.terms(catalog(more=DELETE + default), retroactive=True)
    assert totals(lite.close_on("08-03")) == []


def test_the_age_bound_keeps_its_events(lite):
    done = through_july(lite, policy="max_age_periods = 4").prune()
    assert (done.events, held(done)) == (
        1,
        [("acme", "04-01", "April 2026 is within the age bound")],
    )
    lite.send(use(1, "04-20"))
    assert lite.invoice_on("09-02").total == 1


def test_a_customer_on_hold_keeps_all_that_is_not_invoiced(lite):
    done = through_july(lite, customer="hold = true").prune()
    assert (done.events, held(done)) == (0, [("acme", "03-01", "that time has not been invoiced")])


@pytest.mark.parametrize(("amount", "deleted"), [(1000, 0), (5, 3)])
def test_a_grant_keeps_the_events_that_it_could_pay_while_it_has_a_balance(lite, amount, deleted):
    lite.terms(catalog())
    lite.prepaid.add("acme", amount, "a gift", free=True)
    assert through_july(lite).prune().events == deleted


def test_a_new_grant_does_not_keep_what_was_invoiced_before_it(lite):
    through_july(lite).at("08-03").prepaid.add("acme", 1000, "a gift", free=True)
    assert lite.prune().events == 3


def test_a_commitment_keeps_its_events_until_it_ends(lite):
    term = "\n[[customers.acme.commitments]]\namount = 5\nstart = 2026-04-01\nend = 2026-10-01"
    done = through_july(lite, more=DELETE + term).prune()
    assert (done.events, held(done)[0][:2]) == (1, ("acme", "04-01"))
    lite.close_on("10-02"), lite.close_on("11-02")
    assert lite.at("12-15").prune().events == 4


def test_a_waiting_backfill_and_a_late_adjustment_keep_their_period(lite):
    through_july(lite, policy='review_above = "100%"').send(use(1, "04-20"), backfill="lost")
    assert held(lite.prune()) == [("acme", "04-01", "the backfill 'lost' is waiting")]
    lite.at("08-20").backfills.approve("lost", "found")
    assert lite.prune().events == 0
    assert lite.invoice_on("09-02").total == 1
    assert held(lite.prune())[0] == ("acme", "04-01", "April 2026 was billed only lately")
    assert is_sound(lite)


def test_a_child_keeps_what_their_parent_needs(lite):
    child = '\n[customers.kid]\nparent = "acme"'
    lite.terms(catalog(policy="max_age_periods = 4", more=DELETE + child))
    for month in range(3, 8):
        lite.send(use(month, f"{month:02}-10", id=f"m{month}", customer="kid"))
        lite.close_on(f"{month + 1:02}-02")
    lite.prune()
    assert (ids(lite)[0], lite.verify().not_recomputed) == ("m4", ["INV-000001"])
    assert is_sound(lite)


def test_an_event_with_a_wrong_year_is_kept_for_30_days(lite):
    through_july(lite).send(use(1, "2025-08-01", id="slip"))
    lite.prune()
    assert "slip" in ids(lite)
    lite.at("09-02").prune()
    assert "slip" not in ids(lite)


def test_a_level_carries_on_from_its_last_report(lite):
    lite.terms(catalog(meter=LEVEL, more=DELETE))
    lite.send(use(1, "03-01", id="first", disk="a"), use(5, "03-01", id="b", disk="b"))
    lite.send(use(2, "03-10", id="last", disk="a"))
    for month in range(4, 9):
        lite.close_on(f"{month:02}-02")
    assert (lite.prune().events, ids(lite)) == (1, ["b", "last"])
    assert lite.invoice_on("09-02").total == 7
    with pytest.raises(Refused, match="can no longer be voided"):
        lite.events.void_import(2, "wrong")
    assert is_sound(lite)


def test_versions_of_an_event_go_together(lite):
    lite.terms(catalog(more=DELETE))
    lite.send(*(use(1, "03-10", id=name) for name in ("fixed", "moved", "void")))
    lite.at("06-20").send(use(2, "03-10", id="fixed"), correct=True, reason="r")
    lite.send(use(1, "06-10", id="moved"), correct=True, reason="r")
    lite.events.void("acme", "use", "void", "r")
    for month in range(6, 9):
        lite.close_on(f"{month:02}-21")
    assert (lite.prune().events, ids(lite)) == (3, ["moved", "moved"])
    assert lite.send(use(1, "03-10", id="void")) == {"duplicate": 1}
    assert is_sound(lite)


def test_old_rejects_and_conflicts_go_too(lite):
    lite.at("03-11").record([use(1, "03-10", id="x"), use(2, "03-10", id="x"), {"secret": 1}])
    through_july(lite).prune()
    assert lite.events.conflicts(all=True) == []
    assert [its.content for its in lite.events.rejected()] == ["deleted by the retention period"]
    assert is_sound(lite)


def test_a_seal_cannot_be_forged(lite):
    through_july(lite).prune()
    with lite.log.database.write() as tx:
        tx.execute(update(schema.deletions).values(before=schema.deletions.c.before * 2))
    assert lite.verify().mismatches[0].where == "the deleted time of acme"


def test_nothing_is_deleted_that_came_to_be_needed_meanwhile(lite, monkeypatch):
    prepare = pruning.Rewriting.prepare

    def overtaken(self):
        prepare(self)
        lite.events.void("acme", "use", "m5", "wrong")

    monkeypatch.setattr(pruning.Rewriting, "prepare", overtaken)
    with pytest.raises(Refused, match="nothing was deleted"):
        through_july(lite).prune()
    assert len(ids(lite)) == 5


def test_moved_events_are_still_in_the_log(shop, tmp_path):
    through_july(shop, more=moving_to(folder := tmp_path / "old"), policy='review_above = "100%"')
    assert (shop.prune(dry_run=True).events, folder.exists()) == (3, False)
    assert (shop.prune().events, in_database(shop), shop.prune().events) == (3, 2, 0)
    (march,) = (folder / "2026-03").iterdir()
    assert pq.read_table(march)["id"].to_pylist() == ["m3"]
    assert (shop.verify().not_recomputed, is_sound(shop)) == ((), True)
    shop.send(use(4, "03-10", id="m3"), correct=True, reason="it was 4")
    assert shop.invoice_on("09-02").total == 1
    march.unlink()
    assert "missing" in shop.verify().mismatches[0].problem


def test_a_close_reads_no_moved_file(lite, tmp_path):
    seats = f'[meters.seats]\nevent = "seat"\n{LEVEL}\n[plans.more]\ncurrency = "USD"\n'
    seats += 'prices = [{ meter = "seats", price = 10 }]\n'
    seats += '[[customers.acme.subscriptions]]\nplan = "more"\nstart = 2026-03-01\n'
    lite.at("03-01").send(use(2, "03-01", type="seat"))
    through_july(lite, more=seats + moving_to(tmp_path / "old")).prune()
    shutil.rmtree(tmp_path / "old")
    assert sorted(totals(lite.close_on("09-02"))) == ["0.00", "20.00"]


def test_an_erasure_reaches_moved_files(lite, tmp_path):
    lite.at("03-01").send(use(1, "03-01", user="ada@example.com"))
    through_july(lite, more=moving_to(folder := tmp_path / "old")).prune()
    lite.erase("acme", "asked", where="user=ada@example.com")
    assert lite.prune().events == 2
    data = [row for file in folder.glob("*/*") for row in pq.read_table(file)["data"].to_pylist()]
    assert (len(data), "ada" in "".join(data), is_sound(lite)) == (4, False, True)


@pytest.mark.parametrize("is_restored", [True, False])
def test_a_copy_of_the_books_deletes_none_of_their_files(lite, tmp_path, is_restored):
    lite.at("03-01").send(use(1, "03-01", user="ada@example.com"))
    through_july(lite, more=moving_to(tmp_path / "old")).prune()
    lite.backup(copy := tmp_path / "backup.db")
    if is_restored:
        backup, copy = copy, tmp_path / "drill.db"
        restore(str(copy), backup, ["none"], "a drill", lambda: lite.now, "tester")
    with Shop(str(copy)) as drill:
        done = drill.at("08-02").erase("acme", "a drill", where="user=ada@example.com")
        assert "Delete them once no other books are in use" in done.out_of_reach[-1]
        drill.terms(catalog(more=DELETE))
        assert drill.prune().events == 4
    assert is_sound(lite)


def test_a_folder_that_cannot_be_written_loses_nothing(lite, tmp_path):
    (tmp_path / "old").write_text("a file")
    with pytest.raises(Unavailable, match="cannot be written"):
        through_july(lite, more=moving_to(tmp_path / "old")).prune()
    (tmp_path / "old").unlink()
    assert (lite.prune().events, is_sound(lite)) == (3, True)


@first_on("sqlite")
def test_a_move_that_is_killed_leaves_no_stray_file(shop, tmp_path):
    through_july(shop, more=moving_to(folder := tmp_path / "old"))
    doom = killed_after("meterbook.events.store.archive_files", "write", 2)
    with start(shop, "prune", prelude=doom) as killed:
        assert killed.wait() == -9
    assert (shop.prune().events, len([*folder.glob("*/*")]), is_sound(shop)) == (2, 3, True)


@pytest.mark.long
def test_events_move_to_s3(lite, tmp_path, monkeypatch):
    if not (program := shutil.which("weed")):
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    with s3_server.running(program, tmp_path / "s3", "books") as settings:
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        assert through_july(lite, more=moving_to("s3://books/old")).prune().events == 3
        assert len(archive_files.names_in("s3://books/old", "2026-03")) == 1
        assert (in_database(lite), is_sound(lite)) == (2, True)


@pytest.mark.parametrize("table", ["months = 2", "months = 2\ndelete = true\nmove_to = '/old'"])
def test_retention_must_say_whether_to_move_or_delete(lite, table):
    with pytest.raises(InvalidTerms, match="give either move_to, or delete = true"):
        lite.terms(catalog(more=f"[retention]\n{table}"))


def test_the_command_says_what_went_and_what_stays(lite, cli):
    through_july(lite, policy="max_age_periods = 4")
    cli.at("08-02").env["METERBOOK_BOOKS"] = lite.location
    assert cli("prune").stdout.splitlines() == [
        "Deleted 1 event of 1 customer from before 1 June 2026.",
        "acme keeps those from 1 April 2026 on: April 2026 is within the age bound.",
    ]
    assert (
        "could no longer be recomputed, and was taken as issued: INV-000001" in cli("verify").stdout
    )


SHAPES = {
    "sum": {},
    "level": {"meter": LEVEL},
    "running": {"meter": RUNNING},
    "seats": {"meter": LEVEL, "plan": 'in_advance = ["units"]'},
    "mid-month": {
        "meter": LEVEL,
        "customer": 'timezone = "Asia/Tokyo"',
        "subscription": 'start = 2026-03-17\nalign = "start"',
    },
}


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 4))])
@pytest.mark.parametrize("shape", SHAPES)
def test_deleting_changes_no_invoice(lite, tmp_path, empty_file, shape, seed):
    """Twin books get the same late events, corrections and voids, and one is pruned."""
    policy, random = f'{ANY_SIZE}\nreview_floor = "1000000"', Random(f"{shape}{seed}")
    with Shop(str(shutil.copy(empty_file, tmp_path / "twin.db"))) as twin:
        for shop in (lite, twin):
            shop.terms(catalog(policy=policy, more=DELETE, **SHAPES[shape]))
        sent, deleted = [], 0
        for month in range(3, 12):
            days = [
                (month - random.choice([0, 0, 0, 1, 4]), random.randint(1, 20)) for _ in "123456"
            ]
            events = [
                use(random.randint(0, 9), f"{max(its, 1):02}-{day:02}", disk=random.choice("ab"))
                for its, day in days
            ]
            sent = [*sent[-3:], *(e for e in events if e["occurred_at"] > f"2026-{month:02}")]
            wrong, void = random.choice(sent), random.random() < 0.4
            for shop in (lite, twin):
                shop.at(f"{month:02}-25").send(*events)
                shop.send(wrong | {"data": {"units": 3, "disk": "a"}}, correct=True, reason="r")
                if void:
                    shop.events.void("acme", "use", wrong["id"], "r")
            ours, theirs = (shop.close_on(f"{month + 1:02}-02").issued for shop in (lite, twin))
            assert [*map(lines, ours)] == [*map(lines, theirs)]
            deleted += lite.prune().events
        assert (deleted > 5, is_sound(lite)) == (shape != "running", True)
