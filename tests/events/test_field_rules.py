import pytest

from meterbook import FileOptions, InvalidTerms
from model_stream import ModelStream, streaming
from scenario import catalog, outcomes, use, write
from searching import places_of

SECRET = "my diagnosis is private"
SAID = {"model": "large", "request": {"prompt": SECRET, "path": "/v1"}}


def with_rule(rule, **terms):
    return catalog(more=f"[events.use]\n{rule}", **terms)


@pytest.mark.parametrize(
    ("rule", "stored"),
    [
        ('drop = ["request.prompt"]', {"model": "large", "request": {"path": "/v1"}, "units": 5}),
        ('drop = "request"', {"model": "large", "units": 5}),
        ('keep = ["model"]', {"model": "large", "units": 5}),
        ("keep = []", {"units": 5}),
    ],
)
def test_a_dropped_field_is_stored_nowhere(shop, rule, stored):
    shop.terms(with_rule(rule))
    event = use(5, "03-05", "a", **SAID)
    shop.send(event, source="api")
    shop.send(use(6, "03-05", "a", **SAID), use(1, "03-05", type="other", note="kept"))
    shop.send(use(6, "03-05", **SAID), backfill="history")
    shop.record([event | {"occurred_at": "never"}])
    assert places_of(SECRET, shop) == set()
    assert [its.data for its in shop.events.list()] == [stored, {"note": "kept", "units": 1}]
    assert '"units":5' in shop.events.rejected()[0].content
    assert str(shop.invoice_on("04-02").total) == "5.00"
    assert shop.verify().mismatches == []


def test_a_table_and_a_broken_line_lose_it_too(lite, tmp_path):
    lite.at("03-09").terms(with_rule('drop = ["request"]'))
    table = "id,customer,type,occurred_at,units,Request.Prompt\n"
    table += f"a,acme,use,2026-03-05T00:00Z,5,{SECRET}\nb,acme,use,never,5,{SECRET}\n"
    table += f"d,acme,use,2026-03-05T00:00Z,5,Well, {SECRET}\n"
    good = '{"id":"c","customer":"acme","type":"use","occurred_at":"2026-03-05T00:00Z","units":1}'
    broken = f'{good}\n{{"type": "use", "request": "{SECRET}\n'
    result = lite.ingest(write(tmp_path / "a.csv", table), write(tmp_path / "b.jsonl", broken))
    assert outcomes(result) == {"accepted": 2, "rejected": 3}
    assert places_of(SECRET, lite) == set()


def test_a_field_is_also_dropped_from_lists_and_from_json_in_a_text(lite):
    lite.terms(with_rule('drop = ["response.text"]'))
    listed, packed = [{"text": SECRET, "stop": "end"}], f'{{"text": "{SECRET}"}}'
    lite.send(use(1, "03-05", response=listed), use(1, "03-05", response=packed))
    stored = [event.data.get("response") for event in lite.events.list()]
    assert stored == [[{"stop": "end"}], None]
    meter = 'aggregation = "sum"\nvalue = "response.`0`.n"'
    with pytest.raises(InvalidTerms, match="the meter units reads response"):
        lite.terms(with_rule('drop = ["response.n"]', meter=meter), retroactive=True)


def test_a_repeat_of_an_event_from_before_the_rule_is_still_one(lite):
    lite.terms(catalog())
    lite.send(event := use(5, "03-05", **SAID))
    lite.terms(with_rule("keep = []"))
    assert lite.send(event, event | {"data": SAID | {"units": "5.0"}}) == {"duplicate": 2}
    lite.terms(catalog())
    lite.send(use(1, "03-06", **SAID))
    assert lite.events.list()[-1].data["model"] == "large"


def test_a_corrected_file_with_no_ids_adds_a_row_and_does_not_replace_its_neighbour(lite, tmp_path):
    lite.at("03-09").terms(with_rule('drop = ["prompt"]'))
    by_content = FileOptions(id_from_content=True)
    table = "customer,type,occurred_at,units,prompt\nacme,use,2026-03-05T00:00Z,5,one\n"
    lite.ingest(write(tmp_path / "a.csv", table), source="api", options=by_content)
    more = write(tmp_path / "b.csv", f"{table}acme,use,2026-03-05T00:00Z,7,two\n")
    assert outcomes(lite.ingest(more, correct=True, reason="one more", options=by_content)) == {
        "accepted": 1,
        "duplicate": 1,
    }
    assert str(lite.invoice_on("04-02").total) == "12.00"


def test_the_archive_loses_it_as_the_books_take_a_file(lite, tmp_path):
    folder = tmp_path / "archive"
    lite.at("03-09").terms(with_rule(f"keep = []\n{streaming(folder, 'use')}"))
    (stream := ModelStream(lite, folder)).produce(0, use(5, "03-05", **SAID))
    stream.settle()
    assert places_of(SECRET, lite, folder) == set()
    assert lite.verify().mismatches == []
    assert [event.data for event in lite.events.list()] == [{"units": 5}]


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ('[events.use]\ndrop = ["Units"]', "events.use.drop: the meter units reads Units"),
        ('[events.use]\ndrop = ["id"]', "id identifies an event"),
        ('[events.use]\ndrop = ["a"]\nkeep = ["b"]', "give one of keep and drop"),
        ('[events.uses]\ndrop = ["a"]', "did you mean 'use'"),
    ],
)
def test_a_rule_that_would_lose_usage_or_do_nothing_is_refused(lite, table, problem):
    with pytest.raises(InvalidTerms, match=problem):
        lite.terms(catalog(more=table))
