"""What the books do with the archive. A model writes it; test_flink.py has the real job."""

import json
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pyarrow as pa
import pytest
from sqlalchemy import delete, select, update

from meterbook import Damaged, InvalidTerms, NotFound, Refused, Unavailable, verify_bundle
from meterbook.accounts.terms import open_periods
from meterbook.audit import reconcile
from meterbook.events import in_transit, partitions, sources
from meterbook.events.corrections import current_view
from meterbook.events.sources import LostArrivals
from meterbook.events.store import archived, batch_groups, chain, summary_store
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.events.topics import Origin
from meterbook.integrations.flink import saved_state, starting
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.batch_summaries import summarize_batch, wanted_meters
from meterbook.metering.measure import measure
from meterbook.metering.queries import SIGNED_BITS, UsageQuery
from meterbook.monitoring.lateness import arrivals
from meterbook.storage import schema
from model_stream import ModelStream, streaming
from scenario import ANY_SIZE, catalog, lines, outcomes, time, totals, use
from served import counted
from streams import progress

SUM = 'aggregation = "sum"\nvalue = "units"'


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setattr(batch_groups, "MEMBERS", 2)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "archive"


def stream_of(shop, folder, types=("use",), topic='topic = "usage"', more="", **terms):
    shop.at("04-02").terms(catalog(more=more + streaming(folder, *types, topic=topic), **terms))
    return ModelStream(shop, folder)


def close_march(shop, stream, on="04-02"):
    for partition in range(stream.partitions):
        stream.produce(partition, use(0, on, type="tick"))
    stream.settle()
    return shop.close()


@pytest.fixture
def files_read(monkeypatch):
    read, intact = [], archived.intact
    monkeypatch.setattr(archived, "intact", lambda *given: read.append(given) or intact(*given))
    return read


def test_repeats_conflicts_and_rejects_are_counted_and_kept(shop, folder):
    stream = stream_of(shop, folder)
    first = use(10, "03-10", "a")
    stream.produce(0, first, first, use(5, "03-11", "b", request_id="r"), b"{")
    stream.step()
    spelled = first | {"data": {"units": "10.0"}}
    stream.produce(1, use(99, "03-20", "a"), spelled, use(5, "03-11", "c", request_id="r"))
    stream.step()
    assert outcomes(stream.follower.counts) == {
        "accepted": 2,
        "duplicate": 3,
        "conflict": 1,
        "rejected": 1,
    }
    (conflict,), (reject,) = shop.events.conflicts(), shop.events.rejected()
    assert (conflict.file[:7], conflict.row, conflict.standing_data) == (
        "usage/1",
        0,
        {"units": 10},
    )
    assert (reject.file[:7], reject.row, reject.content) == ("usage/0", 3, "{")
    assert totals(close_march(shop, stream)) == ["15.00"]
    assert shop.reconcile().diffs == []


@pytest.mark.parametrize(
    ("meter", "quantity"),
    [
        (SUM, "21.5"),
        ('aggregation = "count"', "6"),
        ('aggregation = "avg"\nvalue = "units"', "3.583333333333"),
        ('aggregation = "max"\nvalue = "units"', "9"),
        ('aggregation = "min"\nvalue = "units"', "0.5"),
        ('aggregation = "latest"\nvalue = "units"', "2"),
        ('aggregation = "unique_count"\nvalue = "user"\ndimensions = ["size"]', "3"),
        ('aggregation = "percentile"\nvalue = "units"\npercentile = 50', "2"),
        (
            'aggregation = "sum"\nformula = "units / 3"\nwhere = { size = "large" }',
            "4.666666666667",
        ),
        (f"{SUM}\nderive = {{ big = 'units > 3' }}", "21.5"),
    ],
)
def test_each_aggregation_is_billed_from_summaries(lite, folder, files_read, meter, quantity):
    stream = stream_of(lite, folder, meter=meter)
    for events in (
        [(4, "03-10", "a", "large"), ("5e-1", "03-10T00:01", "b", "small")],
        [(9, "03-10T00:02", "a", "large"), (2, "03-31T23:59", "c", "small")],
        [(1, "03-02", "b", "large"), (5, "03-20", "a", "small"), (70, "02-28", "d", "large")],
    ):
        stream.produce(0, *(use(n, at, user=user, size=size) for n, at, user, size in events))
        stream.step()
    lite.refresh()
    (found,) = lite.usage("acme", start="2026-03-01", end="2026-04-01")
    (invoice,) = close_march(lite, stream).issued
    assert (found.meters[0].quantity, invoice.lines[0].quantity) == (Decimal(quantity),) * 2
    lite.status(), lite.unbilled()
    assert files_read == []
    assert (lite.reconcile().diffs, bool(files_read)) == ([], True)


