import gzip
import signal
from pathlib import Path
from threading import Event

import pytest

from folders import as_lines, put
from meterbook import FileOptions, InvalidFile, Refused, Unavailable, Watch
from meterbook.events.store import archive_files
from meterbook.ingest.files import folders
from meterbook.ingest.files.reading import Reader
from scenario import ANY_SIZE, catalog, killed_after, outcomes, start, time, totals, use
from served import eventually

HEADER = "id,customer,type,occurred_at,units\n"


class Meanwhile(Event):
    """Each wait takes no time, and does the next of some things. It is set after the last."""

    def __init__(self, *things, stops=False):
        super().__init__()
        self.things, self.stops = list(things), stops

    def wait(self, timeout):
        if self.things:
            self.things.pop(0)()
        elif self.stops:
            self.set()
        return self.is_set()


def one_pass(books, folder, *meanwhile, **how):
    return books.watch(folder, Watch(source="drop", once=True, **how), stop=Meanwhile(*meanwhile))


def append(path, content):
    with Path(path).open("ab") as file:
        file.write(content)


def position(books):
    return next(its.position for its in books.sources.list().sources if its.name == "drop")


@pytest.fixture
def drop(tmp_path):
    (tmp_path / "drop").mkdir()
    return tmp_path / "drop"


def test_each_file_is_taken_once_as_one_source(shop, any_folder):
    shop.at("04-05").terms(catalog())
    assert one_pass(shop, any_folder).files == 0
    put(any_folder, "a.jsonl", use(1, "03-10"))
    put(any_folder, "march/b.jsonl", use(20, "03-31"))
    assert outcomes(one_pass(shop, any_folder)) == {"accepted": 2}
    assert (position(shop), totals(shop.close())) == (time("03-31"), [])

    put(any_folder, "c.jsonl", use(300, "04-02"))
    assert outcomes(one_pass(shop, f"{any_folder}/")) == {"accepted": 1}
    assert one_pass(shop, any_folder).files == 0
    assert [its.source for its in shop.events.imports()] == ["drop"] * 3
    assert totals(shop.close()) == ["21.00"]


def test_a_voided_import_is_not_taken_again(lite, drop):
    put(drop, "a.jsonl", use(1, "03-10"))
    one_pass(lite.at("04-05"), drop)
    lite.events.void_import(1, "a test")
    assert one_pass(lite, drop).files == 0


def test_the_rest_of_a_file_that_has_grown_is_taken(lite, any_folder):
    put(any_folder, "a.jsonl", first := use(1, "03-10"))
    one_pass(lite.at("04-05"), any_folder)
    put(any_folder, "a.jsonl", first, use(20, "03-11"))
    assert outcomes(one_pass(lite, any_folder)) == {"accepted": 1, "duplicate": 1}


def test_a_file_that_is_being_written_holds_the_close(lite, drop):
    lite.at("04-05").terms(catalog())
    lite.sources.heartbeat("api")
    put(drop, "april.jsonl", use(300, "04-04"))
    put(drop, "march.jsonl", use(1, "03-10"))
    result = one_pass(lite, drop, lambda: append(drop / "march.jsonl", as_lines(use(20, "03-11"))))
    assert (result.files, result.waiting) == (1, [str(drop / "march.jsonl")])
    assert (totals(lite.close()), result.needs_a_person) == ([], False)
    assert lite.status().advice == [f"{drop}/march.jsonl is new, or still being written"]
    one_pass(lite, drop)
    assert totals(lite.close()) == ["21.00"]


def test_a_file_that_grows_while_it_is_read_is_left(lite, drop, monkeypatch):
    put(drop, "a.jsonl", use(1, "03-10"))
    read = Reader.file

    def growing(reader, path):
        append(path, b'{"id": "ha')
        return read(reader, path)

    monkeypatch.setattr(Reader, "file", growing)
    assert one_pass(lite.at("04-05"), drop).waiting == [str(drop / "a.jsonl")]
    assert lite.events.imports() == []


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("a.csv", f"{HEADER}t1,acme,use,2026-03-11T00:00:00Z,1200\n".encode()),
        ("a.jsonl", as_lines(use(200, "03-10"), use(1000, "03-11"))),
        ("a.jsonl.gz", gzip.compress(as_lines(use(1200, "03-10")), mtime=0)),
    ],
    ids=["csv", "lines", "gzip"],
)
def test_a_writer_that_stalls_in_a_line_is_waited_for(lite, drop, name, whole):
    lite.at("04-05").terms(catalog(policy=ANY_SIZE))
    append(drop / name, whole[:-3])
    result = one_pass(lite, drop)
    assert (result.files, len(result.refused)) == (0, 1)
    append(drop / name, whole[-3:])
    assert not one_pass(lite, drop).needs_a_person
    lite.sources.heartbeat("drop")
    assert totals(lite.close()) == ["1200.00"]


