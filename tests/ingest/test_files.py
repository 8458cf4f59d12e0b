"""Files as people really save them: each gives the clean file's bill, or a refusal."""

import csv
import gzip
import json
import tracemalloc
from datetime import datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meterbook import FileOptions, InvalidFile
from meterbook.core.instants import to_micros
from meterbook.events import event
from meterbook.ingest import scalars, times
from meterbook.ingest.faults import BadRow
from meterbook.ingest.times import TimeReader
from scenario import catalog, outcomes, time, totals, use, write

HEADER = ["id", "customer", "type", "occurred_at", "units"]
ROWS = [
    ["a", "Zo\u00eb", "use", "2026-03-04T10:00:00Z", "1200"],
    ["b", "Zo\u00eb", "use", "2026-03-14T11:30:00Z", "34000.25"],
    ["c", "Zo\u00eb", "use", "2026-03-31T23:30:00Z", "0.5"],
]
EVENTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
CLEAN = "".join(",".join(row) + "\n" for row in [HEADER, *ROWS])
SEMICOLONS = CLEAN.replace(",", ";")
JSON_LINES = "".join(json.dumps(event) + "\n" for event in EVENTS)


@pytest.fixture
def books(lite):
    lite.terms(catalog().replace("customers.acme", 'customers."Zo\u00eb"'))
    return lite.at("04-02")


