import pytest

from meterbook import FileOptions, NotFound, Refused, Unavailable
from meterbook.events.store import chain
from scenario import catalog, lines, outcomes, totals, use


@pytest.fixture
def books(shop):
    shop.terms(catalog(policy="review_floor = 1000"))
    return shop.at("03-31")


def march_total(shop):
    return totals(shop.close("2026-04-01", dry_run=True))[0]


def test_the_four_outcomes(books):
    first = use(5, "03-10", "a")
    batch = [first, first, use(6, "03-10", "a"), {**first, "id": "b", "customer": " "}]
    assert books.send(*batch) == {"accepted": 1, "duplicate": 1, "conflict": 1, "rejected": 1}
    assert books.send(*batch) == {"duplicate": 2, "conflict": 1, "rejected": 1}
    assert books.send({**first, "id": "b"}) == {"accepted": 1}

    assert march_total(books) == "10.00"
    (conflict,) = books.events.conflicts()
    assert (conflict.id, conflict.row, conflict.difference) == ("a", 3, "units: 5 -> 6")
    assert [reject.reason for reject in books.events.rejected()] == ["customer: is blank"] * 2
    assert books.not_billed() == [("conflict", None, 1)]


def test_sameness_ignores_spelling(books):
    books.send(use(5, "03-10T12:00", "a", tags={"x": 1, "y": "1.50"}))
    respelled = [
        {
            "occurred_at": "2026-03-10T13:00:00+01:00",
            "data": {"tags": {"y": 1.5, "x": "1"}, "units": "5"},
        },
        {
            "occurred_at": 1773144000000,
            "units": 5.0,
            "tags": {"x": 1, "y": 1.5, "z": None},
            "note": "",
        },
        {
            "occurred_at": "1773144000",
            "data": {"units": "5e0", "tags": {"x": 1, "y": 1.5}},
            "ingested_at": "x",
        },
    ]
    repeats = [{"id": "a", "customer": "acme", "type": "use", **one} for one in respelled]
    assert outcomes(books.record(repeats, source="another")) == {"duplicate": 3}


def test_keys_belong_to_a_customer_and_a_type(books):
    long = "x" * 500
    events = [
        use(1, "03-10", "a"),
        use(1, "03-10", "a", customer="b"),
        use(1, "03-10", "a", type="b"),
    ]
    events += [use(1, "03-10", one) for one in (long + "1", long + "2", "A")]
    events += [
        use(1, "03-10", f(one))
        for one in ["0193c1f0-aaaa-7bbb-8ccc-0123456789ab"]
        for f in (str, str.upper)
    ]
    assert books.send(*events) == {"accepted": 8}
    assert books.send(*events) == {"duplicate": 8}


def test_a_repeat_claims_its_other_key(books):
    books.send(use(5, "03-10", "a", request_id="r"))
    assert books.send(use(5, "03-10", "b", request_id="r")) == {"duplicate": 1}
    assert books.send(use(5, "03-11", "b")) == {"conflict": 1}
    assert books.send(use(5, "03-10", "", request_id="r")) == {"duplicate": 1}
    assert books.send(use(2, "03-12", "", request_id="r")) == {"accepted": 1}
    assert march_total(books) == "7.00"


def test_a_voided_event_keeps_its_keys_until_a_correction_brings_it_back(books):
    event = use(5, "03-10", "a")
    books.send(event, use(1, "03-10"))
    books.events.void("acme", "use", "a", "a test")
    again = books.record([event])
    assert (again.duplicate, again.still_voided, march_total(books)) == (1, 1, "1.00")
    assert [event.standing for event in books.events.list()] == [False, True]
    with pytest.raises(Refused, match="already void"):
        books.events.void("acme", "use", "a", "again")
    with pytest.raises(NotFound, match="no event"):
        books.events.void("acme", "use", "nope", "typo")

    assert books.send(event, correct=True, reason="it was real") == {"corrected": 1}
    assert books.send(event, correct=True, reason="again") == {"duplicate": 1}
    assert march_total(books) == "6.00"


def test_a_correction_settles_its_conflict(books):
    books.send(use(5, "03-10", "a"), use(6, "03-10", "a"))
    books.send(use(6, "03-10", "a"), use(1, "03-11"), correct=True, reason="recount")
    assert (march_total(books), books.events.conflicts()) == ("7.00", [])
    assert books.send(use(6, "03-10", "a"), use(5, "03-10", "a")) == {"duplicate": 2}


def test_a_correction_that_could_replace_several_events_is_rejected(books):
    books.send(use(1, "03-10", "a"), use(2, "03-10", "b", request_id="r"))
    assert books.send(use(9, "03-10", "a", request_id="r"), correct=True, reason="?") == {
        "rejected": 1
    }
    assert "several" in books.events.rejected()[0].reason
    assert march_total(books) == "3.00"


def test_voiding_imports_restores_what_they_replaced(books):
    books.send(use(10, "03-10", "a"))
    second, third = (
        books.record([use(n, "03-10", "a")], correct=True, reason="fix") for n in (20, 30)
    )
    assert totals(books.close_on("04-02")) == ["30.00"]

    books.events.void_import(second.import_id, "wrong")
    assert books.unbilled() == []
    assert books.events.void_import(third.import_id, "wrong too").corrections_undone == 1

    assert lines(books.invoice_on("05-02"))[-1] == ("usage", "-20.00", "Mar")
    assert books.verify().mismatches == []