def test_the_events_of_a_level_are_stored_one_by_one(lite, folder):
    stream = stream_of(lite, folder, meter='aggregation = "time_weighted"\nvalue = "units"')
    stream.produce(0, first := use(31, "03-01"), first, use(62, "03-17"))
    assert totals(close_march(lite, stream)) == ["46.00"]
    with lite.log.database.read() as tx:
        assert (chain.head_of(tx).archived, chain.head_of(tx).events) == (None, 4)


def test_a_level_that_is_added_later_is_measured_from_the_archive(lite, folder):
    stream = stream_of(lite, folder)
    stream.produce(0, use(31, "03-01"))
    stream.step()
    level = 'aggregation = "time_weighted"\nvalue = "units"'
    lite.terms(catalog(meter=level, more=streaming(folder, "use")), retroactive=True, reason="why")
    stream.produce(0, use(62, "03-17"))
    assert totals(close_march(lite, stream)) == ["46.00"]


def test_a_boundary_inside_a_summary_is_settled_from_the_archive(lite, folder):
    stream = stream_of(
        lite,
        folder,
        more='[plans.pro]\ncurrency = "USD"\nprices = [{ meter = "units", price = 10 }]\n',
    )
    stream.produce(0, use(1, "03-15T10:01:29"), use(2, "03-15T10:01:30"), use(4, "03-20"))
    stream.step()
    lite.at("03-15").subscriptions.change("acme", plan="pro", at="2026-03-15T10:01:30Z")
    assert totals(close_march(lite.at("04-02"), stream)) == ["61.00"]


def test_a_changed_meter_is_right_at_once_and_quick_once_filled(lite, folder, files_read):
    stream = stream_of(lite, folder)
    for units in (1, 2, 3, 4, 0):
        stream.produce(0, use(units, "03-10", extra=int(units == 1)))
        stream.step()
    changed = catalog(
        meter='aggregation = "sum"\nformula = "units + extra"', more=streaming(folder, "use")
    )
    lite.terms(changed, retroactive=True, reason="extras count too")
    assert (totals(lite.preview())[0], bool(files_read)) == ("11.00", True)
    stream.produce(0, use(100, "03-10", extra=2))
    stream.step()
    while stream.follower.tidy():
        pass
    files_read.clear()
    assert (totals(close_march(lite, stream)), files_read) == (["113.00"], [])


def test_late_usage_is_adjusted_bounded_and_proved(shop, folder, tmp_path):
    stream = stream_of(shop, folder, policy=f"max_age_periods = 1\n{ANY_SIZE}")
    stream.produce(0, use(100, "03-10", "a"), use(7, "03-10", "wrong"), use(3, "03-10", "b"))
    (march,) = close_march(shop, stream).issued
    stream.produce(1, use(4, "03-30", "late"))
    stream.step()
    shop.events.void("acme", "use", "wrong", "a test")
    assert shop.send(use(5, "03-10", "b"), correct=True, reason="recount") == {"corrected": 1}
    (april,) = close_march(shop.at("05-02"), stream, "05-02").issued
    stream.produce(1, use(50, "03-30"), use(7, "03-10", "wrong"))
    stream.step()
    assert (str(march.total), lines(april)) == ("110.00", [("usage", "-1.00", "Mar")])
    assert [entry for entry in shop.not_billed() if entry[1]] == [("too_old", "50.00", 1)]
    (traced,) = shop.trace("late")
    assert (traced.event.source, traced.event.ingested_at) == ("usage/1", time("04-02"))
    bundle = shop.evidence(march.number, tmp_path / "bundle.zip")
    assert (verify_bundle(bundle.file).mismatches, shop.reconcile().diffs) == ([], [])


def test_an_hour_of_a_partition_can_be_voided(lite, folder):
    stream = stream_of(lite, folder)
    stream.produce(0, use(1, "03-10"))
    stream.produce(1, use(20, "03-10"), use(300, "03-10"))
    stream.step()
    (record,) = (its for its in lite.events.imports() if its.source == "usage/1")
    assert lite.events.void_import(record.id, "a load test").voided == 2
    assert totals(close_march(lite, stream)) == ["1.00"]