@pytest.fixture
def ingest(books, tmp_path):
    def run(content, name="usage.csv", **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return books.ingest(path, options=FileOptions(**options))

    return run


def assert_as_clean(books, result):
    assert outcomes(result) == {"accepted": 3}
    assert outcomes(books.record(EVENTS)) == {"duplicate": 3}
    assert totals(books.close("2026-04-01")) == ["35200.75"]


def respelled(text, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


TABLES = {
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padding": CLEAN.replace(",", " , "),
    "a separator line": "sep=;\n" + SEMICOLONS,
    "decimal commas": respelled(SEMICOLONS, "34000.25", "34000,25", "0.5", "0,5"),
    "thousands points": respelled(
        SEMICOLONS, "1200", "1.200", "34000.25", "34.000,25", "0.5", "0,5"
    ),
    "thousands commas": respelled(CLEAN, "1200", '"1,200"', "34000.25", '"34,000.25"'),
    "thousands spaces": respelled(
        SEMICOLONS, "1200", "1\u202f200", "34000.25", "34\xa0000,25", "0.5", ",5"
    ),
    "thousands apostrophes": respelled(SEMICOLONS, "34000", "34'000"),
    "exponents": respelled(CLEAN, "1200", "1.2E+03"),
    "headers as words": respelled(CLEAN, ",".join(HEADER), "ID,Customer ,TYPE,Occurred At,Units"),
    "a flattened header": respelled(CLEAN, "occurred_at,units", "occurredAt,data.units"),
    "a title": "Usage, March 2026\nCustomer,Zo\u00eb\n\n" + CLEAN,
    "empty rows": respelled(CLEAN, "\nb", "\n\n  \n,,,,\nb") + ",,,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "a repeated header": respelled(CLEAN, "\nc", f"\n\ufeff{','.join(HEADER)}\nc"),
    "padding after quotes": respelled(CLEAN, ",use,", ', "use" ,'),
    "separate accents": CLEAN.replace("\u00eb", "e\u0308"),
    "days first": respelled(
        CLEAN,
        "2026-03-04T",
        "04/03/2026 ",
        "2026-03-14T",
        "14/03/2026 ",
        "2026-03-31T",
        "31/03/2026 ",
    ),
    "months first": respelled(
        CLEAN, "2026-03-04T", "3/4/26 ", "2026-03-14T", "3/14/26 ", "2026-03-31T", "3/31/26 "
    ),
    "JSON in a cell": respelled(
        CLEAN,
        "units",
        "data",
        "1200",
        '"{""units"": 1200}"',
        "34000.25",
        '"{""units"": 34000.25}"',
        "0.5",
        '"{""units"": 0.5}"',
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables(books, ingest, kind):
    assert_as_clean(books, ingest(TABLES[kind]))


@pytest.mark.parametrize("name", ["usage.json", "usage.JSONL", "usage"])
@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + JSON_LINES.replace("\n", "\r\n \r\n"),
        json.dumps(EVENTS),
        json.dumps(EVENTS, indent=2),
        json.dumps({"events": EVENTS}, indent=2),
        json.dumps({"count": 3, "data": EVENTS}),
        json.dumps({"count": 3, "events": EVENTS}).replace("[", "[" + " " * 9_000_000),
        "\n".join(map(json.dumps, [EVENTS[:1], EVENTS[1], {"records": EVENTS[2:]}])),
        "\n".join(json.dumps({"items": [], **event}) for event in EVENTS),
        "\n".join(
            json.dumps({**one, "units": None, "data": json.dumps({"units": one["units"]})})
            for one in EVENTS
        ),
        "\n".join(json.dumps(event, indent=2) for event in EVENTS),
        gzip.compress(JSON_LINES.encode()),
    ],
    ids=[
        "lines",
        "array",
        "indented",
        "wrapped",
        "counted",
        "long",
        "mixed",
        "lists",
        "packed",
        "objects",
        "gzip",
    ],
)
def test_json(books, ingest, content, name):
    assert_as_clean(books, ingest(content, name))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(books, ingest, encoding):
    with pytest.raises(InvalidFile, match="--encoding"):
        ingest(CLEAN.encode(encoding))
    assert_as_clean(books, ingest(None, encoding=encoding))


@pytest.mark.parametrize("units", [pa.float64(), pa.float32(), pa.decimal128(10, 2), pa.string()])
def test_parquet(books, ingest, tmp_path, units):
    table = pa.Table.from_pylist(EVENTS)
    table = table.set_column(
        3, "Occurred At", table["occurred_at"].cast(pa.timestamp("ns", "Asia/Tokyo"))
    )
    table = table.set_column(4, "units", table["units"].cast(units))
    pq.write_table(table, tmp_path / "plain")
    assert_as_clean(
        books, ingest(gzip.compress((tmp_path / "plain").read_bytes()), "usage.parquet.gz")
    )


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)


TYPED = [HEADER, *([*row[:3], datetime.fromisoformat(row[3][:-1]), float(row[4])] for row in ROWS)]


def test_xlsx(books, ingest, tmp_path):
    workbook(
        tmp_path / "usage.xlsx", Notes=[["Read me", "first"]], Usage=[["March usage"], [], *TYPED]
    )
    with pytest.raises(InvalidFile, match=r"row 4: occurred_at.*--timezone"):
        ingest(None, "usage.xlsx")
    assert_as_clean(books, ingest(None, "usage.xlsx", timezone="UTC"))


def test_of_two_sheets_of_usage_one_must_be_named(books, ingest, tmp_path):
    workbook(tmp_path / "usage.xlsx", March=TYPED, April=TYPED[:2])
    with pytest.raises(InvalidFile, match="--sheet"):
        ingest(None, "usage.xlsx", timezone="UTC")
    assert_as_clean(books, ingest(None, "usage.xlsx", timezone="UTC", sheet="March"))


def table(*cells, at="2026-03-10T00:00:00Z", delimiter=","):
    rows = [
        HEADER,
        *([f"e{n}", "Zo\u00eb", "use", at, f'"{cell}"'] for n, cell in enumerate(cells)),
    ]
    return "\n".join(map(delimiter.join, rows))


@pytest.mark.parametrize(
    ("content", "words", "option", "total"),
    [
        (table("5", "1,200"), "row 3: units: '1,200'.*--decimal", {"decimal": "."}, "1205.00"),
        (table("5", "1,200", delimiter=";"), "--decimal", {"decimal": ","}, "6.20"),
        (table("5", "1.200", delimiter=";"), "--decimal", {"decimal": ","}, "1205.00"),
        (table("1,5", "2.5"), "not written like '2.5'", {"decimal": ","}, "4.00"),
        (table("5", at="03/04/2026 10:00Z"), "row 2.*--date-order", {"date_order": "mdy"}, "5.00"),
        (table("5", at="26/03/04 10:00Z"), "--date-order", {"date_order": "ymd"}, "5.00"),
        (
            table("5", at="2026-04-01 01:00"),
            "row 2: occurred_at.*--timezone",
            {"timezone": "Europe/Berlin"},
            "5.00",
        ),
        (
            table("5", at="2026-03-31 18:00 CDT"),
            "ambiguous zone",
            {"timezone": "America/Chicago"},
            "5.00",
        ),
        (
            table("5", "5").replace("id,", "n,", 1),
            "--id-from-content",
            {"id_from_content": True},
            "10.00",
        ),
        (
            table("5").replace("occurred_at", "Timestamp"),
            "--map occurred_at=Timestamp",
            {"map": {"occurred_at": "timestamp"}},
            "5.00",
        ),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_option_that_settles_it(
    books, ingest, content, words, option, total
):
    with pytest.raises(InvalidFile, match=words):
        ingest(content)
    assert books.events.imports() == []
    ingest(None, **option)
    assert totals(books.close("2026-04-01")) == [total]


def test_a_column_that_no_meter_reads_is_no_evidence_and_stays_as_written(books, ingest):
    header = ",".join(HEADER) + ",version,tags,ip\n"
    row = 'a,Zo\u00eb,use,2026-03-10T00:00:00Z,"{}",3.5,"1,2",192.168.100.200\n'
    with pytest.raises(InvalidFile, match="--decimal"):
        ingest(header + row.format("1,200"))
    ingest(header + row.format("1,200.5"))
    assert books.events.list()[0].data == {
        "units": "1200.5",
        "version": "3.5",
        "tags": "1,2",
        "ip": "192.168.100.200",
    }


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        (gzip.compress(CLEAN.encode())[:-9], "usage.csv.gz", "incomplete gzip"),
        (json.dumps(EVENTS)[:-9], "usage.json", "row 3"),
        (respelled(CLEAN, "1200", '"1200'), "usage.csv", "row 2: a quote opens"),
        (respelled(CLEAN, "units", "Units,UNITS"), "usage.csv", "two columns could be units"),
        (CLEAN + "id,customer,type,units,occurred_at\n", "usage.csv", "row 5: is another header"),
        (respelled(CLEAN, "1200", '"1200', "0.5", '0.5"'), "usage.csv", "row 2: a quote opens"),
        ("[" + '{"a":' * 100_000, "usage.json", "nests too deep"),
        ("a,b\n", "usage.csv", "no header"),
        (b"PAR1 and nothing more", "usage.parquet", "Parquet"),
        (b"PK\x03\x04 and nothing more", "usage.xlsx", "spreadsheet"),
        ("<html>\nNot found\n", "usage.jsonl", "not valid JSON"),
        (None, "absent.csv", "No such file"),
    ],
)
def test_a_broken_file_is_refused_and_so_are_the_others_with_it(
    books, tmp_path, content, name, words
):
    if content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InvalidFile, match=words):
        books.ingest(write(tmp_path / "good.csv", CLEAN), tmp_path / name)
    assert books.events.list() == []


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


