import json
import shutil
from itertools import count

import pytest

from exports import export, files_of, query, stamps, units
from meterbook import Damaged, Refused, Unavailable
from meterbook.events.store import archive_files
from meterbook.warehouse.tables import TABLES
from scenario import Shop, catalog, killed_after, start, use

ADA, BOB = "ada@example.com", "bob@example.com"
BY_USER = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["user"]'


@pytest.fixture
def out(tmp_path):
    return tmp_path / "warehouse"


def contents(folder):
    return {
        table.name: [row for file in files_of(folder, table.name) for row in file.to_pylist()]
        for table in TABLES
    }


def is_complete(folder):
    return json.loads((folder / "_manifest.json").read_text())["complete"]


def test_a_run_that_stops_at_any_write_is_made_good(lite, tmp_path, monkeypatch):
    """Between the two runs the books go back to what was first exported, and only seem the same."""
    level = '[meters.level]\nevent = "use"\naggregation = "running_level"\nvalue = "units"'
    lite.terms(catalog(more=level))
    lite.send(use(1, "03-10", "a"), use(20, "03-11"))
    export(lite.at("03-13"), first := tmp_path / "first")
    lite.send(use(5, "03-12", "a"), use(300, "03-09"), correct=True, reason="a test")
    lite.one_offs.charge("acme", 7, "postage", now=True)
    write, stopped = archive_files.write, []
    for most in count(1):
        writes = count(1)

        def failing(*arguments, writes=writes, most=most):
            write(*arguments)
            if next(writes) == most:
                raise Unavailable("cut off")

        with monkeypatch.context() as patch:
            patch.setattr(archive_files, "write", failing)
            try:
                export(lite, shutil.copytree(first, folder := tmp_path / f"stopped{most}"))
                break
            except Unavailable:
                stopped.append(folder)
    assert [*map(is_complete, stopped)] == [False] * (len(stopped) - 1) + [True]
    assert len(stopped) > 15
    lite.events.void_import(2, "back again")
    export(lite, afresh := tmp_path / "afresh")
    assert query(afresh, "SELECT sum(quantity) FROM daily_usage") == [("21",)]
    for folder in stopped:
        export(lite, folder)
        assert (contents(folder), is_complete(folder)) == (contents(afresh), True), folder


def test_a_killed_run_leaves_no_lock_and_no_partial_file(shop, out):
    shop.terms(catalog())
    shop.send(use(1, "03-10"), use(20, "03-11"))
    doomed = killed_after("meterbook.events.store.archive_files", "upload", 1)
    with start(shop, "warehouse", str(out), prelude=doomed) as killed:
        assert killed.wait() == -9
    (partial := out / "events/.2026-03-09.parquet.partial").write_text(ADA)
    export(shop, out)
    assert (units(out), partial.exists()) == ({"03-10": "1", "03-11": "20"}, False)


def test_a_run_gives_way_to_one_that_is_going(shop, out, tmp_path, monkeypatch):
    shop.terms(catalog())
    shop.send(use(1, "03-10"))
    upload = archive_files.upload

    def overlapped(*arguments):
        monkeypatch.setattr(archive_files, "upload", upload)
        shop.send(use(20, "03-10"))  # the lock holds up no writer
        with start(shop, "warehouse", f"{out}/../{out.name}/") as second:
            assert second.wait() == 3
        export(shop, tmp_path / "another")
        upload(*arguments)

    monkeypatch.setattr(archive_files, "upload", overlapped)
    export(shop, out)
    assert units(out) == {"03-10": "1"}
    export(shop, out)
    assert units(out) == units(tmp_path / "another") == {"03-10": "21"}


def test_other_books_are_refused(lite, any_folder, tmp_path):
    lite.terms(catalog())
    lite.send(use(1, "03-10"))
    export(lite, any_folder)
    with Shop(str(tmp_path / "other.db")) as other:
        other.terms(catalog("price = 2"))
        other.send(use(20, "03-10"))
        with pytest.raises(Refused, match="holds the export of other books"):
            export(other, any_folder)
    assert units(any_folder) == {"03-10": "1"}


@pytest.mark.parametrize(
    "since",
    [
        lambda books, n: books.send(use(n, "03-11")),
        lambda books, n: books.close_on(f"04-0{n}"),
        lambda books, n: books.payments.add("INV-000001", n, "transfer"),
    ],
    ids=["event", "invoice", "payment"],
)
def test_a_backup_that_lacks_what_was_exported_is_refused(lite, out, tmp_path, since):
    lite.terms(catalog())
    lite.send(use(1, "03-10"))
    lite.one_offs.charge("acme", 7, "postage", now=True)
    lite.backup(tmp_path / "backup.db")
    export(lite, out)
    with Shop(str(tmp_path / "backup.db")) as restored:
        assert export(restored.at("03-10"), out) == {}
        since(lite, 2)
        export(lite, out)
        before = stamps(out)
        for _ in range(2):  # it is behind, and then as far ahead by another way
            with pytest.raises(Refused, match="that these books lack"):
                export(restored, out)
            since(restored, 3)
    assert stamps(out) == before