def test_a_type_is_moved_over_and_back_with_no_repeat_billed(shop, folder):
    shop.terms(catalog())
    shop.send(old := use(1, "03-10", "old"), older := use(20, "03-10", "older", request_id="r"))
    stream = stream_of(shop, folder)
    stream.produce(0, old, use(9, "03-12", "old"), new := use(300, "03-11", "new"))
    stream.settle()
    assert progress(shop).known["use"] > 0
    stream.produce(0, older | {"id": "other"}, older)
    stream.step()
    assert shop.send(new, use(9, "03-20", "new")) == {"duplicate": 1, "conflict": 1}
    stream.produce(0, newer := use(4_000, "03-11", "newer"))
    stream.step()
    shop.terms(catalog(more=streaming(folder)))
    stream.produce(0, newer, use(50_000, "03-11"))
    stream.settle()
    shop.compact()
    folder.rename(folder.with_name("away"))  # a repeat is now found without the archive
    assert shop.send(newer) == {"duplicate": 1}
    folder.with_name("away").rename(folder)
    shop.terms(catalog(policy=ANY_SIZE, more=streaming(folder)), retroactive=True, reason="large")
    assert totals(close_march(shop, stream)) == ["54321.00"]


@pytest.mark.parametrize(
    "alias", ["b", str(UUID(int=1)), "too long to be read from its key " * 2 + "!"]
)
def test_an_id_that_was_only_an_alias_is_not_billed_after_a_move(shop, folder, alias):
    shop.terms(catalog())
    retried = (use(20, "03-10", event_id, request_id="r") for event_id in ("a", alias))
    assert shop.send(*retried) == {"accepted": 1, "duplicate": 1}
    stream = stream_of(shop, folder)
    stream.settle()
    assert progress(shop).known["use"] > 0
    stream.produce(0, use(20, "03-10", alias), use(1, "03-10"))
    stream.step()
    assert outcomes(stream.follower.counts) == {"accepted": 1, "duplicate": 1}
    assert totals(close_march(shop, stream)) == ["21.00"]


@pytest.mark.parametrize(
    ("in_file", "later", "outcome"),
    [
        (("b", "r"), use(20, "03-10", "b"), "duplicate"),
        (("b", "r"), use(300, "03-11", "b"), "conflict"),
        (("a", "other"), use(20, "03-10", "c", request_id="other"), "duplicate"),
    ],
)
def test_a_files_alias_of_an_archived_event_is_not_billed(lite, folder, in_file, later, outcome):
    stream = stream_of(lite, folder)
    stream.produce(0, use(20, "03-10", "a", request_id="r"))
    stream.settle()
    event_id, request_id = in_file
    assert lite.send(use(20, "03-10", event_id, request_id=request_id)) == {"duplicate": 1}
    stream.settle()
    stream.produce(0, later)
    stream.step()
    assert outcomes(stream.follower.counts) == {"accepted": 1, outcome: 1}
    assert totals(close_march(lite, stream)) == ["20.00"]


def test_a_file_that_overtakes_a_commit_is_not_billed_again(lite, folder, monkeypatch):
    stream = stream_of(lite, folder)
    stream.produce(0, event := use(10, "03-10"), use(1, "03-10"), b"{")
    racing = [lambda: lite.send(event)]
    stream.follower._decode = lambda messages: (racing and racing.pop()(), list(messages))[1]
    assert (totals(close_march(lite, stream)), racing) == (["11.00"], [])


def test_an_external_id_and_the_customers_own_name_the_same_event(lite, folder):
    stream = stream_of(lite, folder, customer='external_ids = ["cus_1"]')
    stream.produce(0, use(1, "03-10", "a", "cus_1"), use(20, "03-10", "b"))
    for partition in (0, 1):
        stream.produce(partition, use(0, "04-02", type="tick"))
    stream.step()
    assert lite.close().waiting_for == ["(in transit)"]
    stream.produce(
        1, use(1, "03-10", "a"), use(20, "03-10", "b", "cus_1"), use(1, "03-10", "a", "cus_1")
    )
    stream.settle()
    assert (totals(lite.close()), lite.reconcile().diffs) == (["21.00"], [])


def test_a_message_that_the_job_cannot_read_goes_round_and_holds_the_close(lite, folder):
    stream = stream_of(lite, folder)
    odd = json.dumps(use(7, "03-10", "a") | {"occurred_at": "10 Mar 2026 00:00 UTC"}).encode()
    stream.produce(0, odd, None, use(0, "04-02", type="tick"))
    stream.produce(1, use(0, "04-02", type="tick"))
    stream.step()
    assert lite.close().waiting_for == ["(in transit)"]
    stream.produce(1, use(7, "03-10", "a"))
    stream.step()
    assert (totals(lite.close()), lite.events.rejected()) == (["7.00"], [])


