import json
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest
from sqlalchemy import text, update

import postgres_server
from meterbook import Damaged, NotFound, Refused, Unavailable, verify_bundle
from meterbook.events.store import rewriting, segments
from meterbook.events.store.scope import Scope
from meterbook.storage import schema
from model_stream import ModelStream, streaming
from scenario import (
    ANY_SIZE,
    NEVER_CALLED,
    Shop,
    catalog,
    drop_guard,
    killed_after,
    lines,
    outcomes,
    rewrite_last_segment,
    start,
    totals,
    use,
    write,
)
from searching import places_of

ADA, BOB, PROMPT = "ada@example.com", "bob@example.com", "my diagnosis is private"
PEOPLE = 'aggregation = "unique_count"\nvalue = "user"'
BY_USER = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["user"]'
SEATS = 'aggregation = "time_weighted"\nvalue = "units"\ndimensions = ["user"]'
DETAILS = """
    name = "Lovelace Engines"
    address = "12 St James's Square\\nLondon"
    email = "accounts@lovelace.example"
    metadata = { owner = "Augusta King", tier = "gold" }
"""


def erase_ada(shop, **how):
    return shop.erase("acme", f"{ADA} asked", where=f"user={ADA}", **how)


def data_of(shop):
    return [event.data for event in shop.events.list()]


def is_sound(shop):
    assert shop.verify().mismatches == []
    return not shop.reconcile().diffs


def fill(shop):
    """Ada is in a compacted segment, the one that it replaced, and all that is set aside."""
    shop.terms(catalog("price = 10", meter=PEOPLE, policy=ANY_SIZE))
    first = use(1, "03-05", "a", user=ADA, prompt=PROMPT)
    shop.send(first, use(1, "03-06", user=BOB, prompt="hello"), source="api")
    shop.compact()
    shop.send(use(2, "03-05", "a", user=ADA, prompt=PROMPT), use(1, "03-07", "v", user=ADA))
    shop.record([{**first, "id": "bad", "occurred_at": "never"}])
    shop.events.void("acme", "use", "v", f"{ADA} was only testing")
    shop.send(use(1, "03-08", user=ADA, prompt=PROMPT), backfill="history")
    shop.refresh()
    return first


def test_after_an_erasure_the_value_is_nowhere_and_the_books_are_sound(shop, cli, request):
    fill(shop)
    invoice = shop.invoice_on("04-02")
    before = {"segment_files", "recent_batches", "rejects", "conflicts", "staged", "decisions"}
    assert places_of(ADA, shop) >= before | {"rollups"}

    done = erase_ada(shop)
    assert (done.events, done.rejects, done.conflicts, done.staged) == (2, 1, 1, 1)
    assert (done.decisions, done.documents, done.remains) == (1, [], [])
    assert places_of(ADA, shop) == places_of(PROMPT, shop) == set()
    assert data_of(shop) == [
        {"user": done.stand_in},
        {"prompt": "hello", "units": 1, "user": BOB},
        {"user": done.stand_in},
    ]
    assert is_sound(shop)
    assert str(invoice.total) == "20.00"
    assert not shop.close_on("04-03").issued
    assert shop.history()[-1].summary == "erased one value of user from 2 events of acme"

    cli.at("04-03").env["METERBOOK_BOOKS"] = shop.location
    commands = "history, events list, events rejected --all, events conflicts --all, backfills list"
    commands += ", usage, unbilled, status, verify, reconcile, explain INV-000001 --line 1"
    for command in commands.split(", "):
        assert ADA not in cli(f"{command} --json", status=None).output, command
    if not shop.log.database.path:
        dump = [postgres_server.find_binaries() / "pg_dump", shop.location]
        assert ADA.encode() not in (dumped := subprocess.check_output(dump))
        assert b"acme" in dumped


def test_a_dry_run_counts_the_same_and_changes_nothing(shop):
    fill(shop)
    before, history = places_of(ADA, shop), shop.history()
    tried = erase_ada(shop, dry_run=True)
    assert (tried.events, tried.rejects, tried.conflicts, tried.staged) == (2, 1, 1, 1)
    assert tried.remains == []
    assert shop.history() == history
    assert places_of(ADA, shop) - {"recent_batches"} == before - {"recent_batches"}
    shop.send(use(1, "03-09", user=ADA, prompt=PROMPT))
    assert data_of(shop)[-1]["prompt"] == PROMPT
    assert is_sound(shop)


