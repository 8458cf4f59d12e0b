"""Workbooks that describe far more than they hold: each is read in little memory, or refused."""

import gzip
import io
import os
import re
import struct
import subprocess
import sys
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from meterbook import InvalidFile
from meterbook.ingest.files import input_files
from meterbook.ingest.files.workbooks.sheet_grid import sheet_grid
from scenario import catalog

MIB = 1 << 20
HEADER = ["id", "customer", "type", "occurred_at", "units"]
USAGE = [
    HEADER,
    ["a", "acme", "use", "2026-03-04T10:00:00Z", 1200],
    ["b", "acme", "use", "2026-03-14T11:30:00Z", 34000.25],
    ["c", "acme", "use", "2026-03-31T23:30:00Z", 0.5],
]
CELLS = [(y, x, str(value)) for y, values in enumerate(USAGE) for x, value in enumerate(values)]
TOTAL = "35,200.75"
BILL = ("bill", "usage", "--config", "billing.toml")


def cell(value, address=""):
    at = f' r="{address}"' if address else ""
    if isinstance(value, str):
        return f'<c{at} t="inlineStr"><is><t>{value}</t></is></c>'
    return f"<c{at}><v>{value}</v></c>"


def row(number, values, more=""):
    cells = "".join(cell(value, f"{'ABCDEFGH'[at]}{number}") for at, value in enumerate(values))
    return f'<row r="{number}">{cells}{more}</row>'


def table(rows=USAGE):
    return "".join(row(number, values) for number, values in enumerate(rows, 1))


def stray(column, number=1_048_576):
    return row(number, [], cell("x", f"{column}{number}"))


def many_events(count, more=""):
    return "".join(
        row(number, [f"e{number}", *USAGE[1][1:4], 0.01], more.format(number))
        for number in range(2, count + 2)
    )


def sheet(*rows, dimension="A1"):
    return [
        f'<worksheet><dimension ref="{dimension}"/><sheetData>',
        *rows,
        "</sheetData></worksheet>",
    ]


def padding(mebibytes):
    return [" " * MIB] * mebibytes


