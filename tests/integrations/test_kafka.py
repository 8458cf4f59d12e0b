import json
import os
from functools import partial
from itertools import count, pairwise
from textwrap import dedent

import pytest
from msgspec.structs import replace
from sqlalchemy import select, update

import brokers
from brokers import IDLE, consuming, offsets, streaming
from kafka_broker import KafkaBroker
from meterbook import Refused, Unavailable
from meterbook.core.runtime.worker import Worker
from meterbook.events import partitions
from meterbook.events.topics import Origin
from meterbook.ingest.deliveries import from_brokers
from meterbook.ingest.deliveries.from_brokers import Consumed, OffsetRange
from meterbook.storage import schema
from scenario import catalog, long, outcomes, start, time, totals, use, write
from served import eventually


@pytest.fixture(scope="module")
def apache(tmp_path_factory):
    with KafkaBroker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(params=["mock", streaming("apache")])
def kafka(request):
    if request.param == "mock":
        return brokers.Kafka()
    return brokers.Kafka(address=brokers.OWN or request.getfixturevalue("apache").address)


def commit(shop, offset_ranges, tally=None):
    batch = from_brokers.validated(offset_ranges, shop.now)
    return from_brokers.commit(shop.log, "usage", batch, Consumed() if tally is None else tally)


def test_one_partition_that_is_behind_holds_the_close(lite, kafka):
    lite.terms(catalog(more="[sources.usage]"))
    assert lite.at("04-02").close().waiting_for == ["usage"]
    for partition in range(3):
        kafka.send(partition, use(10, "03-10"), use(1, "04-01T07:00"))
    kafka.send(3, use(5, "03-20"))
    with consuming(lite, kafka):
        eventually(lambda: offsets(lite) == [2, 2, 2, 1])
        held = lite.close()
        assert (held.issued, held.waiting_for) == ([], ["usage/3"])
        (advice,) = eventually(lambda: lite.status().advice)
        assert "set idle_after under [sources.usage]" in advice
        kafka.send(3, use(7, "03-31"), use(1, "04-01T07:00"))
        assert eventually(lambda: totals(lite.close())) == ["42.00"]
    assert kafka.committed() == [2, 2, 2, 3]
    assert lite.reconcile().diffs == []


def test_a_partition_is_idle_only_while_a_live_consumer_is_at_its_end(lite, kafka):
    lite.terms(catalog(more='[sources.usage]\nidle_after = "1h"\nposition = "partitions"'))
    assert lite.at("03-20").sources.list().watermark is None
    kafka.send(0, use(10, "03-10"))
    with consuming(lite, kafka):
        eventually(lambda: offsets(lite) == [1, 0, 0, 0])
        lite.at("03-25")
        eventually(lambda: lite.sources.list().watermark == time("03-24T23:00"))
    assert lite.at("04-05").close().waiting_for == [f"usage/{n}" for n in range(4)]


@pytest.mark.parametrize(
    ("shop", "kafka"),
    [("postgresql", "mock"), long("sqlite", "mock"), streaming("postgresql", "apache")],
    indirect=True,
)
def test_two_consumers_and_one_is_killed_in_mid_batch(shop, kafka, tmp_path):
    shop.at("04-02").terms(catalog())
    events = [use(n, "03-10") for n in range(1, 2_001)]
    dies = dedent(f"""
        import itertools, os
        from meterbook.integrations.kafka.subscription import KafkaSubscription
        from meterbook.ingest.deliveries import from_brokers
        assigned, take, turns = KafkaSubscription._assigned, from_brokers._take, itertools.count()

        def joining(*given):
            assigned(*given)
            os.makedirs({str(joined := tmp_path / "joined")!r}, exist_ok=True)

        def dying(*given):  # with a batch's events and offset stored, and not yet committed
            if (counts := take(*given)).accepted and next(turns) == 2:
                os.kill(os.getpid(), 9)
            return counts

        KafkaSubscription._assigned, from_brokers._take = joining, dying
    """)
    command = ["consume", *kafka.arguments(tmp_path), "--batch", "50", "--json"]
    with start(shop, *command, prelude=dies) as doomed, start(shop, *command) as survivor:
        try:
            eventually(lambda: joined.exists() and kafka.committed() == [0] * 4)
            # Half are on two partitions. The rest are on one, so neither can be left only repeats.
            for partition in range(4):
                eighths = partition, (partition + 2) % 4, partition + 4
                own = (event for n, event in enumerate(events) if n % 8 in eighths)
                kafka.send(partition, *own, use(0, "04-01T07:00"))
            assert doomed.wait(90) == -9
            eventually(lambda: offsets(shop) == [751] * 4)
        finally:
            doomed.kill()
            survivor.terminate()
        assert 0 < json.load(survivor.stdout)["accepted"] < 2_004
    assert totals(shop.close()) == ["2001000.00"]
    counts = [record.counts for record in shop.events.imports()]
    assert (sum(it.accepted for it in counts), sum(it.duplicate for it in counts)) == (2_004, 1_000)