GOOD = json.dumps(EVENTS[0])[:-1]
BAD_LINES = {
    "{not json": "not valid JSON",
    "[1]": "not a JSON object",
    GOOD + ', "id": ""}': "id: is blank",
    GOOD + ', "id": "NULL"}': "id: is blank",
    GOOD + ', "id": "1e+17"}': "lost digits",
    GOOD + ', "id": {}}': "id: must be text",
    GOOD + ', "id": "1.23457E+17"}': "lost digits",
    GOOD + f', "id": "{"x" * 1025}"}}': "longer than 1,024",
    GOOD + ', "customer": "a\\u0000"}': "control character",
    GOOD + ', "occurred_at": "1999-12-31T23:59:59Z"}': "before the year 2000",
    GOOD + ', "occurred_at": "2026-04-03T00:00:01Z"}': "24 hours",
    GOOD + ', "occurred_at": "2026-03-10 10:00"}': "no time zone",
    GOOD + ', "data": {"units": 1}}': "both beside data and in it",
    GOOD + ', "x": 1e99999999999999999999}': "not valid JSON",
    GOOD + f', "data": {nested(33)}}}': "32 deep",
    GOOD + f', "data": {nested(50_000)}}}': "32 deep",
    GOOD + f', "data": {json.dumps(dict.fromkeys(range(10_001), 0))}}}': "10,000 fields",
    GOOD + f', "note": "{"x" * 3_500_000}"}}': "1 MiB",
}