def test_voiding_an_import_first_shows_what_other_deliveries_carried(books):
    shared = use(10, "03-10", "shared")
    first = books.record([shared, use(1, "03-11"), use(1, "03-11", customer="b")]).import_id
    second = books.record([shared, use(100, "03-12")]).import_id

    shown = books.events.void_import(first, "wrong file", dry_run=True)

    assert (shown.voided, shown.by_customer) == (3, {"acme": 2, "b": 1})
    assert (shown.also_delivered_ids, shown.also_delivered_by) == (("shared",), (second,))
    assert march_total(books) == "111.00"
    books.events.void_import(first, "wrong file")
    assert march_total(books) == "100.00"


def test_a_dry_run_gives_the_real_counts_and_stores_nothing(books):
    books.send(use(1, "03-10", "a"))
    batch = [use(1, "03-10", "a"), use(2, "03-10", "a"), use(3, "03-10", "b", customer="new")] * 2
    for how in ({}, {"correct": True, "reason": "fix"}):
        foreseen = books.send(*batch, dry_run=True, source="s", **how)
        assert not books.sources.list().sources
        assert books.send(*batch, **how) == foreseen
    assert len(books.events.imports()) == 3


def rows(books, *pairs, **how):
    events = [{k: v for k, v in use(units, at).items() if k != "id"} for units, at in pairs]
    return books.send(*events, options=FileOptions(id_from_content=True), **how)


def test_identical_rows_without_ids_each_count_once(books):
    assert rows(books, (5, "03-10"), (5, "03-10"), (6, "03-10")) == {"accepted": 3}
    assert rows(books, (6, "03-10"), ("5.0", "03-10"), (5, "03-10"), (5, "03-10")) == {
        "duplicate": 3,
        "accepted": 1,
    }
    assert march_total(books) == "21.00"


def test_a_revised_row_without_an_id_is_a_conflict_until_it_is_a_correction(books):
    rows(books, (5, "03-10"), (1, "03-11"), (2, "03-11"))
    assert rows(books, (7, "03-10")) == {"conflict": 1}
    assert rows(books, (7, "03-10"), (9, "03-11"), correct=True, reason="revised") == {
        "corrected": 1,
        "rejected": 1,
    }
    assert rows(books, (7, "03-10")) == {"duplicate": 1}
    assert march_total(books) == "10.00"


def test_a_correction_never_replaces_a_row_that_its_own_file_still_has(books):
    rows(books, (5, "03-10"))
    assert rows(books, (7, "03-10"), (5, "03-10"), correct=True, reason="fuller") == {
        "accepted": 1,
        "duplicate": 1,
    }
    assert march_total(books) == "12.00"


def test_a_producer_cannot_set_what_the_log_adds(books):
    books.record(
        [{**use(5, "03-10"), "ingested_at": "2020-01-01T00:00:00Z", "seq": 99, "source": "x"}]
    )
    (stored,) = books.events.list()
    assert (stored.ingested_at, stored.source, stored.seq) == (books.now, None, 2)
    assert stored.data == {
        "units": 5,
        "ingested_at": "2020-01-01T00:00:00Z",
        "seq": 99,
        "source": "x",
    }


def test_a_conflict_is_open_again_once_its_correction_is_voided(books):
    books.send(use(3, "03-10", "a"), use(4, "03-10", "a"))
    correction = books.record([use(4, "03-10", "a")], correct=True, reason="recount")
    books.events.void_import(correction.import_id, "wrong")
    assert books.not_billed() == [("conflict", None, 1)]


def rows_without_ids(shop, *units, **how):
    events = [{key: one for key, one in use(n, "03-10").items() if key != "id"} for n in units]
    return shop.record(events, options=FileOptions(id_from_content=True), **how)


def test_a_row_without_an_id_conflicts_even_if_its_file_has_the_first_version_too(lite):
    rows_without_ids(lite.at("03-20"), 5)
    assert outcomes(rows_without_ids(lite, 7, 5)) == {"duplicate": 1, "conflict": 1}


def test_a_row_without_an_id_brings_back_the_voided_event_that_it_revises(lite):
    lite.at("03-20").terms(catalog())
    lite.events.void_import(rows_without_ids(lite, 5).import_id, "wrong")
    assert rows_without_ids(lite, 7, correct=True, reason="revised").corrected == 1
    assert totals(lite.close_on("04-02")) == ["7.00"]


def test_key_claimed_before_the_write(shop, monkeypatch):
    def full_disk(*_):
        raise Unavailable("disk full")

    shop.terms(catalog())
    event = use(8, "03-10")
    with monkeypatch.context() as patched:
        patched.setattr(chain, "record_batch", full_disk)
        with pytest.raises(Unavailable):
            shop.send(event)
    assert shop.send(event) == {"accepted": 1}
    assert totals(shop.close_on("04-02")) == ["8.00"]


def test_blank_id(shop):
    assert shop.send(*(use(1, "03-10", "") for _ in range(3))) == {"rejected": 3}


def test_a_new_id_on_each_retry(shop):
    shop.terms(catalog())
    for _ in range(3):
        shop.send(use(15, "03-10", request_id="r"))
    assert totals(shop.close_on("04-02")) == ["15.00"]


def test_half_stored_batch(shop):
    shop.terms(catalog())
    batch = [use(1, "03-10", "e1"), use(2, "03-10", "e2"), use(4, "03-10", "e3")]
    shop.send(batch[0])
    assert shop.send(*batch) == {"accepted": 2, "duplicate": 1}
    assert shop.send(*batch) == {"duplicate": 3}
    assert totals(shop.close_on("04-02")) == ["7.00"]


def test_a_retry_is_an_error(shop):
    shop.terms(catalog())
    batch = [use(2, "03-10", "a"), use(3, "03-10", "b")]
    shop.send(*batch)
    retry = shop.record(batch)
    assert (retry.duplicate, retry.needs_a_person) == (2, False)
    assert totals(shop.close_on("04-02")) == ["5.00"]