def test_a_whole_file_needs_no_last_line_end(lite, drop):
    append(drop / "a.jsonl", as_lines(use(1, "03-10")).rstrip())
    append(drop / "b.json", b"[\n" + as_lines(use(1, "03-10")) + b"]")
    append(drop / "c.csv", f"{HEADER}t1,acme,use,2026-03-11T00:00:00Z,12".encode())
    result = one_pass(lite.at("04-05"), drop)
    assert result.files == 2
    assert "c.csv: its last line has no end" in result.refused[0]
    assert one_pass(lite, drop, settle="0").files == 1


def test_a_bad_file_stops_no_other_but_holds_the_close(lite, any_folder):
    lite.at("04-05").terms(catalog())
    archive_files.write(any_folder, "a.parquet", b"PAR1 and no more")
    put(any_folder, "b.jsonl", use(1, "03-10"), use(300, "04-04"))
    for taken in (1, 0, 0):
        result = one_pass(lite, any_folder)
        assert (result.files, result.needs_a_person, totals(lite.close())) == (taken, True, [])
        assert result.refused[0].startswith(f"{any_folder}/a.parquet: cannot be read as Parquet")
    assert lite.status().advice == [
        f"{any_folder}/a.parquet cannot be read; mend it or move it away"
    ]
    archive_files.remove(any_folder, "a.parquet")
    assert not one_pass(lite, any_folder).needs_a_person
    assert totals(lite.close()) == ["1.00"]


def test_a_folder_that_always_has_an_open_file_still_moves(lite, drop):
    def pass_while_writing(day):
        put(drop, name := f"{day}.jsonl", use(1, day))
        one_pass(lite.at("04-05"), drop, lambda: append(drop / name, as_lines(use(1, day))))
        return position(lite)

    days = ["03-10", "03-11", "03-12", "03-13"]
    assert [*map(pass_while_writing, days)] == [None, None, time("03-10"), time("03-11")]


def test_a_folder_is_idle_only_when_it_is_found_to_have_nothing_unread(lite, drop):
    lite.at("03-20").terms(catalog(more='[sources.drop]\nidle_after = "1d"'))
    put(drop, "a.jsonl", use(1, "03-19T12:00"))
    one_pass(lite, drop)
    put(drop, "b.jsonl", use(20, "03-31"))  # while the watcher is down
    assert totals(lite.at("04-05").close()) == []
    one_pass(lite, drop)
    assert position(lite) == time("03-31")
    one_pass(lite.at("04-07"), drop)
    assert (position(lite), totals(lite.close())) == (time("04-06"), ["21.00"])


def test_it_goes_on_through_an_outage_and_reports_a_bad_file_once(lite, drop, monkeypatch):
    def unreachable(*_):
        raise Unavailable("it is down")

    append(drop / "notes.csv", b"hello\nworld\n")
    warnings, imported = [], []
    steps = Meanwhile(
        lambda: monkeypatch.setattr(folders, "files_in", unreachable),
        monkeypatch.undo,
        lambda: put(drop, "a.jsonl", use(1, "03-10")),
        stops=True,
    )
    how = Watch(settle="0")
    result = lite.at("04-05").watch(
        drop, how, stop=steps, on_import=imported.append, warn=warnings.append
    )
    assert (result.source, [its.accepted for its in imported]) == ("drop", [1])
    assert warnings == [*result.refused, "it is down; trying again in 30s"]


def test_a_source_stands_for_one_folder(lite, drop, tmp_path):
    one_pass(lite, drop)
    with pytest.raises(Refused, match=f"the source drop stands for {drop}"):
        one_pass(lite, tmp_path)
    lite.sources.retire("drop")
    put(tmp_path, "lite.db-usage.jsonl", use(1, "01-01"))
    result = one_pass(lite, tmp_path)  # it has the books' own files, which are passed over
    assert (result.files, result.refused, result.waiting) == (1, [], [])
    with pytest.raises(InvalidFile, match="gone: No such file or directory"):
        one_pass(lite, tmp_path / "gone")