def test_good_lines_are_stored_beside_bad_ones_which_are_kept_with_their_reasons(books, ingest):
    result = ingest(
        "\n".join([json.dumps(EVENTS[1]), *BAD_LINES, json.dumps(EVENTS[2])]), "usage.jsonl"
    )
    assert outcomes(result) == {"accepted": 2, "rejected": len(BAD_LINES)}
    kept = books.events.rejected()
    assert [one.row for one in kept] == list(range(2, len(BAD_LINES) + 2))
    assert [
        (one.row, words)
        for one, words in zip(kept, BAD_LINES.values(), strict=True)
        if words not in one.reason
    ] == []
    assert kept[0].content == "{not json"
    assert outcomes(books.record([EVENTS[0]])) == {"accepted": 1}


def test_events_just_within_the_limits_are_accepted(books):
    large = [
        {"note": "x" * 1_000_000},
        json.loads(nested(32)),
        dict.fromkeys(map(str, range(10_000)), 0),
    ]
    events = [
        {**use(None, "04-03", "i" * 1023 + str(n)), "data": data} for n, data in enumerate(large)
    ]
    assert outcomes(books.record(events)) == {"accepted": 3}


def test_a_row_of_the_wrong_width_is_rejected_not_shifted(books, ingest):
    result = ingest(
        CLEAN
        + "d,Zo\u00eb,use,2026-03-05T00:00:00Z,1,500\n"
        + "e,use,2026-03-05T00:00:00Z,7\nTotal,,,,35200.75\n"
    )
    assert [(problem.row, problem.reason) for problem in result.problems] == [
        (5, "has 6 cells, but the header has 5"),
        (6, "has 4 cells, but the header has 5"),
        (7, "occurred_at: is blank"),
    ]
    assert totals(books.close("2026-04-01")) == ["35200.75"]


def test_map_set_and_null(books, ingest):
    content = (
        "type,who,n,when,Amount,note\nx,Zo\u00eb,1,1773144000,4,NA\ny,Zo\u00eb,1,1773144000,5,ok\n"
    )
    mapped = {"customer": "who", "occurred_at": "when", "units": "Amount"}
    ingest(content, map=mapped, set={"type": "use"}, id=["type", "n"], null=["NA"])
    first, _ = books.events.list()
    assert (first.id, first.type, first.data) == (
        "x|1",
        "use",
        {"type": "x", "n": "1", "units": "4", "note": None},
    )


def test_cloud_events(books):
    event = {
        "specversion": "1.0",
        "id": "1",
        "source": "/a",
        "type": "use",
        "subject": "Zo\u00eb",
        "time": "2026-03-10T00:00:00Z",
    }
    batch = [
        {**event, "data": {"units": 1}, "traceparent": "first try"},
        {**event, "data_base64": "eyJ1bml0cyI6IDF9", "traceparent": "second try"},
        {**event, "source": "/b", "data": {"units": 2}},
        {**event, "subject": None},
    ]
    result = books.record(batch)
    assert outcomes(result) == {"accepted": 2, "duplicate": 1, "rejected": 1}
    assert "no subject" in result.problems[0].reason
    assert totals(books.close("2026-04-01")) == ["3.00"]


