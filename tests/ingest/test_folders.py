import gzip
from pathlib import Path

import pytest

from folders import as_lines, put
from meterbook import InvalidFile
from meterbook.events.store import archive_files
from meterbook.ingest import importing
from scenario import catalog, outcomes, time, totals, use, write

TABLE = b"id,customer,type,occurred_at,units\nt1,acme,use,2026-03-11T00:00:00Z,0.25\n"


def test_a_file_on_s3_is_read_as_one_on_a_disk(lite, s3, tmp_path):
    lite.at("03-20").terms(catalog())
    lite.send(use(300, "03-12"))
    lite.export(tmp_path / "log.parquet")
    contents = {
        "a b+ü.jsonl.gz": gzip.compress(as_lines(use(5, "03-10"), {"id": "bad"})),
        "table.csv": TABLE,
        "log.parquet": (tmp_path / "log.parquet").read_bytes(),
    }
    for name, content in contents.items():
        for place in (s3, str(tmp_path)):
            archive_files.write(place, name, content)
        local = outcomes(lite.ingest(tmp_path / name, dry_run=True))
        assert outcomes(lite.ingest(f"{s3}/{name}")) == local != {}
    assert totals(lite.close_on("04-02")) == ["305.25"]
    assert lite.events.imports()[2].file == f"{s3}/table.csv"


def test_a_folder_stands_for_its_files_but_not_for_work_in_progress(lite, any_folder):
    folder = any_folder
    for units, name in enumerate(["b.jsonl", "2026/03/a.jsonl", "c.json"]):
        put(folder, name, use(units, "03-10"))
    for name in ("_SUCCESS", ".a.jsonl", "d.jsonl.part", "_temporary/0/e.jsonl", "f.TMP"):
        put(folder, name, use(100, "03-10"))
    put(f"{folder}2", "beside.jsonl", use(100, "03-10"))

    def names(path, **how):
        return [its.file.removeprefix(folder) for its in lite.at("03-20").ingest(path, **how).files]

    assert names(folder) == names(f"{folder}/") == ["/2026/03/a.jsonl", "/b.jsonl", "/c.json"]
    assert names(folder, match="*.json") == ["/c.json"]
    with pytest.raises(InvalidFile, match=r"has no file that matches '\*.csv' to read"):
        names(folder, match="*.csv")


def test_a_linked_folder_is_read_and_a_loop_is_not(lite, tmp_path):
    put(str(tmp_path / "other"), "a.jsonl", use(1, "03-10"))
    (folder := tmp_path / "in").mkdir()
    (folder / "link").symlink_to(tmp_path / "other")
    (folder / "loop").symlink_to(folder)
    assert outcomes(lite.at("03-20").ingest(folder)) == {"accepted": 1}


def test_a_wrong_address_is_named(cli, s3):
    for address, cause in {
        f"{s3}/none.csv": "there is no such file or folder",
        f"{s3}/": "has no file to read",
        "s3://nothing/here/": "there is no bucket nothing",
        "s3://": "names no bucket",
    }.items():
        assert f"{address}: {cause}" in cli(f"ingest {address}", 2).stderr


def test_a_source_moves_only_once_all_the_files_are_in(lite, tmp_path, monkeypatch):
    lite.at("04-05").terms(catalog())
    write(Path(tmp_path, "a.jsonl"), [use(1, "04-04")])
    write(Path(tmp_path, "b.jsonl"), [use(20, "03-10")])
    deliver, closed = importing.deliver, []

    def deliver_and_close(*arguments):
        result = deliver(*arguments)
        closed.extend(totals(lite.close()))
        return result

    monkeypatch.setattr(importing, "deliver", deliver_and_close)
    lite.ingest(tmp_path, source="drop")  # the books are in that folder too
    assert (closed, lite.sources.list().watermark) == ([], time("04-04"))
    assert totals(lite.close()) == ["20.00"]
