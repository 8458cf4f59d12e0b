"""No restore uses a number twice, or lets a period close without the events that it lost."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from meterbook import Refused
from meterbook.events import cancelling
from meterbook.events.sources import LostArrivals, ProducersWord
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.run import close
from meterbook.restoring import restore
from scenario import Shop, catalog, start, time, totals, use

RETIRE = "sources retire lost-in-restore --reason resent"


def test_a_restore_keeps_numbers_and_revocations_and_waits_for_a_person(cli):
    with Shop("meterbook.db") as shop:
        shop.terms(toml := catalog())
        shop.keys.create("gateway", "ingest")
        shop.one_offs.charge("acme", 1, "before", now=True)
        link, _ = (shop.portal.create("acme", "300d") for _ in range(2))
        shop.webhooks.add("https://old.invalid/hooks")
        shop.send(use(10, "03-10"))
        shop.backup("copy.db")
        shop.send(use(90, "03-11"))
        shop.one_offs.charge("acme", 2, "after", now=True)
        shop.keys.revoke("gateway")
        shop.portal.revoke(link.id)
        shop.webhooks.remove(1)
        assert "is in use" in cli("restore copy.db --reason x", 2).stderr
        for suffix in ("", "-wal"):  # as a server that was killed leaves them
            shutil.copy(f"meterbook.db{suffix}", f"killed.db{suffix}")
    result = cli.at("04-02").json("restore copy.db --books killed.db --reason x", 1)
    assert result["lost_documents"] == ["INV-000002"]
    assert result["revoked_again"] == ["gateway", "portal link 1", "webhook 1"]
    with Shop("killed.db").at("04-02") as shop, Shop(result["set_aside"]) as before:
        assert (shop.status().events, before.status().events) == (1, 2)
        assert ([link.id for link in shop.portal.list()], shop.webhooks.list()) == ([2], [])
        shop.sources.heartbeat("api")
        assert close(shop.log, CloseOptions(scheduled=True)).issued == []
        assert [alert.kind for alert in shop.alerts()] == ["stalled", "events_missing", "restored"]
        shop.sources.retire("lost-in-restore")
        assert close(shop.log, CloseOptions(scheduled=True)).issued == []
        assert [invoice.number for invoice in shop.close().issued] == ["INV-000003"]
        shop.at("05-02").sources.heartbeat("api")
        assert len(close(shop.log, CloseOptions(scheduled=True)).issued) == 1
        assert (shop.verify().mismatches, shop.terms(toml).changes) == ([], [])


def test_books_that_cannot_be_read_are_restored_too(cli):
    with Shop("good.db") as shop:
        shop.terms(catalog())
    Path("meterbook.db").write_bytes(b"rubbish" * 1_000)
    assert "cannot be read as books" in cli("restore meterbook.db --reason x", 2).stderr
    assert "none of the catalog's series" in cli("restore good.db --reason x --issued 7", 2).stderr
    cli("restore good.db --reason x --issued INV-000041", 1)
    assert (
        cli.json("charge --customer acme --amount 1 --reason x --now")["document"] == "INV-000042"
    )


def test_books_that_were_put_back_some_other_way_are_marked(shop):
    shop.terms(catalog())
    with pytest.raises(Refused, match="--issued"):
        restore(shop.location, None, [], "pg_restore", lambda: shop.now, "tester")
    restore(shop.location, None, ["INV-000007"], "pg_restore", lambda: shop.now, "tester")
    assert shop.close_on("04-02").issued == []
    shop.sources.retire("lost-in-restore")
    assert shop.invoice_on("04-02").number == "INV-000008"


@pytest.fixture
def backed_up(cli):
    """Books with one unit, copied on 10 March."""
    with Shop("meterbook.db") as shop:
        shop.terms(catalog())
        shop.send(use(1, "03-10"))
        shop.backup("copy.db")
    return cli.at("03-20")


def charge(cli):
    return cli.json("charge --customer acme --amount 1 --reason x --now")["document"]


def test_no_sequence_of_restores_uses_a_number_twice(backed_up):
    cli, numbers = backed_up, []
    numbers += [charge(cli), charge(cli)]
    cli("backup later.db")
    asides = [cli.json("restore copy.db --reason x", status)["set_aside"] for status in (1, 0)]
    numbers.append(charge(cli))
    cli("restore later.db --reason x", 1)
    numbers.append(charge(cli))
    cli(f"restore {asides[0]} --reason undo", 1)
    cli("restore copy.db --reason x", 1)
    numbers.append(charge(cli))
    assert numbers == [f"INV-00000{n}" for n in range(1, 6)]
    assert len(set(asides)) == 2  # in the same second, the second must not replace the first
    cli("verify")


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_series_that_began_after_the_backup_is_not_used_again(backed_up, is_readable):
    renumbered = catalog(more='[numbering]\ninvoice = { prefix = "B/", first = 100 }')
    with Shop("meterbook.db").at("03-20") as shop:
        shop.terms(renumbered)
    assert charge(backed_up) == "B/000100"
    if not is_readable:
        Path("meterbook.db").unlink()
    backed_up(
        f"restore copy.db --reason x {'--issued B/000100 --issued none' * (not is_readable)}", 1
    )
    with Shop("meterbook.db").at("03-20") as shop:
        shop.terms(renumbered)
        assert charge(backed_up) == "B/000101"
        assert (shop.terms(renumbered).changes, shop.verify().mismatches) == ([], [])


@pytest.mark.parametrize(
    "fate", ["gone", "emptied", "cut short", "made anew", "an earlier copy", "that copy"]
)
def test_without_the_old_books_it_must_be_told_the_last_numbers(backed_up, fate):
    cli, books = backed_up, Path("meterbook.db")
    charge(cli)
    cli("credit --customer acme --amount 1 --reason x --now")
    cli("backup later.db")
    charge(cli)
    whole = books.read_bytes()
    books.unlink()
    if fate == "made anew":
        cli("init --sandbox")
    elif fate == "an earlier copy":
        shutil.copy("copy.db", books)
    elif fate == "that copy":
        shutil.copy("later.db", books)
    elif fate != "gone":
        books.write_bytes(whole[:9_000] if fate == "cut short" else b"")
    before = sorted(Path().glob("meterbook.db.*"))
    assert "the backup's last is INV-000001" in cli("restore later.db --reason x", 2).stderr
    assert "last credit note" in cli("restore later.db --reason x --issued INV-000002", 2).stderr
    assert sorted(Path().glob("meterbook.db.*")) == before
    cli("restore later.db --reason x --issued INV-000002 --issued CN-000001", 1)
    assert charge(cli) == "INV-000003"
    assert cli.at("04-02").json("status")["waiting_for"] == ["lost-in-restore"]


def test_the_close_waits_for_a_producer_that_came_and_went_after_the_backup(backed_up):
    batch = use(100, "03-12", "batch")
    with Shop("meterbook.db") as shop:
        shop.send(batch)
        shop.sources.heartbeat("api", word=ProducersWord("job", last=True))
        shop.send(use(0, "03-14"))
    for _ in range(2):  # a second restore must not forget it
        said = backed_up("restore copy.db --reason x").stdout
        assert "arrived from 2026-03-12T00:00:00Z to 2026-03-14T00:00:00Z (2 accepted)" in said
    with Shop("meterbook.db") as shop:
        shop.at("03-21").terms(catalog(more="[sources.api]"))
        closing = shop.close_on("04-02")
        assert (closing.issued, closing.waiting_for) == ([], ["lost-in-restore"])
        with pytest.raises(Refused, match="lost-in-restore"):
            shop.close("2026-04-01")
        assert [difference.kind for difference in shop.reconcile().diffs] == ["restore"]
        assert "Needs a person" in backed_up("status").stdout
        shop.send(batch)
        backed_up(RETIRE)
        assert totals(shop.close()) == ["101.00"]
        assert (shop.reconcile().diffs, shop.alerts()) == ([], [])


def test_nothing_is_held_if_the_old_books_show_that_nothing_arrived(backed_up):
    with Shop("meterbook.db") as shop:
        shop.close_on("04-02")
    assert backed_up.json("restore copy.db --reason x", 1)["missing_arrivals"] is None
    with Shop("meterbook.db") as shop:
        assert totals(shop.close_on("04-02")) == ["1.00"]


def test_a_backfill_that_was_staged_after_the_backup_is_missed_too(backed_up):
    with Shop("meterbook.db") as shop:
        shop.send(use(5, "03-11"), backfill="history")
    restored = restore("meterbook.db", Path("copy.db"), [], "x", lambda: time("03-20"), "tester")
    assert restored.missing_arrivals == LostArrivals(time("03-10"), time("03-20"), 0)


def test_a_secret_that_was_rotated_does_not_come_back(cli):
    with Shop("meterbook.db") as shop:
        leaked = shop.webhooks.add("https://hooks.invalid/").secret
        shop.backup("copy.db")
        new = shop.webhooks.rotate(1, now=True).secret
    assert cli.json("restore copy.db --reason x")["revoked_again"] == [
        "the old secret of webhook 1"
    ]
    with Shop("meterbook.db") as shop, shop.log.database.read() as tx:
        stored = tx.exec_driver_sql("SELECT secret, old_secrets FROM endpoints").all()
    assert stored == [(new, "{}")]
    assert new != leaked


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
@pytest.mark.parametrize("command", [["backup", "new.db"], ["restore", "copy.db", "--reason", "x"]])
def test_a_copy_with_no_room_blames_no_books(cli, command, capfd):
    with Shop("meterbook.db") as shop:
        shop.send(use(1, "03-10", note=os.urandom(400_000).hex()))
        shop.backup("copy.db")
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (400_000, 400_000))"
    with start(shop, *command, prelude=limit) as process:
        assert process.wait() == 2
    assert "no room for the copy" in capfd.readouterr().err
    assert {path.name for path in Path().iterdir() if "-" not in path.suffix} == {
        "meterbook.db",
        "copy.db",
    }


@pytest.mark.parametrize(
    "slip", ["inv-000002", "INV000002", "IVN-000002", "INV-000002,CN-000001", "'INV-2 CN-1'"]
)
def test_a_slip_in_the_last_number_is_refused(backed_up, slip):
    Path("meterbook.db").unlink()
    said = backed_up(f"restore copy.db --reason x --issued {slip} --issued none", 2).stderr
    assert "did you mean 'INV-000002'" in said or "is not one number" in said
    said = backed_up("restore copy.db --reason x --issued INV-000002", 1).stdout
    assert "The next numbers are INV-000003 and CN-000001." in said


def test_old_books_whose_write_ahead_log_is_damaged_are_kept_and_not_believed(backed_up):
    with Shop("meterbook.db").at("03-20") as shop:
        shop.one_offs.charge("acme", 1, "after", now=True)
        shutil.copy("meterbook.db", "killed.db")
        log = bytes(32) + Path("meterbook.db-wal").read_bytes()[32:]
    Path("killed.db-wal").write_bytes(log)
    command = "restore copy.db --books killed.db --reason x"
    assert "--issued NUMBER" in backed_up(command, 2).stderr
    result = backed_up.json(f"{command} --issued INV-000001", 1)
    assert Path(f"{result['set_aside']}-wal").read_bytes() == log
    assert result["missing_arrivals"]


def zero_the_keys(path):
    with closing(sqlite3.connect(path)) as books:
        (page,) = books.execute("SELECT rootpage FROM sqlite_master WHERE name = 'event_keys'")
        (size,) = books.execute("PRAGMA page_size")
    with Path(path).open("r+b") as file:
        file.seek((page[0] - 1) * size[0])
        file.write(bytes(size[0]))


def test_a_damaged_file_is_neither_restored_nor_backed_up_nor_verified(backed_up):
    zero_the_keys("copy.db")
    Path("empty.db").touch()
    assert "copy.db is damaged" in backed_up("restore copy.db --reason x", 2).stderr
    assert "empty.db: cannot be read" in backed_up("restore empty.db --reason x", 2).stderr
    assert sorted(path.name for path in Path().glob("*.db*") if "meterbook" not in path.name) == [
        "copy.db",
        "empty.db",
    ]
    backed_up("verify")
    zero_the_keys("meterbook.db")
    assert "meterbook.db is damaged" in backed_up("verify", 3).stderr
    assert "no backup was made" in backed_up("backup new.db", 3).stderr
    assert not Path("new.db").exists()


def test_what_was_revoked_stays_so_through_a_backup_that_never_had_it(backed_up):
    with Shop("meterbook.db").at("03-20") as shop:
        shop.keys.create("leak", "admin")
        shop.webhooks.add("https://hooks.invalid/")
        shop.portal.create("acme")
        shop.backup("later.db")
        shop.keys.revoke("leak")
        shop.webhooks.remove(1)
        shop.portal.revoke(1)
    backed_up("restore copy.db --reason x")
    backed_up("keys create leak --scope read")
    backed_up("backup with-another-key.db")
    assert backed_up.json("restore with-another-key.db --reason x")["revoked_again"] == []
    again = backed_up.json("restore later.db --reason x")["revoked_again"]
    assert again == ["leak", "portal link 1", "webhook 1"]


def test_an_event_that_its_sender_cancelled_after_the_backup_stays_cancelled(cli):
    with Shop("meterbook.db") as shop:
        shop.terms(catalog())
        shop.send(use(500, "03-10", "oops"), use(10, "03-10"), source="api")
        shop.backup("copy.db")
        cancelling.cancel(shop.log, "api", "use", "oops")
    for _ in range(2):
        assert cli.at("03-20").json("restore copy.db --reason x")["cancelled_again"] == 1
    with Shop("meterbook.db") as shop:
        assert (totals(shop.close_on("04-02")), shop.verify().mismatches) == (["10.00"], [])


def test_undoing_a_restore_holds_nothing(backed_up):
    with Shop("meterbook.db") as shop:
        shop.send(use(2, "03-12"))
    result = backed_up.json("restore copy.db --reason x")
    assert result["missing_arrivals"]
    assert backed_up.json(f"restore {result['set_aside']} --reason x")["missing_arrivals"] is None


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_restore_through_a_link_replaces_the_books_that_it_names(backed_up):
    charge(backed_up)
    Path("meterbook.db").rename("real.db")
    Path("meterbook.db").symlink_to("real.db")
    backed_up("restore copy.db --reason x", 1)
    assert charge(backed_up) == "INV-000002"
    assert [one["number"] for one in backed_up.json("invoices list --books real.db")] == [
        "INV-000002"
    ]