def test_a_partition_of_rejects_holds_the_close(lite, folder):
    stream = stream_of(lite, folder)
    stream.produce(0, use(1, "03-10"), *[b"{"] * 10)
    assert close_march(lite, stream).waiting_for == ["usage/0"]
    lite.events.dismiss("sent again", unseen=True)
    assert totals(lite.close()) == ["1.00"]


def lose_and_accept(shop, topic):
    with shop.log.database.read() as tx:
        partition = partitions.of_topic(tx, topic)[0]
    partitions.record_loss(shop.log, partition, 0)
    shop.kafka.accept_loss(partition.name, "an unclean election")


def restored(shop, stream, monkeypatch, latest):
    """The state that a job would start from."""
    monkeypatch.setattr(saved_state, "latest", lambda _: latest)
    return starting.record_start(shop.log, stream._streaming, None, latest)[1]


def test_an_accepted_loss_is_read_again_whatever_the_old_job_goes_on_to(lite, folder, monkeypatch):
    stream = stream_of(lite, folder)
    stream.produce(0, kept := use(1, "03-10"), use(20, "03-10"))
    stream.step()
    lose_and_accept(lite, "usage")
    # Another message now has offset 1, and the old job goes on from offset 2.
    now_held = [kept, use(300, "03-10"), use(4_000, "03-10"), use(0, "04-02", type="tick")]
    stream.produce(0, *now_held[2:])
    stream.produce(1, use(0, "04-02", type="tick"))
    stream.step()
    assert lite.close().waiting_for == ["usage/0"]

    assert restored(lite, stream, monkeypatch, "old") is None
    with lite.log.database.read() as tx:
        stream._ends["usage", 0] = offset = partitions.of_topic(tx, "usage")[0].next
    stream.produce(0, *now_held[offset:])
    stream.step()
    assert totals(lite.close()) == ["4321.00"]


def test_the_state_from_before_an_accepted_loss_is_never_restored(lite, folder, monkeypatch):
    stream = stream_of(lite, folder)
    partitions.declare(lite.log, "other", Origin("other"), {0: 0})
    lose_and_accept(lite, "other")
    assert restored(lite, stream, monkeypatch, "old") == "old"
    lose_and_accept(lite, "usage")
    # The first rebuild is killed before its first checkpoint.
    starts = [restored(lite, stream, monkeypatch, latest) for latest in ("old", "old", "new")]
    assert starts == [None, None, "new"]


def test_a_heartbeat_waits_for_what_the_server_passed_on(site, relayed):
    shop, stream = site.shop, relayed
    answer = site.ingest.post(
        "/v1/events", json=[use(10, "03-10"), use(1, "03-10", type="other"), {}]
    )
    assert counted(answer) == {"accepted": 2, "rejected": 1}
    site.ingest.post("/v1/heartbeats").raise_for_status()
    assert (shop.status().events, shop.close().waiting_for) == (1, ["(in transit)"])
    stream.checkpoint()
    for _ in range(3):  # a steady flow does not keep the heartbeat waiting
        site.send(use(5, "04-01T12:00"))
    stream.follower.take()
    assert totals(shop.close()) == ["10.00"]
    stream.settle()
    assert [(its.source, its.type) for its in shop.events.list()][:2] == [
        ("api", "other"),
        ("api", "use"),
    ]
    assert shop.reconcile().diffs == []


@pytest.fixture
def relayed(site, folder):
    """The stream of a server whose producers send it everything."""
    stream = site.service.committer._relay = stream_of(site.shop, folder, topic="")
    site.at("04-02")
    return stream


@pytest.mark.parametrize("types", [("use", "other"), ("other", "use")])
def test_an_id_of_orbs_holds_between_a_streamed_type_and_another(site, relayed, types):
    for kind in types:
        event = {"event_name": kind, "idempotency_key": "o", "external_customer_id": "acme"}
        event |= {"timestamp": "2026-03-10T00:00:00Z", "properties": {"units": 10}}
        site.ingest.post("/compat/orb/v1/ingest", json={"events": [event]}).raise_for_status()
        relayed.settle()
    assert [event.type for event in site.shop.events.list()] == [types[0]]