def zipped(parts):
    """Each part is a list of texts, so that a huge one is never held whole."""
    with ZipFile(content := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, texts in parts.items():
            with archive.open(name, "w") as part:
                for text in texts:
                    part.write(text if isinstance(text, bytes) else text.encode())
    return content.getvalue()


def links(kind, targets):
    link = '<Relationship Id="r{}" Type="http://x/relationships/{}" Target="{}"/>'
    listed = (link.format(number, kind, target) for number, target in enumerate(targets))
    return ["<Relationships>", *listed, "</Relationships>"]


def xlsx(*sheets, strings=(), more=None):
    listed = (f'<sheet name="S{at}" r:id="r{at}"/>' for at in range(len(sheets)))
    targets = [f"worksheets/{at}.xml" for at in range(len(sheets))]
    return zipped(
        {
            "_rels/.rels": links("officeDocument", ["xl/workbook.xml"]),
            "xl/workbook.xml": ['<workbook xmlns:r="r"><sheets>', *listed, "</sheets></workbook>"],
            "xl/_rels/workbook.xml.rels": links("worksheet", targets),
            "xl/sharedStrings.xml": ["<sst>", *strings, "</sst>"],
            **{f"xl/{target}": xml for target, xml in zip(targets, sheets, strict=True)},
            **(more or {}),
        }
    )


def ods_row(values, down=1, across=1):
    """A value of None is an empty cell."""
    cells = "".join(
        f'<table:table-cell table:number-columns-repeated="{across}"'
        + (
            "/>"
            if value is None
            else f' office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        )
        for value in values
    )
    return f'<table:table-row table:number-rows-repeated="{down}">{cells}</table:table-row>'


def ods(*more):
    rows = [*map(ods_row, USAGE), *more]
    return zipped(
        {
            "mimetype": ["application/vnd.oasis.opendocument.spreadsheet"],
            "META-INF/manifest.xml": ["<manifest/>"],
            "content.xml": ['<table:table table:name="Usage">', *rows, "</table:table>"],
        }
    )


def xlsb(*more):
    """`more` are cells, as their row, their column and their text."""

    def record(kind, body=b""):
        head = bytes([kind]) if kind < 128 else bytes([kind & 127 | 128, kind >> 7])
        return head + bytes([len(body)]) + body

    def text(value):
        return struct.pack("<I", len(value)) + value.encode("utf-16-le")

    cells = [
        record(0, struct.pack("<I13x", y)) + record(6, struct.pack("<II", x, 0) + text(value))
        for y, x, value in [*CELLS, *more]
    ]
    listed = record(156, bytes(8) + text("r0") + text("Usage"))
    return zipped(
        {
            "_rels/.rels": links("officeDocument", ["xl/workbook.bin"]),
            "xl/workbook.bin": [listed, record(144), record(132)],
            "xl/_rels/workbook.bin.rels": links("worksheet", ["worksheets/0.bin"]),
            "xl/worksheets/0.bin": [record(148, bytes(16)), record(145), *cells, record(146)],
        }
    )


def xls(*more):
    """A compound file of 512-byte sectors: the table of sectors, the directory, and the records."""

    def record(kind, body=b""):
        return struct.pack("<HH", kind, len(body)) + body

    def entry(name, kind, child, start, size):
        label = f"{name}\0".encode("utf-16-le")
        return struct.pack("<64sHBx3i36xiQ", label, len(label), kind, -1, -1, child, start, size)

    records = [
        record(0x809, struct.pack("<HH12x", 0x600, 5)),
        record(0x85, struct.pack("<I2xBx5s", 41, 5, b"Usage")),
        record(0xA),
        record(0x809, struct.pack("<HH12x", 0x600, 16)),
        *(
            record(0x204, struct.pack("<HH2xHx", y, x, len(text)) + text.encode())
            for y, x, text in [*CELLS, *more]
        ),
        record(0xA),
    ]
    head = struct.pack("<8s16x5H6x", bytes.fromhex("d0cf11e0a1b11ae1"), 62, 3, 0xFFFE, 9, 6)
    head += struct.pack("<10i", 0, 1, 1, 0, 4096, -2, 0, -2, 0, 0).ljust(472, b"\xff")
    sectors = struct.pack("<10i", -3, -2, *range(3, 10), -2).ljust(512, b"\xff")
    directory = entry("Root Entry", 5, 1, -2, 0) + entry("Workbook", 2, -1, 2, 4096)
    return head + sectors + directory.ljust(512, b"\0") + b"".join(records).ljust(4096, b"\0")


def with_size(content, part, size):
    """The zip file, with a false size for one part in its directory."""
    at = content.rindex(part.encode()) - 22
    return content[:at] + struct.pack("<I", size) + content[at + 4 :]


# A small process stands between, since a child's peak memory starts at its parent's. The cap only
# protects the machine: threads reserve far more than they touch, so the peak is what is asserted.
CAPPED = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
status = subprocess.call([sys.executable, "-m", "meterbook", *sys.argv[1:]], timeout=150)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
sys.exit(status)
"""


@pytest.fixture
def run(tmp_path):
    """Runs the command on the file, within so many MiB. Returns its status and its output."""
    if sys.platform != "linux":
        pytest.skip("memory is capped and measured as Linux does it")
    (tmp_path / "billing.toml").write_text(catalog())
    (scratch := tmp_path / "scratch").mkdir()
    env = {key: value for key, value in os.environ.items() if not key.startswith("METERBOOK")}

    def run(content, *arguments, memory=400):
        (tmp_path / "usage").write_bytes(content)
        done = subprocess.run(
            [sys.executable, "-c", CAPPED, *(arguments or BILL)],
            cwd=tmp_path,
            env={**env, "TMPDIR": str(scratch)},
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr
        assert int(done.stdout.split()[-1]) < memory
        assert not list(scratch.iterdir())
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return run


@pytest.fixture
def read(tmp_path):
    """The rows of a workbook, by their number."""

    def read(content, name=None):
        (tmp_path / "usage").write_bytes(content)
        with input_files.opened(tmp_path / "usage", None) as file:
            return dict(sheet_grid(file, set(HEADER), name).rows())

    return read


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


CLEAN = {
    number: [Decimal(str(value)) if isinstance(value, float) else value for value in values]
    for number, values in enumerate(USAGE, 1)
}


@pytest.mark.parametrize("column", [long("Z"), "CQ", long("XFD")])
def test_a_stray_cell_is_one_bad_row(run, column):
    status, output = run(xlsx(sheet(table(), stray(column))))
    assert status == 1
    assert "3 accepted, 1 rejected" in output
    assert "row 1048576: has 'x' in a column with no header" in output
    assert f"Total USD {TOTAL}" in output


def test_a_note_beside_the_table_costs_no_row_of_usage(lite, tmp_path):
    pasted = "".join(
        cell(value, f"{column}5") for column, value in zip("HIJKL", USAGE[1], strict=True)
    )
    rows = [
        row(1, HEADER),
        row(2, USAGE[1], cell("total", "G2") + cell(35_200.75, "H2")),
        row(3, USAGE[2], cell("checked", "XFD3")),
        row(4, USAGE[3], cell(5, "F4")),  # a comma may have split one of its values
        row(5, ["d", *USAGE[1][1:]], pasted),
    ]
    (tmp_path / "usage").write_bytes(xlsx(sheet(*rows)))
    lite.at("04-02").terms(catalog())
    lite.ingest(tmp_path / "usage")
    assert [event.id for event in lite.events.list()] == ["a", "b"]
    assert [reject.row for reject in lite.events.rejected()] == [4, 5]


@pytest.mark.long
def test_every_command_reads_past_a_stray_cell(run):
    usage = xlsx(sheet(table(), stray("CQ")))
    assert "1 rows will be rejected" in run(usage, "draft", "usage")[1]
    assert run(usage, "init")[0] == 0
    assert "3 accepted, 1 rejected" in run(usage, "ingest", "usage")[1]
    customers = xlsx(sheet(table([["customer", "name"], ["zed", "Zed"]]), stray("CQ")))
    assert "row 1048576: has 'x' in a column" in run(customers, "customers", "import", "usage")[1]


FORMATTED = '<row r="{0}"><c r="A{0}" s="1"/><c r="XFD{0}" s="1"/></row>'
HARMLESS = {
    "a formatted cell far away": lambda: xlsx(sheet(table(), FORMATTED.format(1_048_576))),
    "formatted rows": lambda: xlsx(sheet(table(), *map(FORMATTED.format, range(5, 200_000)))),
    "a dimension too large": lambda: xlsx(sheet(table(), dimension="A1:XFD1048576")),
    "a dimension too small": lambda: xlsx(sheet(table(), dimension="B2:B2")),
    "a stray cell in the header": lambda: xlsx(
        sheet(table().replace("</row>", cell("x", "XFD1") + "</row>", 1))
    ),
    "many sheets with stray cells": lambda: xlsx(
        *[sheet(stray("A", 1), stray("CQ"))] * 2_000, sheet(table())
    ),
    "a huge image": lambda: xlsx(sheet(table()), more={"xl/media/image1.bmp": padding(500)}),
    "gzipped": lambda: gzip.compress(xlsx(sheet(table(), FORMATTED.format(1_048_576)))),
    "ods, formatted to its end": lambda: ods(ods_row([None], 1_048_572, 16_384)),
    "xlsb": xlsb,
}


@pytest.mark.long
@pytest.mark.parametrize("kind", HARMLESS)
def test_what_holds_no_usage_changes_no_bill(run, kind):
    status, output = run(HARMLESS[kind]())
    assert status == 0
    assert f"Total USD {TOTAL}" in output


@pytest.mark.long
def test_a_sheet_that_is_not_named_is_not_read(run):
    content = xlsx(sheet(*padding(500)), sheet(table()))
    assert f"Total USD {TOTAL}" in run(content, *BILL, "--sheet", "S1")[1]


@pytest.mark.long
def test_a_large_workbook_with_a_stray_cell_in_its_header(run):
    header = row(1, HEADER, cell("x", "XFD1"))
    status, output = run(xlsx(sheet(header, many_events(200_000))), memory=600)
    assert status == 0
    assert "200,000 accepted" in output
    assert "Total USD 2,000.00" in output


def one_text_in_every_row(length, count):
    rows = many_events(count, '<c r="F{}" t="s"><v>0</v></c>')
    return xlsx(sheet(row(1, [*HEADER, "note"]), rows), strings=[f"<si><t>{'x' * length}</t></si>"])


def wide_and_long():
    names = "".join(cell(f"Column{at}") for at in range(6, 16_385))
    return xlsx(sheet(row(1, HEADER, names), many_events(7_000)))


UNPACKS = r"unpacks to more than \d+ MiB.*save the sheet as CSV"
EXHAUSTS = "more than 1,024 MiB of memory.*save the sheet as CSV"
REFUSED = {
    "a huge sheet": (lambda: xlsx(sheet(table(), *padding(130))), UNPACKS),
    "many large sheets": (lambda: xlsx(*[sheet(*padding(10))] * 13), UNPACKS),
    "huge shared strings": (lambda: xlsx(sheet(table()), strings=padding(130)), UNPACKS),
    "huge styles": (lambda: xlsx(sheet(table()), more={"xl/styles.xml": padding(130)}), UNPACKS),
    "a huge gzip": (lambda: gzip.compress(xlsx(sheet(table())) + bytes(130 * MIB)), UNPACKS),
    "a size that is too small": (
        lambda: with_size(xlsx(sheet(table(), *padding(500))), "xl/worksheets/0.xml", 5_000),
        "cannot be read as a spreadsheet",
    ),
    "a size that is too large": (
        lambda: with_size(xlsx(sheet(table())), "xl/worksheets/0.xml", 1 << 31),
        UNPACKS,
    ),
    "a huge row": (lambda: xlsx(sheet(table(), *padding(100))), "a row of more than 64 MiB"),
    "a long text in every row": (
        lambda: one_text_in_every_row(32_000, 20_000),
        r"rows 1 to \d+ hold more than 64 MiB",
    ),
    "a shorter text in more rows": (lambda: one_text_in_every_row(8_000, 20_000), UNPACKS),
    "a header across the whole sheet": (wide_and_long, "more than 100,000,000 cells"),
    "xlsb with a stray cell": (lambda: xlsb((1_048_575, 94, "x")), EXHAUSTS),
    "ods with a cell repeated everywhere": (
        lambda: ods(ods_row(["x"], 1_048_572, 16_384)),
        "more than 100,000,000 cells.*save the sheet as CSV",
    ),
}
QUICK = ("a huge sheet", "xlsb with a stray cell")


@pytest.mark.parametrize("kind", [kind if kind in QUICK else long(kind) for kind in REFUSED])
def test_past_a_limit_it_is_refused(run, kind):
    make, message = REFUSED[kind]
    status, output = run(make())
    assert status == 2
    assert re.search(message, output)


GREEDY = {
    "xls with a cell in its last corner": lambda: xls((65_535, 255, "x")),
    "a huge text in many cells": lambda: one_text_in_every_row(5 * MIB, 1_000),
    "ods with a stray cell": lambda: ods(ods_row([None], 1_048_571), ods_row([*[None] * 94, "x"])),
}


@pytest.mark.long
@pytest.mark.parametrize("kind", GREEDY)
def test_reading_stops_at_the_limit_on_memory(run, kind):
    status, output = run(GREEDY[kind](), memory=1_024)
    assert status == 2
    assert re.search(EXHAUSTS, output)


SPELLINGS = {
    "no addresses": lambda xml: re.sub(r' r="\w+"', "", xml),
    "an address only after a gap": lambda xml: re.sub(r' r="[B-Z]\d+"', "", xml),
    "no row numbers": lambda xml: re.sub(r' r="\d+"', "", xml),
    "a namespace prefix": lambda xml: re.sub(r"<(/?)", r"<\1x:", xml),
    "single quotes": lambda xml: xml.replace('"', "'"),
    "the address last": lambda xml: re.sub(r'( r="\w+")( t="\w+")', r"\2\1", xml),
    "small letters": lambda xml: re.sub(r'r="\w+"', lambda found: found[0].lower(), xml),
    "line ends": lambda xml: re.sub(r"(<(?:row|c|v|f)\b|</c>)", r"\n  \1", xml),
    "comments": lambda xml: xml.replace("</row>", '<!-- <c r="A9"><v>1</v></c> --></row>'),
    "CDATA": lambda xml: xml.replace("<t>acme</t>", "<t><![CDATA[acme]]></t>"),
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_xml_as_other_programs_write_it(read, kind):
    formulas = row(
        5,
        ["d"],
        '<c r="B5" s="0"/><c r="C5"><f>1+1</f><v>2</v></c><c r="D5"><f>1+1</f></c>'
        '<c r="E5"><f t="shared" si="0"/><v/></c>',
    )
    xml = SPELLINGS[kind]("".join(sheet(table(), formulas)))
    assert read(xlsx([xml])) == {**CLEAN, 5: ["d", "", 2, "#N/A", "#N/A"]}


@pytest.mark.parametrize("kind", ["single quotes", "no addresses", "small letters", "line ends"])
def test_no_row_is_lost_between_pieces(read, kind):
    xml = (
        row(1, HEADER)
        + many_events(1_500)
        + SPELLINGS[kind](many_events(6_000)).partition("e1501")[2].partition("</row>")[2]
    )
    assert read(xlsx(sheet(xml))) == {
        1: HEADER,
        **{at: [f"e{at}", *USAGE[1][1:4], Decimal("0.01")] for at in range(2, 6_002)},
    }


@pytest.mark.parametrize("far", [False, True])
@pytest.mark.parametrize("from_1904", [False, True])
def test_values_are_the_same_with_a_cell_far_away(read, far, from_1904):
    book = openpyxl.Workbook()
    if from_1904:
        book.epoch = CALENDAR_MAC_1904
    values = {
        datetime.fromisoformat("2026-03-04T10:00:01"): "2026-03-04T10:00:01",
        date(2026, 3, 4): "2026-03-04",
        time(10, 30): "10:30:00",
        timedelta(hours=30): "1 day, 6:00:00",
        0.1: Decimal("0.1"),
        True: True,
        "#REF!": "#REF!",
        "=1+1": "#N/A",
        ' <c r="A1"> & ': '<c r="A1"> &',
    }
    book.active["B200"] = "id"
    for column, value in enumerate(values, 2):
        book.active.cell(201, column, value)
    if far:
        book.active["XFD1048576"] = "x"
    book.save(content := io.BytesIO())
    assert read(content.getvalue())[201] == list(values.values())


def test_rows_out_of_order_are_sorted_or_refused(read):
    backwards = [row(number, values) for number, values in enumerate(USAGE, 1)][::-1]
    assert list(read(xlsx(sheet(*backwards))).items()) == list(CLEAN.items())
    with pytest.raises(InvalidFile, match="row 1 is saved out of order"):
        read(xlsx(sheet(many_events(2_000), row(1, HEADER))))


def test_a_damaged_sheet_is_refused_whole(read):
    with pytest.raises(InvalidFile, match="cut short"):
        read(xlsx(sheet(row(1, HEADER), many_events(2_000))[:-1]))
    content = xlsx(sheet(table(), dimension="A1") + padding(1))
    checksum = content.rindex(b"xl/worksheets/0.xml") - 30
    with pytest.raises(InvalidFile, match="CRC"):
        read(content[:checksum] + bytes(4) + content[checksum + 4 :])


def test_the_zipped_theme_in_an_xls_file_is_not_taken_for_the_workbook(read):
    theme = zipped({"_rels/.rels": links("officeDocument", ["theme.xml"]), "theme.xml": ["<a/>"]})
    assert read(xls() + theme) == {at: list(map(str, values)) for at, values in CLEAN.items()}


@pytest.mark.long
def test_xls_with_a_stray_cell_in_its_last_row(run):
    output = run(xls((65_535, 25, "x")))[1]
    assert "row 65536: has 'x' in a column" in output
    assert f"Total USD {TOTAL}" in output


def test_a_workbook_with_no_sheets_is_refused(read):
    with pytest.raises(InvalidFile, match="has no sheets"):
        read(xlsx())