def test_a_person_who_comes_back_is_counted_once_and_a_repeat_is_still_one(shop):
    first = fill(shop)
    erase_ada(shop)
    respelled = first | {"data": first["data"] | {"units": "1.0"}}
    assert shop.send(first, respelled) == {"duplicate": 2}
    assert outcomes(shop.record([{**first, "id": "bad", "occurred_at": "never"}])) == {
        "rejected": 1
    }
    assert shop.send(use(1, "03-20", user=f" {ADA}", prompt=PROMPT)) == {"accepted": 1}
    shop.send(use(1, "03-21", user=ADA, prompt=PROMPT), backfill="more")
    assert places_of(ADA, shop) == places_of(PROMPT, shop) == set()
    assert str(shop.invoice_on("04-02").total) == "20.00"


def test_an_issued_breakdown_keeps_the_value_and_later_ones_have_the_stand_in(lite, tmp_path):
    lite.terms(catalog(meter=BY_USER, policy='review_above = "1000%"'))
    lite.webhooks.add(NEVER_CALLED)
    lite.send(use(5, "03-05", user=ADA), use(7, "03-06", user=BOB), source="api")
    issued = lite.invoice_on("04-02")
    done = erase_ada(lite)
    assert done.documents == ["INV-000001"]
    assert lite.invoices.show("INV-000001") == issued
    assert places_of(ADA, lite) == {"documents"}

    lite.send(use(1, "03-07", user=ADA))
    later = lite.invoice_on("05-02")
    assert lines(later)[-1] == ("usage", "1.00", "Mar")
    assert [(its.dimensions, its.quantity) for its in later.lines[-1].breakdown] == [
        ({"user": done.stand_in}, 1)
    ]
    assert is_sound(lite)
    assert len(lite.explain("INV-000001", 1).lines[0].events) == 2
    for number in ("INV-000001", "INV-000002"):
        lite.evidence(number, tmp_path / f"{number}.zip")
        assert verify_bundle(tmp_path / f"{number}.zip").mismatches == []
    lite.customers.change("acme", address="Elsewhere")
    lite.reissue("INV-000001", "a new address")
    assert is_sound(lite)


@pytest.mark.parametrize("plan", ["", 'in_advance = ["units"]'])
def test_an_erased_seat_can_still_end(lite, tmp_path, plan):
    lite.terms(catalog("price = 30", meter=SEATS, plan=plan, policy=ANY_SIZE))
    lite.send(use(1, "03-01", user=ADA), use(1, "03-01", user=BOB), source="api")
    billed = totals(lite.close_on("04-02"))
    erase_ada(lite)
    assert places_of(ADA, lite) == {"documents"}
    assert not lite.close_on("04-03").issued
    lite.send(use(0, "04-16", user=ADA))
    billed += totals(lite.close_on("05-02"))
    # Two seats for March, one and a half for April, and in advance one for May.
    assert sum(map(int, (total[:-3] for total in billed))) == 105 + 30 * bool(plan)
    assert is_sound(lite)
    lite.evidence("INV-000001", tmp_path / "first.zip")
    assert verify_bundle(tmp_path / "first.zip").mismatches == []


def test_a_long_breakdown_and_a_siblings_equal_value_still_verify(lite):
    children = '[customers.one]\nparent = "acme"\n[customers.two]\nparent = "acme"'
    lite.terms(catalog(meter=BY_USER, policy=ANY_SIZE, more=children))
    lite.send(*(use(3, "03-05", customer=name, user=ADA) for name in ("one", "two")), source="api")
    lite.invoice_on("04-02")
    lite.send(*(use(1, "04-05", customer="one", user=f"f{n:04}") for n in range(1_005)))
    lite.send(use(1, "04-05", customer="one", user=ADA))
    lite.invoice_on("05-02")
    lite.erase("one", "asked", where="user=f1004")
    assert lite.erase("one", "asked", where=f"user={ADA}").documents[0] == "INV-000001"
    assert [data["user"] for data in data_of(lite)].count(ADA) == 1
    assert is_sound(lite)


