"""The options for exports that are not one event to a row."""

import json

import pytest

from meterbook import FileOptions, InvalidFile, Refused
from scenario import catalog, outcomes, totals

MARCH = "2026-03-04T10:00:00Z"
OF_ACME = {"customer": "acme", "type": "use"}


@pytest.fixture
def books(lite):
    lite.terms(catalog())
    return lite.at("04-02")


@pytest.fixture
def ingest(books, tmp_path):
    def run(content, **options):
        path = tmp_path / "usage"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return books.ingest(path, options=FileOptions(**options))

    return run


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_nested_rows_inherit_text_and_named_fields_but_no_totals(books, ingest):
    def page(cursor):
        rows = [{"units": 2}, {"units": 3}, {"note": "none"}]
        bucket = {"id": "b", "start": 1772618400, "region": "eu", "units": 5, "results": rows}
        return {"next_page": cursor, "data": [bucket, {"start": 1772618401, "results": []}]}

    options = {"map": {"occurred_at": "start"}, "set": OF_ACME, "id_from_content": True}
    assert outcomes(ingest(page("x"), rows="data.results", **options)) == {"accepted": 3}
    assert outcomes(ingest(page("y"), rows="data.results", **options)) == {"duplicate": 3}
    assert [event.data for event in books.events.list()] == [
        {**own, "data_id": "b", "region": "eu"}
        for own in ({"units": 2}, {"units": 3}, {"note": "none"})
    ]


def test_a_star_stands_for_every_group_and_gives_its_key(books, ingest):
    teams = {"teams": {"acme": {MARCH: [{"units": 2}, {"units": 3}]}, "size": 1}}
    mapped = {"customer": "teams", "occurred_at": "group_3"}
    options = {"rows": "teams.*.*", "map": mapped, "set": {"type": "use"}, "id_from_content": True}
    assert outcomes(ingest(teams, **options)) == {"accepted": 2}
    assert outcomes(books.record([teams], options=FileOptions(**options))) == {"duplicate": 2}
    assert totals(books.close("2026-04-01")) == ["5.00"]


def test_a_wrong_path_is_refused(ingest):
    with pytest.raises(InvalidFile, match="there is no 'result'; check --rows"):
        ingest({"results": [{"units": 2}]}, rows="result")


def test_an_object_longer_than_any_event_can_hold_rows(ingest):
    rows = [{"id": n, "occurred_at": MARCH, "note": "x" * 100_000} for n in range(100)]
    assert outcomes(ingest({"a": {"b": rows}}, rows="a.b", set=OF_ACME)) == {"accepted": 100}


def test_a_table_with_no_header(books, ingest):
    header = ["id", "occurred_at", "units"]
    result = ingest(f"a;{MARCH};1,5\nb;{MARCH};2\n", header=header, set=OF_ACME)
    assert outcomes(result) == {"accepted": 2}
    assert totals(books.close("2026-04-01")) == ["3.50"]


def test_the_last_line_of_an_id_stands_however_far_down_it_is(books, ingest):
    others = "".join(f"o{n},{MARCH},0\n" for n in range(6_000))
    table = f"id,occurred_at,units\na,{MARCH},1\n{others}a,{MARCH},50\nb,{MARCH},7\n"
    assert outcomes(ingest(table, keep_last=True, set=OF_ACME)) == {"accepted": 6_002}
    assert outcomes(ingest(table, keep_last=True, set=OF_ACME)) == {"duplicate": 6_002}
    assert totals(books.close("2026-04-01")) == ["57.00"]


def test_lines_with_no_id_stand_beside_the_last_of_each_id(books, ingest):
    log = [{"call": "a", "units": 1}, {"units": 2}, {"units": 2}, {"call": "a", "units": 10}]
    fixed = {**OF_ACME, "occurred_at": MARCH}
    ingest(lines(*log), id=["call"], keep_last=True, id_from_content=True, set=fixed)
    assert totals(books.close("2026-04-01")) == ["14.00"]
    with pytest.raises(Refused, match="needs ids that repeat"):
        FileOptions(keep_last=True, id_from_content=True)


def test_a_default_stands_in_for_a_blank_or_missing_field(books, ingest):
    owners = [{"org": "red"}, {"org": " "}, {"org": None}, {"org": "-"}, {}]
    log = lines(*({"id": n, "occurred_at": MARCH, **owner} for n, owner in enumerate(owners)))
    options = {"default": {"customer": "acme", "type": "use"}, "null": ["-"]}
    with pytest.raises(InvalidFile, match="no row has the column 'orgs'"):
        ingest(log, map={"customer": "orgs"}, **options)
    ingest(log, map={"customer": "org"}, **options)
    assert sorted(event.customer for event in books.events.list()) == [*["acme"] * 4, "red"]


def test_rows_without_a_value_are_skipped_and_those_after_them_are_read(ingest):
    table = "id,occurred_at,units\n" + f",{MARCH},\n" * 6_000 + f"a,{MARCH},0\n"
    assert outcomes(ingest(table, skip_without=["units"], set=OF_ACME)) == {"accepted": 1}
    with pytest.raises(InvalidFile, match="no row has the column 'unit'"):
        ingest(table, skip_without=["unit"], set=OF_ACME)


def test_a_zone_that_does_not_reach_the_periods_is_pointed_out(ingest):
    table = "id,occurred_at,units\na,2026-03-31 20:00,1\n"
    (slip,) = ingest(table, timezone="America/Chicago", set=OF_ACME).slips
    assert "read in America/Chicago, but the periods of 'acme' are in UTC" in slip
    assert ingest(table, timezone="UTC", set=OF_ACME).slips == []