@pytest.mark.parametrize(
    "spelling",
    [
        "2026-03-14t15:09:26z",
        "2026-03-14 15:09:26.0000009+00",
        "2026-03-14 20:39:26 +0530",
        "2026-03-14 15:09:26 UTC",
        "2026-03-14 16:09:26 +0100 CET",
        "20260314T150926Z",
        "2026-03-14 17:09:26 (UTC+02:00)",
        "2026-03-14 11:09:26 America/New_York",
        "2026-03-14T16:09:26+01:00[Europe/Paris]",
        "14/Mar/2026:15:09:26 +0000",
        "14-Mar-26 3:09:26 p.m. UTC",
        "14.03.2026 15.09.26 UTC",
        "Sat Mar 14 15:09:26 UTC 2026",
        "2026/03/14 17:09:26 GMT+2",
        "14.03.2026 15:09:26Z",
        "Sat, 14 Mar 2026 15:09:26 GMT",
        "March 14, 2026 3:09:26 PM UTC",
        "Sat Mar 14 2026 08:09:26 GMT-0700 (Pacific Daylight Time)",
        1773500966,
        "1773500966000",
        1773500966000000,
        1773500966000000999,
        Decimal("1773500966.0000009"),
    ],
)
def test_spellings_of_one_instant(spelling):
    assert TimeReader(None, None).read(spelling, "at") == to_micros(time("03-14T15:09:26"))


@pytest.mark.parametrize(
    "spelling",
    [
        "10:00",
        "March 2026",
        "14 March",
        "2026-02-30",
        "2026-13-01 10:00",
        "yesterday",
        "2026-03-14T15:09:26 02:00",
        "Mar 31, 2026 11:00 PM (PDT)",
        "2026-03-14 13:00 PM",
        "46095.5",
        True,
        -5,
        10**25,
        "1.7735E+12",
        "13/13/2026",
        Decimal("NaN"),
    ],
)
def test_what_is_no_time_is_never_filled_in(spelling):
    with pytest.raises(BadRow):
        TimeReader("UTC", None).read(spelling, "at")


def test_memory_does_not_grow_with_the_file(books, tmp_path, monkeypatch):
    """With every buffer made small, so that a short file overflows them all."""
    for name in ("spool.CHUNK_ROWS", "reading._PIECE_ROWS", "number_styles._AT_ONCE"):
        monkeypatch.setattr(f"meterbook.ingest.files.{name}", 500)
    monkeypatch.setattr("meterbook.ingest.files.csv_grid.LARGEST_EVENT", 4_096)
    monkeypatch.setattr("meterbook.ingest.files.spool._IN_MEMORY", 1)

    def peak(rows):
        with (tmp_path / "long.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [HEADER, *([f"{rows}-{n}", *ROWS[0][1:]] for n in range(rows))]
            )
        tracemalloc.start()
        try:
            assert books.ingest(tmp_path / "long.csv").accepted == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8_000) < 1.5 * peak(2_000)


def test_a_null_request_id_merges_no_events(books, ingest):
    rows = "".join(
        f"{n},Zo\u00eb,use,2026-03-10T00:00:00Z,5,{null}\n"
        for n, null in enumerate(["NULL", "\\N"] * 2)
    )
    assert outcomes(ingest(",".join(HEADER) + ",request_id\n" + rows)) == {"accepted": 4}


def test_nothing_that_looks_like_usage_is_skipped_or_shifted_in_silence(books, ingest):
    rows = [ROWS[0], [*HEADER, ""], [*ROWS[1], ""], [*ROWS[2][:4], "1", "200"]]
    result = ingest("\n".join(map(",".join, rows)))
    assert [(problem.row, problem.reason) for problem in result.problems] == [
        (1, "is above the header"),
        (4, "has '200' in a column with no header"),
    ]