@pytest.mark.parametrize(
    ("terms", "why"),
    [
        ({"price": f'price = 1, where = {{ user = "{ADA}" }}'}, "a price, a discount or a credit"),
        ({"meter": f'{BY_USER}\nunless = {{ user = "{ADA}" }}'}, "a meter's filter names it"),
        ({"meter": f'{BY_USER}\nderive = {{ who = "lower(user)" }}'}, "a meter computes with"),
        (
            {"subscription": 'start = 2026-03-01\noverrides = [{where.user="a*", discount="9%"}]'},
            "a price, a discount or a credit",
        ),
    ],
)
def test_a_value_that_terms_choose_by_cannot_be_erased(lite, terms, why):
    lite.terms(catalog(**{"meter": BY_USER} | terms))
    lite.send(use(1, "03-05", user=ADA))
    with pytest.raises(Refused, match=f"that value of user cannot be erased, since {why}"):
        erase_ada(lite)
    assert "Some values of the field user stay" in lite.erase("acme", "they left").remains[0]
    assert data_of(lite) == [{"units": 1, "user": ADA}]


@pytest.mark.parametrize(
    ("where", "message"),
    [("user", "FIELD=VALUE"), ("user= ", "FIELD=VALUE"), ("id=a", "identifies an event")],
)
def test_a_mistaken_request_is_refused(lite, where, message):
    fill(lite)
    with pytest.raises(Refused, match=message):
        lite.erase("acme", "asked", where=where)
    with pytest.raises(NotFound, match="did you mean 'acme'"):
        lite.erase("acne", "asked")


def test_with_no_where_the_customers_details_go_too(shop):
    terms = catalog("price = 10", meter=PEOPLE, customer=DETAILS, more="[customers.zeta]")
    shop.terms(terms)
    shop.customers.change("acme", email="ada.king@lovelace.example")
    shop.send(use(1, "03-05", user=ADA, prompt=PROMPT), use(1, "03-05", user=BOB), source="api")
    shop.send(use(1, "03-05", customer="zeta", user="zoe@example.com", prompt="stays"))
    shop.one_offs.charge("acme", Decimal(5), "Lovelace Engines asked")
    done = shop.erase("acme", "Lovelace Engines has left")
    assert (done.events, done.details) == (2, ["name", "address", "email", "metadata"])
    for gone in (ADA, BOB, PROMPT, "Lovelace", "James", "Augusta"):
        assert places_of(gone, shop) == set(), gone
    assert data_of(shop)[-1]["prompt"] == "stays"
    assert str(shop.invoice_on("04-02").total) == "25.00"
    assert shop.verify().mismatches == []
    with pytest.raises(Refused, match=r"acme\.name, which has been erased"):
        shop.terms(terms)


def test_it_says_where_else_the_value_is(lite):
    lite.terms(catalog(meter=PEOPLE, customer=f'email = "{ADA}"'))
    lite.send(use(1, "03-05", f"{ADA}-1", user=ADA), use(1, "03-05", user=BOB, invited=[ADA]))
    assert erase_ada(lite).remains == [
        "The id of 1 event holds the value. Ids stay, so that a repeat is known.",
        "The field invited of 1 event holds the value. Erase by that field too.",
        "It is also in a customer's own details or terms; in the history.",
    ]
    assert lite.erase("acme", "asked", where=f"invited={ADA}").events == 1
    assert data_of(lite)[-1] == {"user": BOB}
    assert is_sound(lite)


def test_a_short_value_takes_nothing_that_only_looks_like_it(lite):
    lite.terms(catalog(meter=BY_USER))
    lite.send(use(7, "03-05", user=7, note="x"), use(7, "03-05", user=8, note="y"))
    for user in (7, 8):
        lite.record([use(7, "03-05", user=user) | {"occurred_at": "never"}])
    done = lite.erase("acme", "ticket 7", where="user=7")
    assert data_of(lite) == [
        {"units": 7, "user": done.stand_in},
        {"note": "y", "units": 7, "user": 8},
    ]
    assert (done.rejects, lite.history()[-1].reason) == (1, "ticket 7")