def test_lost_files_are_written_again_and_strange_ones_are_refused(lite, out):
    lite.terms(catalog())
    lite.send(use(1, "03-10"), use(20, "03-11"))
    export(lite, out)
    whole = contents(out)
    shutil.rmtree(out / "daily_usage")
    (out / "events/2026-03-10.parquet").write_bytes(b"PAR1")
    (out / "invoice_lines/000001.parquet").unlink()
    assert export(lite, out) == {"events": 1, "daily_usage": 2, "invoice_lines": 1}
    assert contents(out) == whole

    copy = shutil.copy(day := out / "events/2026-03-11.parquet", out / "events/copy.parquet")
    with pytest.raises(Refused, match=r"copy\.parquet would spoil its table's sums"):
        export(lite, out)
    copy.unlink()
    day.write_bytes(day.read_bytes().replace(b"acme", b"bolt"))
    (out / "daily_usage/2026-03-11.parquet").unlink()
    with pytest.raises(Damaged, match=r"2026-03-11\.parquet is not what was exported"):
        export(lite, out)
    for text, cause in ('{"format": 2}', "newer version"), ("{", "cannot be read"):
        (out / "_manifest.json").write_text(text)
        with pytest.raises(Refused, match=cause):
            export(lite, out)
    (out / "_manifest.json").unlink()
    with pytest.raises(Refused, match=r"but no _manifest\.json"):
        export(lite, out)


def test_a_large_file_is_sent_in_parts(lite, any_folder, monkeypatch):
    monkeypatch.setattr(archive_files, "_BYTES_SENT_AT_ONCE", 1_000)
    lite.terms(catalog())
    for total in ("1", "2"):
        lite.send(use(1, "03-10"))
        export(lite, any_folder)
        assert units(any_folder) == {"03-10": total}
    assert archive_files.names_in(any_folder, "events") == ["2026-03-10.parquet"]


def test_an_erasure_reaches_the_export(shop, any_folder):
    level = '[meters.level]\nevent = "seat"\naggregation = "time_weighted"\nvalue = "units"'
    shop.terms(catalog(meter=BY_USER, more=f'{level}\ndimensions = ["user"]'))
    shop.send(use(1, "03-29", user=ADA, prompt="private"), use(20, "03-30", user=BOB))
    shop.send(use(2, "03-31", type="seat", user=ADA))
    shop.close_on("04-02")
    export(shop, any_folder)
    assert ADA in str(contents(any_folder))
    done = shop.erase("acme", "she asked", where=f"user={ADA}")
    assert any("`meterbook warehouse`" in place for place in done.out_of_reach)
    assert export(shop, any_folder) == {"events": 2, "daily_usage": 4}
    left = str(contents(any_folder))
    assert [text in left for text in (ADA, "private", BOB)] == [False, False, True]
    by_user = "SELECT dimensions->>'user', sum(quantity) FROM daily_usage GROUP BY 1 ORDER BY 1"
    assert query(any_folder, by_user) == [(BOB, "20"), (done.stand_in, "1")]
    assert export(shop, any_folder) == {}


def test_the_export_keeps_what_retention_deletes(shop, out):
    retention = "[retention]\nmonths = 1\ndelete = true"
    shop.terms(catalog(meter=BY_USER, policy="max_age_periods = 0", more=retention))
    shop.send(use(1, "03-10", "a", user=ADA), use(20, "03-10", user=BOB, prompt="private"))
    shop.send(use(300, "03-11T06:00", user=BOB))
    shop.close_on("05-02")
    shop.send(use(4000, "03-11T18:00", "kept"))
    shop.close()
    export(shop, out)
    before = stamps(out)
    assert (shop.prune().events, len(shop.events.list())) == (3, 1)
    assert (export(shop, out), stamps(out)) == ({}, before)

    shop.send(use(50_000, "03-10"), use(600_000, "03-11"))
    shop.events.void("acme", "use", "kept", "a test")
    export(shop, out)
    assert units(out) == (whole := {"03-10": "50021", "03-11": "600300"})

    shop.erase("acme", "she asked", where=f"user={ADA}")
    assert export(shop, out) == {"events": 1, "daily_usage": 1}
    assert [text in str(contents(out)) for text in (ADA, BOB, "private")] == [False, True, True]
    shop.erase("acme", "they left")
    export(shop, out)
    assert [text in str(contents(out)) for text in (BOB, "private")] == [False, False]
    assert units(out) == whole


def test_it_says_when_deleted_events_are_missing_for_good(lite, out):
    lite.terms(catalog(policy="max_age_periods = 0", more="[retention]\nmonths = 1\ndelete = true"))
    lite.send(use(1, "03-10"))
    assert (lite.export_warehouse(out).gaps, out.stat().st_mode & 0o077) == ([], 0)
    lite.send(use(20, "03-11"))
    lite.close_on("05-02"), lite.prune()
    (out / "events/2026-03-10.parquet").unlink()
    too_seldom, lost = lite.export_warehouse(out).gaps
    assert ("every 30 days" in too_seldom, "2026-03-10" in lost) == (True, True)
    assert lite.export_warehouse(out).gaps == []


def test_the_command(cli, tmp_path):
    cli("init")
    assert cli("warehouse out").stdout.endswith(f"Wrote 3 files to {tmp_path}/out.\n")
    assert cli("warehouse out").stdout.endswith(f"Nothing is new for {tmp_path}/out.\n")
    assert cli("warehouse out --csv").stdout.startswith("name,rows,files,written")
    for place, cause in {
        "meterbook.db": "is a file; name a folder",
        "gs://bucket": "is neither a folder nor an address",
        "s3://": "is neither a folder nor an address",
    }.items():
        assert cause in cli(f"warehouse {place}", 2).stderr