def test_a_void_waits_for_an_event_that_is_in_transit(site, relayed, monkeypatch):
    shop = site.shop
    site.send(use(10, "03-10", "a"), use(1, "03-10"))
    assert shop.status().stream.lag == 2
    with pytest.raises(Refused, match="while events are on their way"):
        shop.terms(catalog())
    monkeypatch.setattr(in_transit, "LONGEST_WAIT_SECONDS", 0)
    with pytest.raises(Unavailable, match="on its way"):
        shop.cancel_event("api", "use", "a")
    monkeypatch.setattr(
        in_transit, "time", SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: relayed.step())
    )
    shop.events.void("acme", "use", "a", "a test")
    assert totals(shop.preview())[0] == "1.00"
    with pytest.raises(NotFound):
        shop.cancel_event("api", "use", "b")


def test_limits_follow_the_stream_and_an_event_ends_its_reservation(lite, folder, files_read):
    stream = stream_of(lite.at("03-20"), folder, customer="spend_limit = 10")
    lite.at("03-20")
    assert lite.checks.check("acme", reserve="4", request_id="r").remaining == 6
    stream.produce(0, use(3, "03-20", request_id="r"))
    stream.step()
    assert lite.checks.check("acme").remaining == 7
    stream.produce(0, use(7, "03-20"))
    stream.step()
    assert (lite.checks.check("acme").allowed, files_read) == (False, [])


def test_an_alert_sees_a_streamed_source_grow_late_and_then_quiet(lite, folder, files_read):
    stream = stream_of(lite.at("03-01"), folder)
    for day in range(10, 18):
        lite.at(f"03-{day}T12:00")
        stream.produce(0, *(use(1, f"03-{day}T{11 if day < 17 else 1:02}:59") for _ in range(600)))
        stream.step()
    assert {alert.kind for alert in lite.alerts()} == {"source_shift", "customer_shift"}
    (drop,) = (alert for alert in lite.at("03-19").alerts() if alert.kind == "volume_drop")
    assert ("0 events in a day, against 600" in drop.message, files_read) == (True, [])
    assert lite.lateness().by_source[0].max_seconds == 10 * 3_600 + 60


def test_the_lateness_of_a_large_stream_is_sampled(lite, folder, monkeypatch, files_read):
    monkeypatch.setattr(arrivals, "MOST_EXACT", 1_000)
    monkeypatch.setattr(arrivals, "_SAMPLED", 200)
    stream = stream_of(lite, folder)
    for count, at in (1_800, "04-01T23:59"), (200, "04-01T12:00"):
        stream.produce(0, *(use(1, at) for _ in range(count)))
        stream.step()
    report = lite.lateness()
    assert (report.one_in, report.events, report.p50_seconds, report.p95_seconds) == (
        10,
        200,
        60,
        43_200,
    )
    assert files_read == []
    assert lite.lateness(customer="acme").events == 2_000


def test_the_daily_reconciliation_of_a_large_stream_proves_a_sample(lite, folder, monkeypatch):
    monkeypatch.setattr(reconcile, "MOST_READ_DAILY", 0)
    stream = stream_of(lite, folder)
    stream.produce(0, use(10, "03-10"))
    close_march(lite, stream)
    assert reconcile.reconcile(lite.log, None, scheduled=True).diffs == []
    (batch,) = current_view(lite.log).archived(Scope())
    wrong = pa.table(
        {
            "seq": [0],
            "customer": ["acme"],
            "type": ["use"],
            "occurred_at": [batch.first_at],
            "data": ['{"units":9}'],
        }
    )
    with lite.log.database.write() as tx:
        summaries = summarize_batch([wrong], wanted_meters(tx, lite.now))
        summary_store.save(tx, batch, summaries, kept=["outline"])
    found = reconcile.reconcile(lite.log, None, scheduled=True).diffs
    assert f"units of acme, in seq {batch.first_seq} to {batch.last_seq}" in [
        its.where for its in found
    ]
    assert lite.verify().mismatches == []


def test_restored_books_do_not_take_the_jobs_word_for_a_duplicate(lite, folder):
    stream = stream_of(lite, folder)
    stream.produce(0, event := use(10, "03-10"))
    stream._identified(stream._waiting.pop())  # the job knows of it, and the books no longer do
    with lite.log.database.write() as tx:
        sources.hold_for(tx, [LostArrivals(time("03-10"), time("03-11"))], lite.now)
    stream.produce(0, event)
    stream.step()
    assert totals(lite.preview())[0] == "10.00"