def test_an_unreadable_event_stays_unreadable(lite):
    lite.terms(catalog(meter=f"{BY_USER}\ndefault = {{ units = 0 }}"))
    lite.send(use(None, "03-05", user=ADA, extra={"Units": 5}), use(1, "03-05", user="x" * 1_001))
    lite.send(use(None, "03-05", user=BOB, Units=1, max_units=9))
    before = lite.not_billed()
    lite.erase("acme", "they left")
    assert lite.not_billed() == before == [("unreadable", None, 2)]


def test_a_price_that_comes_to_name_an_erased_value_finds_later_events(lite):
    by_model = BY_USER.replace("user", "model")
    lite.terms(catalog(meter=by_model))
    lite.send(use(1, "03-05", model="large"), source="api")
    lite.erase("acme", "asked")
    price = 'price = 5, where = { model = "large" } }, { meter = "units", price = 1'
    lite.terms(catalog(price, meter=by_model), retroactive=True)
    lite.send(use(10, "03-06", model="large"))
    assert str(lite.invoice_on("04-02").total) == "51.00"


def test_an_erasure_cannot_cover_up_a_changed_event(shop):
    shop.terms(catalog(meter=BY_USER))
    shop.send(use(5, "03-05", user=ADA), use(7, "03-05", user=BOB))
    rewrite_last_segment(shop, lambda rows: [rows[0], rows[1] | {"data": '{"units":1}'}])
    with pytest.raises(Damaged, match="seq 2 to 3 are not those that were accepted"):
        erase_ada(shop)
    assert data_of(shop)[0]["user"] == ADA
    assert shop.verify().mismatches


def test_nor_a_changed_decision(shop):
    fill(shop)
    drop_guard(shop, "decisions")
    with shop.log.database.write() as tx:
        tx.execute(update(schema.decisions).filter_by(kind="event.void"), {"actor": "nobody"})
    if not shop.log.database.path:
        assert shop.verify().mismatches
    with pytest.raises(Damaged, match="is not the one that was recorded"):
        erase_ada(shop)


def test_a_change_after_an_erasure_is_found_and_the_guards_are_back(shop):
    fill(shop)
    erase_ada(shop)
    with pytest.raises(Unavailable, match="append-only"), shop.log.database.write() as tx:
        tx.execute(text("UPDATE decisions SET reason = 'x'"))
    drop_guard(shop, "decisions")
    with shop.log.database.write() as tx:
        tx.execute(update(schema.decisions).filter_by(kind="event.void"), {"reason": "x"})
    rewrite_last_segment(shop, lambda rows: [rows[0] | {"data": "{}"}, *rows[1:]])
    assert [mismatch.where.split()[0] for mismatch in shop.verify().mismatches] == [
        "decision",
        "batch",
    ]


def test_events_that_arrive_while_it_runs_are_erased_too(shop, monkeypatch):
    fill(shop)
    prepare = rewriting.Rewriting.prepare

    def and_then_more(self):
        prepare(self)
        shop.send(use(1, "03-09", user=ADA, prompt=PROMPT))

    monkeypatch.setattr(rewriting.Rewriting, "prepare", and_then_more)
    assert erase_ada(shop).events == 3
    assert places_of(ADA, shop) == set()
    assert is_sound(shop)


def test_a_reader_of_the_old_files_is_told_to_try_again(lite):
    fill(lite)
    with lite.log.database.read() as tx:
        (pinned,) = segments.pin(tx, Scope())
    erase_ada(lite)
    with pytest.raises(Unavailable, match="try again"), lite.log.database.read() as tx:
        segments.fetch(tx, pinned)


@pytest.mark.parametrize(
    "killed_in",
    [
        ("meterbook.events.store.segments", "store"),
        ("meterbook.erasure.steps", "remove_replaced_files"),
    ],
)
def test_an_erasure_that_is_killed_leaves_sound_books_and_can_be_run_again(lite, killed_in):
    fill(lite)
    command = "erase", "--customer", "acme", "--where", f"user={ADA}", "--reason", "asked"
    with start(lite, *command, prelude=killed_after(*killed_in, 1 + ("store" in killed_in))) as its:
        assert its.wait() == -9
    assert is_sound(lite)
    erase_ada(lite)
    assert places_of(ADA, lite) == set()
    assert is_sound(lite)