class Message:
    def __init__(self, offset, event):
        self.offset, self.value = lambda: offset, lambda: json.dumps(event).encode()
        self.headers = list


def test_one_batch_keeps_each_partitions_events_and_rejects_apart(lite):
    partitions.declare(lite.at("04-02").log, "usage", Origin("here"), {0: 5, 1: 0, 2: 70})
    bad = use(1, "03-10", "")
    offset_ranges = [
        OffsetRange(0, 5, 9, [Message(5, use(1, "03-01")), Message(8, bad)]),
        OffsetRange(1, 0, 3),
        OffsetRange(2, 70, 73, [Message(70, bad), Message(71, use(1, "03-20")), Message(72, [])]),
    ]
    commit(lite, offset_ranges)
    rejected = [(reject.file.partition(",")[0], reject.row) for reject in lite.events.rejected()]
    assert sorted(rejected) == [("usage/0", 8), ("usage/2", 70), ("usage/2", 72)]
    positions = [source.position for source in lite.sources.list().sources]
    assert positions == [time("03-01"), None, time("03-20")]


def test_a_stale_consumer_stores_nothing_and_offsets_may_have_gaps(shop):
    partitions.declare(shop.at("04-02").log, "usage", Origin("here"), {0: 7, 1: 0})
    first = OffsetRange(0, 7, 12, [Message(9, use(1, "03-10"))])
    assert commit(shop, [first], tally := Consumed()) == set()
    stale = OffsetRange(0, 7, 20, [Message(19, use(2, "04-01"))])
    other = OffsetRange(1, 0, 1, [Message(0, use(4, "03-10"))])
    assert commit(shop, [stale, other], tally) == {0}
    assert (tally.accepted, offsets(shop)) == (2, [12, 1])
    assert shop.sources.list().watermark == time("03-10")
    partitions.declare(shop.log, "usage", Origin("here"), {2: 30})
    assert (offsets(shop), shop.sources.list().watermark) == ([12, 1, 0], None)
    with pytest.raises(Refused, match="those of here, not of there"):
        partitions.declare(shop.log, "usage", Origin("there"), {})