def test_a_killed_run_is_carried_on_and_two_runs_share_the_work(shop, drop):
    shop.at("04-05").terms(catalog())
    put(drop, "a.jsonl", use(1, "04-04"))
    rows = (f"t{number},acme,use,2026-03-10T00:00:00Z,1\n" for number in range(350))
    append(drop / "b.csv", "".join([HEADER, *rows]).encode())
    command = "ingest", str(drop), "--watch", "--once", "--settle", "0"

    def run(calls):
        return start(
            shop, *command, prelude=killed_after("meterbook.events.imports", "save", calls)
        )

    with run(3) as killed:
        assert killed.wait() == -9
    assert (shop.status().events, totals(shop.close())) == (101, [])
    with run(0) as first, run(0) as second:
        assert (first.wait(), second.wait()) == (0, 0)
    assert [outcomes(its.counts) for its in shop.events.imports()] == [
        {"accepted": 1},
        {"accepted": 350},
    ]
    assert totals(shop.close()) == ["350.00"]


def test_the_command_runs_until_it_is_told_to_stop(lite, drop):
    put(drop, "a.jsonl", use(1, "03-10"))
    with start(lite.at("04-05"), "ingest", str(drop), "--watch", "--settle", "0") as watcher:
        try:
            eventually(lambda: lite.sources.list().watermark, 120)
        finally:
            watcher.send_signal(signal.SIGTERM)
        assert watcher.stdout.read() == "Took 1 file as drop: 1 accepted.\n"
    assert watcher.returncode == 0


def test_the_commands_options(cli, drop):
    append(drop / "notes.csv", b"hello\nworld\n")
    result = cli("ingest drop --watch --once --settle 0", 1)
    assert "notes.csv" in result.stderr
    assert "1 file cannot be read" in result.stdout
    cli("sources retire drop --reason 'only its JSON is usage'")
    assert cli.json("ingest drop --watch --once --match '*.jsonl'")["refused"] == []
    for options, cause in {
        "--once": "go with --watch",
        "--watch --dry-run": "--watch goes with none of",
        "other --watch": "takes one folder",
        "--watch --settle soon": "--settle: 'soon' is not a duration",
        "--watch --every 0": "--every must be at least 1s",
    }.items():
        assert cause in cli(f"ingest drop {options}", 2).stderr


def test_an_upload_that_has_only_opened_its_file_holds_the_source_and_raises_an_alert(lite, drop):
    lite.at("04-02").terms(catalog())
    (drop / "a.jsonl.gz").touch()
    (drop / "b.csv").write_text(HEADER + "b,acme,use,2026-04-01T12:00Z,1\n")
    assert (len(one_pass(lite, drop).refused), totals(lite.close())) == (1, [])
    assert "a.jsonl.gz" in {its.kind: its.message for its in lite.alerts()}["messages_rejected"]
    (drop / "a.jsonl.gz").unlink()
    one_pass(lite, drop)
    assert (totals(lite.close()), lite.alerts()) == (["0.00"], [])


def test_a_row_with_no_id_that_is_added_at_the_time_of_another_is_new(lite, drop):
    lite.at("03-20").terms(catalog())
    (file := drop / "a.csv").write_text("customer,type,occurred_at,units\n")
    for units in (5, 5, 7):
        append(file, f"acme,use,2026-03-10T00:00Z,{units}\n".encode())
        watch = Watch(source="drop", once=True, settle="0")
        lite.watch(drop, watch, options=FileOptions(id_from_content=True))
    assert sorted(int(event.data["units"]) for event in lite.events.list()) == [5, 5, 7]


def test_a_run_for_other_files_cannot_end_the_hold_of_the_first(lite, drop):
    lite.at("04-02").terms(catalog())
    (drop / "a.csv").write_text("garbage")
    (drop / "b.tsv").write_text(HEADER + "b,acme,use,2026-04-01T12:00Z,1\n")
    assert one_pass(lite, drop, match="*.csv").refused
    with pytest.raises(Refused, match=r"stands for .*/\*\.csv"):
        one_pass(lite, drop, match="*.tsv")
    assert totals(lite.close()) == []