def test_it_reaches_the_streams_archive_and_what_the_job_archives_later(shop, tmp_path):
    folder = tmp_path / "archive"
    terms = catalog("price = 10", meter=PEOPLE, more=streaming(folder, "use"))
    stream = ModelStream(shop.at("04-02").terms(terms) and shop, folder)
    first = use(1, "03-05", user=ADA, prompt=PROMPT)
    for messages in [first, use(1, "03-05", user=BOB)], [first], [f'{{"user": "{ADA}'.encode()]:
        stream.produce(0, *messages)
        stream.settle()
    assert "batch_summaries" in places_of(ADA, shop, folder)
    done = erase_ada(shop)
    assert (done.events, done.archive_files, done.rejects) == (1, 3, 1)
    assert places_of(ADA, shop, folder) == places_of(PROMPT, shop, folder) == set()

    stream.produce(0, first, use(1, "03-09", user=ADA, prompt=PROMPT))
    for partition in range(stream.partitions):
        stream.produce(partition, use(0, "04-02", type="tick"))
    stream.settle()
    assert places_of(ADA, shop, folder) == set()
    shop.events.dismiss("seen")
    assert totals(shop.close()) == ["20.00"]
    assert is_sound(shop)
    shop.erase("acme", "they left")
    assert places_of(BOB, shop, folder) == set()
    assert is_sound(shop)


def test_the_command(cli):
    write("billing.toml", catalog(meter=BY_USER))
    cli("init --sandbox")
    cli.at("04-02")("apply billing.toml")
    cli(f"ingest {write('usage.jsonl', [use(5, '03-05', user=ADA, prompt=PROMPT)])}")
    cli("close --through 2026-04-01")
    command = f"erase --customer acme --where user={ADA} --reason asked"
    assert cli(f"{command} --dry-run").stdout.startswith("Would erase from 1 event.\n")
    said = cli(command).stdout
    assert "stay as issued: INV-000001." in said
    assert "Backups" in said
    assert ADA not in said
    assert cli.json(command)["events"] == 0
    assert PROMPT.encode() not in Path("meterbook.db").read_bytes()
    assert json.dumps(cli.json("verify")["mismatches"]) == "[]"


def test_an_email_address_goes_from_every_field_that_a_meter_reads(lite):
    seats = '[meters.seats]\nevent = "seat"\naggregation = "unique_count"\nvalue = "email"'
    lite.terms(catalog(meter=PEOPLE, more=seats))
    lite.send(use(1, "03-05", user=ADA), use(1, "03-05", type="seat", email=ADA))
    assert erase_ada(lite).events == 2
    assert places_of(ADA, lite) == set()


def test_it_says_what_it_has_left_in_children_other_spellings_and_priced_numbers(lite):
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["to"]'
    price = 'price = 1, where = { to = "447700900123" }'
    lite.terms(catalog(price, meter=meter, more='[customers.kid]\nparent = "acme"'))
    lite.send(*(use(1, "03-05", user=user, to="447700900123") for user in (ADA, ADA.title())))
    said = " ".join(erase_ada(lite).remains)
    assert ("in other letter case" in said, "Erase for each: kid." in said) == (True, True)
    assert "Some values of the field to stay" in " ".join(lite.erase("acme", "left").remains)


def test_a_copy_of_the_books_does_not_change_the_streams_archive(lite, tmp_path):
    lite.at("04-02").terms(catalog(more=streaming(folder := tmp_path / "archive", "use")))
    (stream := ModelStream(lite, folder)).produce(0, use(1, "03-05", user=ADA))
    stream.settle()
    lite.backup(tmp_path / "copy.db")
    with Shop(str(tmp_path / "copy.db")) as copy, pytest.raises(Refused, match="other books"):
        erase_ada(copy.at("04-02"))
    assert erase_ada(lite).events == 1