@pytest.mark.parametrize(
    "change", [lambda path: path.unlink(), lambda path: path.write_bytes(b"x")]
)
def test_a_damaged_archive_is_found_and_never_a_smaller_bill(lite, folder, change):
    stream = stream_of(lite, folder)
    stream.produce(0, use(10, "03-10"))
    stream.step()
    (path,) = folder.glob("*.parquet")
    close_march(lite, stream)
    change(path)
    assert any(path.name in found.problem for found in lite.verify().mismatches)
    with pytest.raises(Damaged, match=path.name):
        lite.events.list()


def test_a_damaged_summary_is_passed_over(lite, folder):
    stream = stream_of(lite, folder)
    stream.produce(0, use(10, "03-10"))
    stream.step()
    table = schema.batch_summaries
    with lite.log.database.write() as tx:
        tx.execute(update(table).where(table.c.name != "outline"), {"body": b"x"})
    assert totals(close_march(lite, stream)) == ["10.00"]
    with lite.log.database.write() as tx:
        tx.execute(delete(schema.archived_batches))
    with pytest.raises(Damaged, match="accepted 3 events but holds 2"):
        lite.usage("acme")


def test_a_commit_of_another_job_is_refused(lite, folder):
    stream = stream_of(lite, folder)
    stream.produce(0, use(10, "03-10"))
    stream.step()
    stream._commit["id"] = "of a fork"
    stream.produce(0, use(1, "04-02"))
    with pytest.raises(Damaged, match=r"commit 2 .* does not follow"):
        stream.step()


@pytest.mark.parametrize("head", [5, SIGNED_BITS - 2, 3 * SIGNED_BITS])
def test_summaries_give_the_same_measurement_as_their_events(lite, folder, head):
    stream = stream_of(lite, folder)
    with lite.log.database.write() as tx:
        tx.execute(update(schema.head), {"seq": head})
    for _ in range(7):  # a group of groups, a group and a batch
        stream.produce(0, *(use(units, "03-10") for units in (1, "many", 2, 3, None)))
        stream.step()
    snapshot = Snapshot.take(lite.log)
    (account,) = snapshot.accounts().values()
    periods = open_periods(snapshot.catalog, account.customer, account.subscriptions[0], lite.now)
    query, view = UsageQuery.of(next(periods)), current_view(lite.log)
    quick, raw = (
        measure(its, [query])[0] for its in (view, View(view.database, view.cut, raw=True))
    )
    usages = [
        (its.tallies, its.unreadable, its.first_unreadable)
        for its in (quick.usage["units"], raw.usage["units"])
    ]
    assert (quick.signature, quick.events, usages[0]) == (raw.signature, raw.events, usages[1])
    assert (usages[0][1], [its.level for its in view.covering(Scope())]) == (14, [2, 1, 0])


@pytest.mark.parametrize("table", [schema.batch_groups, schema.archived_batches])
def test_a_missing_group_is_passed_over_and_a_missing_batch_is_an_error(lite, folder, table):
    stream = stream_of(lite, folder)
    for power in range(7):
        stream.produce(0, use(2**power, "03-10"))
        stream.step()
    with lite.log.database.write() as tx:
        seqs = tx.scalars(select(schema.archived_batches.c.last_seq).order_by("last_seq")).all()
        tx.execute(delete(table).where(table.c.last_seq == seqs[3]))
    assert totals(lite.preview())[0] == "127.00"
    if table is schema.archived_batches:
        with pytest.raises(Damaged, match=r"the archived batch after seq .* is missing"):
            lite.events.list()
        assert lite.verify().mismatches


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (streaming("archive", "use"), "streaming.archive: must be an absolute path"),
        (streaming("/a", "uses"), "no meter reads events of type 'uses'; did you mean 'use'"),
        (streaming("/a", "use", topic='keep_keys = "1h"'), "keep_keys: must be at least"),
        (streaming("/a", "use", topic='source = "s"'), "there is no topic"),
    ],
)
def test_a_mistake_in_the_table_is_named(lite, table, problem):
    with pytest.raises(InvalidTerms, match=problem):
        lite.terms(catalog(more=table))


def test_a_topic_holds_the_close_before_the_job_first_runs(lite, folder, cli):
    lite.terms(catalog(more=streaming(folder, "use")))
    assert lite.close_on("04-02").waiting_for == ["usage"]
    assert "The stream has never run" in cli.at("04-02")(f"status --books {lite.location}").stdout