def test_bad_messages_are_kept_and_a_replay_adds_nothing_twice(lite, kafka, cli, tmp_path):
    lite.at("04-02").terms(catalog())
    kafka.send(2, use(1, "03-10"), b"\xff\xfe", b"", b"{", [1], {"id": "x"}, use(2, "03-10"))
    said = {"specversion": "1.0", "id": "c", "source": "s", "type": "use", "subject": "acme"}
    headers = {f"ce_{name}": value for name, value in said.items()}
    kafka.send(2, {"units": 4}, headers=headers | {"ce_time": "2026-03-10T00:00:00Z"})
    command = f"consume {' '.join(kafka.arguments(tmp_path))} --books {lite.location}"
    result = cli.at("04-02").json(f"{command} --until-end", 1)
    assert (result["accepted"], result["rejected"]) == (3, 5)
    assert [(reject.file[:7], reject.row, reject.content) for reject in lite.events.rejected()][
        :3
    ] == [
        ("usage/2", 1, "\\xff\\xfe"),
        ("usage/2", 2, "(no value)"),
        ("usage/2", 3, "{"),
    ]
    kafka.send(2, use(8, "03-11"))
    staged = lite.kafka.replay(kafka.topic, offset=6, only=[2], backfill="again")
    assert (staged.staged, offsets(lite)[2]) == (3, 8)
    assert outcomes(lite.backfills.show("again").counts) == {"accepted": 1, "duplicate": 2}
    assert outcomes(lite.kafka.replay(kafka.topic, offset=6)) == {"accepted": 1, "duplicate": 2}
    assert (totals(lite.preview())[0], offsets(lite)[2]) == ("15.00", 8)


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_an_outage_of_the_books_loses_nothing(lite, kafka, monkeypatch, strategy):
    kafka.topic = replace(kafka.topic, settings={"partition.assignment.strategy": strategy})
    lite.at("04-02").terms(catalog())
    store, failures = from_brokers.commit, [Unavailable("the books are down")]

    def failing(*given):
        if failures and any(one.messages for one, _ in given[2]):
            raise failures.pop()
        return store(*given)

    monkeypatch.setattr(from_brokers, "commit", failing)
    kafka.send(0, *(use(2**n, "03-10") for n in range(6)))
    with consuming(lite, kafka, batch=2) as warnings:  # so one is read after that which fails
        eventually(lambda: offsets(lite) == [6, 0, 0, 0])
    assert (warnings, totals(lite.preview())[0]) == (["the books are down; trying again"], "63.00")


@pytest.mark.parametrize("kafka", [long("mock"), streaming("apache")], indirect=True)
def test_a_backlog_loses_nothing_when_the_process_that_reads_it_dies(lite, kafka, monkeypatch):
    lite.at("04-02").terms(catalog())
    call, turns = Worker.call, count()
    monkeypatch.setattr("meterbook.integrations.brokers.consuming.CORES", 2)
    monkeypatch.setattr(
        Worker,
        "call",
        lambda it, work: call(it, partial(os._exit, 1) if next(turns) == 1 else work),
    )
    kafka.send(0, *(b"{" if n == 2_000 else use(n, "03-10") for n in range(3_000)))
    with consuming(lite, kafka, batch=500) as warnings:
        eventually(lambda: offsets(lite) == [3_000, 0, 0, 0])
    assert warnings == ["a helper process died; it may have run out of memory; trying again"]
    assert [reject.row for reject in lite.events.rejected()] == [2_000]
    assert (totals(lite.preview())[0], next(turns) > 2) == ("4496500.00", True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "absent"}, "the topic 'absent'"),
        ({"settings": {"auto.offset.reset": "latest"}}, "it must be error"),
        ({"settings": {"sasl.mechanizm": "PLAIN"}}, "No such configuration property"),
    ],
)
def test_a_mistake_is_refused(lite, kafka, change, cause):
    with pytest.raises(Refused, match=cause):
        lite.kafka.consume(replace(kafka.topic, **change), until_end=True)


def test_a_partition_that_was_made_anew_stays_stopped(lite):
    partitions.declare(lite.at("04-02").log, "usage", Origin("here"), {0: 10})
    assert not partitions.check_kept(lite.log, "usage", 0, range(5))
    assert not partitions.check_kept(lite.log, "usage", 0, range(12))
    grown = OffsetRange(0, 10, 12, [Message(11, use(1, "03-10"))])
    assert commit(lite, [grown]) == {0}
    assert lite.kafka.accept_loss("usage/0", "made anew").next == 0


def test_a_slip_in_the_settings_shows_no_secret(cli):
    write("kafka.properties", "sasl.password: hunter2==")
    refusal = cli("consume --brokers 127.0.0.1:1 --topic t --settings kafka.properties", 2).stderr
    assert refusal == "error: kafka.properties, line 1: is not KEY=VALUE\n"