def test_a_date_and_a_time_in_two_columns(books, ingest):
    split = respelled(CLEAN, "occurred_at", "Date,Time", "T1", ",1", "T2", ",2")
    assert_as_clean(books, ingest(split, map={"occurred_at": "Date+Time"}))


def test_a_default_hides_no_spreadsheet_error_and_no_field_in_another_spelling(lite, tmp_path):
    lite.terms(catalog(meter='aggregation = "sum"\nvalue = "units"\ndefault = { units = 0 }'))
    lite.send(use(None, "03-10", "odd", Units=500), use(None, "03-10"), use("", "03-10"))
    rows = [["a", "acme", "use", ROWS[0][3], "#REF!"], ["b", "acme", "use", ROWS[0][3], "=100*2"]]
    workbook(tmp_path / "usage.xlsx", Usage=[HEADER, *rows])
    lite.ingest(tmp_path / "usage.xlsx")
    assert "did you mean 'Units'" in lite.close_on("04-02").blocked[0].reason
    assert lite.not_billed() == [("unreadable", None, 3)]


IDS = st.one_of(
    st.uuids().map(str),
    st.text("aN+1e.|-", max_size=40),
    st.sampled_from(["x" * 36, "None"]),
    st.text(),
)
TIMES = st.from_regex(
    r"20(00|26)-0[1-3]-[0-3][019][T ][0-2][03]:[05]9:[05]9(\.[0-9]{1,10})?(Z|[+-][01][04]:?[03]0)",
    fullmatch=True,
)


@given(st.lists(IDS, min_size=1, max_size=3), st.lists(TIMES, min_size=1, max_size=3))
def test_a_whole_column_is_read_as_its_rows_would_be(ids, spelled):
    if (plain := scalars.all_plain_ids(ids)) is not None:
        assert plain.to_pylist() == [scalars.id_from(one, "id") for one in ids]
        assert event.keys_of(plain).to_pylist() == list(map(event.key_of, ids))
    if (instants := times.all_plain(spelled)) is not None:
        expected = [TimeReader(None, None).read(one, "at") for one in spelled]
        assert instants.to_pylist() == expected
        marks = event.fingerprints_of(instants, [b"{}"] * len(spelled))
        assert marks.to_pylist() == [event.fingerprint_of(at, b"{}") for at in expected]


def test_helper_processes_read_a_long_file_as_one_would(books, ingest, monkeypatch):
    monkeypatch.setattr("meterbook.ingest.files.workers.WORTH_STARTING", 0)
    monkeypatch.setattr("meterbook.ingest.files.reading.CORES", 2)
    monkeypatch.setattr("meterbook.ingest.files.json_rows._BLOCK", 1)
    days = ["04/03/2026 10:00Z", "14/03/2026 11:30Z", "31/03/2026 23:30Z"]
    lines = [json.dumps({**one, "occurred_at": day}) for one, day in zip(EVENTS, days, strict=True)]
    with pytest.raises(InvalidFile, match=r"row 1: occurred_at.*--date-order"):
        ingest(lines[0], "usage.jsonl")
    result = ingest("\n".join([*lines, "{oops"]), "usage.jsonl")
    assert [problem.row for problem in result.problems] == [4]
    assert outcomes(books.record(EVENTS)) == {"duplicate": 3}


def test_a_date_read_as_an_epoch(lite):
    times = [1749988800, "2025-06-15T12:00:00Z", "1749988800"]
    lite.record({**use(1, "01-01"), "occurred_at": instant} for instant in times)
    assert [event.occurred_at for event in lite.events.list()] == [time("2025-06-15T12:00")] * 3


def test_the_unset_date_of_dot_net_is_no_day_in_2001(lite):
    event = use(1, "03-10") | {"occurred_at": "1/1/0001 12:00:00 AM +00:00"}
    assert "before the year 2000" in lite.at("03-20").record([event]).problems[0].reason