def test_a_topic_is_known_by_its_id_once_the_brokers_have_given_one(lite):
    for topic_id in (None, "first", None, "first"):
        partitions.declare(lite.log, "usage", Origin("here", topic_id), {0: 0})
    with pytest.raises(Refused, match="deleted and made again"):
        partitions.declare(lite.log, "usage", Origin("here", "second"), {0: 0})


def test_a_tombstone_is_no_fault_and_a_cloud_event_needs_no_value(lite, kafka):
    lite.at("04-02").terms(catalog(meter='aggregation = "count"'))
    kafka.send(0, None, use(1, "03-10"), None, key="acme")
    kafka.send(1, None, key="acme")
    said = {"specversion": "1.0", "id": "c", "source": "s", "type": "use", "subject": "acme"}
    headers = {f"ce_{name}": value for name, value in said.items()}
    kafka.send(2, None, headers=headers | {"ce_time": "2026-03-10T00:00:00Z"})
    result = lite.kafka.consume(kafka.topic, until_end=True)
    assert (outcomes(result), result.needs_a_person) == ({"accepted": 2}, False)
    assert (totals(lite.preview())[0], offsets(lite)) == ("2.00", [3, 1, 1, 0])
    assert outcomes(lite.kafka.replay(kafka.topic, offset=0)) == {"duplicate": 2}


def test_a_partition_whose_messages_are_all_rejected_is_not_idle(lite, kafka):
    lite.at("03-20").terms(catalog(more=IDLE))
    kafka.send(0, b"{", use(5, "03-10"))
    kafka.send(1, use(1, "03-10"), {"units": 7}, {"units": 30})
    with consuming(lite, kafka):
        eventually(lambda: offsets(lite) == [2, 3, 0, 0])
        lite.at("04-05")
        eventually(lambda: lite.close().waiting_for == ["usage/1"])
        (advice,) = lite.status().advice
        assert advice.startswith("usage/1 holds the close: its last 2 messages were rejected.")
        assert "`meterbook events dismiss --reason TEXT`" in advice
        lite.record([use(7, "03-10"), use(30, "03-10")], source="by-hand")
        lite.sources.retire("by-hand")
        lite.events.dismiss("sent again")
        assert eventually(lambda: totals(lite.close())) == ["43.00"]


def test_a_long_run_of_rejects_holds_the_close_even_once_events_come_again(lite):
    lite.at("04-02").terms(catalog())
    partitions.declare(lite.log, "usage", Origin("here"), {0: 0})
    sent = [*[{}] * 9, use(1, "03-05"), *[{}] * 10, use(2, "03-20"), use(0, "04-01T07:00")]
    for start_at, stop in pairwise([0, 14, 21, 22]):
        messages = [Message(offset, sent[offset]) for offset in range(start_at, stop)]
        commit(lite, [OffsetRange(0, start_at, stop, messages)])
    assert (lite.close().waiting_for, lite.sources.list().watermark) == (["usage/0"], time("03-05"))
    (alert,) = (alert for alert in lite.alerts() if alert.kind == "messages_rejected")
    assert "10 were rejected" in alert.message
    from_brokers.replay(
        lite.log, "usage", OffsetRange(0, 0, 1, [Message(0, use(40, "03-10"))]), None, Consumed()
    )
    lite.events.dismiss("replayed")
    assert totals(lite.close()) == ["43.00"]


def test_a_partition_as_the_first_release_stored_it_is_read_on(lite, kafka):
    lite.at("04-02").terms(catalog())
    kafka.send(0, use(1, "03-10"))
    lite.kafka.consume(kafka.topic, until_end=True)
    with lite.log.database.write() as tx:
        for name, body in tx.execute(select(schema.sources)).all():
            source = json.loads(body)
            for added in ("last", "rejected", "withheld"):
                del source["partition"][added]
            tx.execute(update(schema.sources).filter_by(name=name), {"body": json.dumps(source)})
    kafka.send(0, use(2, "03-10"))
    assert outcomes(lite.kafka.consume(kafka.topic, until_end=True)) == {"accepted": 1}
