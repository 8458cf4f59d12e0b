"""The same events on Flink and on the embedded engine."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from random import Random
from threading import Event

import pytest

import brokers
import flink_cluster
from meterbook import Damaged, InvalidTerms, Refused, Unavailable
from meterbook.catalog.model import Meter
from meterbook.flink import home
from meterbook.metering import flink_live, flink_sql, rollups
from meterbook.storage import schema
from scenario import Shop, catalog, outcomes, time, totals, use, write
from served import eventually

slow = pytest.mark.timeout(900)

SUM = 'aggregation = "sum"\nvalue = "units"'
METERS = {
    "sum": 'formula = "max(units - cached, 0) * 1.5"\ndefault.cached = 0\ndimensions = "model"',
    "count": 'where = { model = ["large", "café", 2] }\nunless = { internal = true }',
    "unique_count": 'value = "who.user"\ndimensions = ["model"]',
    "time_weighted": 'value = "units"\ndimensions = ["model"]',
    "max": 'value = "units"',
    "min": 'formula = "units * units - 0.0000000000005"',
    "avg": 'value = "units"',
    "latest": 'value = "units"',
}
CATALOG = "".join(
    f'[meters.{name}]\nevent = "use"\naggregation = "{name}"\nallow_negative = true\n{rest}\n'
    for name, rest in METERS.items()
)
PRICES = ", ".join(f'{{ meter = "{name}", price = 1 }}' for name in ("pings", *METERS))
CATALOG += f"""
    [policy]
    max_age_periods = 1
    [meters.pings]
    event = "ping"
    aggregation = "count"
    [plans.old]
    currency = "USD"
    prices = [{PRICES}]
    [plans.new]
    extends = "old"
    prices = [{{ meter = "sum", price = 3, included = 40 }}]
    [customers.acme]
    timezone = "Asia/Kolkata"
    [[customers.acme.subscriptions]]
    plan = "old"
    start = 2026-03-01
    changes = [{{ at = 2026-03-14, plan = "new" }}]
    [customers."o'hara"]
    subscriptions = [{{ plan = "old", start = 2026-03-01 }}]
"""


def flink(folder, local_up_to=0):
    return f'[flink]\ntypes = ["use"]\narchive = "{folder}/archive"\nlocal_up_to = {local_up_to}'


def history(chance, first, days, count, sent):
    """Lines in every spelling, with repeats of every kind, and some that are no event."""
    lines = []
    for _ in range(count):
        at = time(first) + timedelta(microseconds=chance.randrange(days * 86_400 * 10**6))
        at = at.replace(microsecond=0) if chance.random() < 0.5 else at
        local = (at + timedelta(minutes=330)).isoformat().replace("+00:00", "+05:30")
        name = f"e{len(sent)}"
        data = {
            "units": chance.choice(
                [1, 2, 7.25, 12, -3, "4.50", " 5 ", 1e-7, 2e3, "0.1234567890125"]
            ),
            "model": chance.choice(
                ["large", "large", "small", "café", "cafe\u0301", "2.0", "", "模型"]
            ),
            "who": {"user": chance.choice(["a", "b", "c", 5, "5.0", "é", "e\u0301", "True", True])},
            **chance.choice(
                [{}, {}, {"cached": 1}, {"cached": None}, {"internal": True}, {"tags": [1, "}"]}]
            ),
        }
        event = {
            "customer": chance.choice(["acme", "acme", "o'hara"]),
            "type": chance.choice(["use"] * 9 + ["ping"]),
            "occurred_at": chance.choice(
                [at.isoformat(), at.isoformat(), local, int(at.timestamp())]
            ),
            "data": data,
            **chance.choice([{"id": name}, {"request_id": name}, {"id": name, "request_id": name}]),
        }
        if sent and chance.random() < 0.3:
            event = dict(chance.choice(sent))
            event |= chance.choice([{}, {}, {"id": name}, {"data": data}, {"request_id": name}])
            event["data"] = dict(chance.sample(list(event["data"].items()), len(event["data"])))
        sent.append(event)
        lines.append(json.dumps(event, ensure_ascii=chance.random() < 0.5))
    good = json.dumps(use(1, first))
    lines += ["{", "", "[1]", good + "}", good.replace("T00", "T25"), good.replace("2026", "2027")]
    lines += [
        good.replace(first, "02-30"),
        good.replace('"acme"', '" "'),
        json.dumps(use(1, first, "NULL")),
    ]
    return "\n".join(lines) + "\n"


def what_it_says(shop):
    invoices = [(one.number, one.lines) for one in shop.invoices.list()]
    reviews = [(one.customer, one.amount, one.late_events) for one in shop.reviews.list(all=True)]
    rejected = sorted((one.file, one.row) for one in shop.events.rejected())
    conflicts = sorted((one.file, one.row) for one in shop.events.conflicts())
    return invoices, reviews, rejected, conflicts


@pytest.mark.flink
@slow
def test_one_history_gives_the_same_books_on_both(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance, sent = Random(8), []
    with Shop("embedded.db") as here, Shop("flink.db") as there:
        here.terms(CATALOG)
        there.terms(CATALOG + flink(tmp_path))

        def both(do):
            result = do(there)
            assert result == do(here)
            assert what_it_says(there) == what_it_says(here)
            return result

        def deliver(now, *texts):
            files = [write(f"{now}-{n}.jsonl", text) for n, text in enumerate(texts)]
            archived = there.at(now).flink.archive(*files, source="feed")
            assert outcomes(archived) == outcomes(here.at(now).ingest(*files, source="feed"))
            both(lambda shop: shop.sources.list().watermark)

        def close(shop):
            shop.sources.heartbeat("feed")
            result = shop.close()
            return totals(result), [one.reason for one in result.blocked], len(result.held)

        broken = json.dumps(use("many", "03-05", "broken", model="large", who={"user": "a"}))
        deliver(
            "04-02",
            history(chance, "02-27", 34, 300, sent),
            history(chance, "03-01", 31, 60, sent) + broken,
        )
        _, (blocked,), _ = both(close)
        assert "in the event broken, the field units is 'many'" in blocked
        both(lambda shop: shop.events.void("acme", "use", "broken", "unreadable"))
        both(close)

        big = json.dumps(use(9_000, "03-09", "big", "o'hara", model="large", who={"user": "z"}))
        deliver(
            "04-20",
            history(chance, "03-20", 30, 80, sent) + big,
            history(chance, "03-01", 9, 5, sent),
        )
        plain = [one for one in sent if one["type"] == "use" and "id" in one]
        revised = plain[0] | {"data": plain[0]["data"] | {"units": 6}}
        both(lambda shop: outcomes(shop.record([revised], correct=True, reason="recount")))
        assert both(lambda shop: shop.events.void_import(1, "look", dry_run=True).also_delivered)
        both(lambda shop: shop.events.void_import(4, "wrong").voided)
        assert both(close)[2] > 0
        for shop in (here, there):
            for one in shop.reviews.list():
                (shop.reviews.waive if one.customer == "o'hara" else shop.reviews.approve)(
                    one.id, reason="seen"
                )
        both(lambda shop: close(shop.at("05-02")))

        found = [plain[1], use(3, "03-03", "found", model="small", who={"user": "y"})]
        both(lambda shop: outcomes(shop.record(found, backfill="old")))
        both(lambda shop: outcomes(shop.backfills.approve("old", "found")))
        deliver("05-20", history(chance, "03-25", 50, 60, sent) + json.dumps(found[1]))
        both(lambda shop: close(shop.at("06-02")))
        assert {one.reason for one in both(Shop.unbilled)} >= {"too_old", "waived", "conflict"}
        last = there.invoices.list("acme")[-1]
        assert any(one.adjustment_for_period for one in last.lines)
        both(lambda shop: [one.id for one in shop.explain(last.number, 2).lines[0].events])
        both(lambda shop: shop.lateness("acme").by_source)

        assert there.flink.live(until_end=True).buckets > 500
        assert there.reconcile().diffs == []  # with verify, which replays on Flink

        (name, *_) = sorted(Path("archive/events").glob("*/*"), key=lambda one: -one.stat().st_size)
        name.write_text(name.read_text().replace("large", "LARGE", 1))
        with pytest.raises(Damaged, match="not as it was archived"):
            there.reprice("INV-000001")


@pytest.mark.flink
@slow
def test_an_external_id_names_its_customer_in_the_archive(lite, tmp_path):
    lite.terms(catalog(meter=f"{SUM}\nunless = {{ test = true }}", more=flink(tmp_path)))
    early = use(1, "03-10", customer="cus_1")
    lite.at("03-20").flink.archive(write(tmp_path / "a.jsonl", [early]))
    lite.customers.change("acme", external_ids={"stripe": "cus_1", "crm": "7"})
    lite.customers.add("bolt", external_ids={"crm": "7"})
    later = [use(2, "03-11", customer="cus_1"), use(4, "03-11"), use(8, "03-11", customer="7")]
    later.append(use(16, "03-12", test=True))
    archived = lite.flink.archive(write(tmp_path / "b.jsonl", [early, *later]))
    assert outcomes(archived) == {"accepted": 3, "duplicate": 1, "rejected": 1}
    assert totals(lite.close_on("04-02")) == ["6.00"]
    assert lite.not_billed() == [("filtered", None, 1), ("no_subscription", None, 1)]


def plain_usage(count, first=0):
    return [use(n % 7, f"03-{n % 28 + 1:02}", f"p{n}") for n in range(first, first + count)]


@pytest.mark.flink
@slow
def test_the_live_job_takes_in_late_events_and_feeds_the_rollups(lite, tmp_path, monkeypatch):
    data = {"model": "large", "who": {"user": "a"}}
    lite.at("03-20").terms(CATALOG + flink(tmp_path, 10**6))
    lite.flink.archive(write(tmp_path / "a", [use(5, "03-10", **data), use(2, "03-19", **data)]))
    by_hand, summarize = [], flink_live.summarize
    monkeypatch.setattr(
        flink_live, "summarize", lambda *it: by_hand.extend(it[2]) or summarize(*it)
    )

    def days(aggregation):
        with lite.log.database.read() as tx:
            wanted = schema.rollups.c.meter == rollups.key_of(Meter("use", aggregation, "units"))
            return [one.series[0].value for _, one, _ in sorted(rollups.stored(tx, wanted))]

    with ThreadPoolExecutor(1) as pool:
        live = pool.submit(lite.flink.live, stop=(stop := Event()))
        try:
            eventually(lambda: days("max") == [5, 2] or (live.done() and live.result()), 300)
            lite.flink.archive(write(tmp_path / "b", [use(9, "03-10T05:00", **data)]))
            eventually(lambda: days("max") == [9, 2], 300)
        finally:
            stop.set()
    assert (by_hand, lite.reconcile().diffs) == ([], [])


@pytest.mark.flink
@slow
def test_a_taskmanager_is_killed_in_mid_job(lite, tmp_path, monkeypatch):
    lite.at("04-02").terms(catalog(more=flink(tmp_path)))
    files = [write(tmp_path / f"{n}", plain_usage(30_000, 20_000 * n)) for n in range(2)]
    (tmp_path / "cluster").mkdir()
    with (
        flink_cluster.running(tmp_path / "cluster") as (address, workers),
        ThreadPoolExecutor(1) as pool,
    ):
        monkeypatch.setenv("METERBOOK_FLINK_CLUSTER", address)
        monkeypatch.setenv("METERBOOK_FLINK_PARALLELISM", "2")

        def busy():
            jobs = flink_cluster.ask(address, "jobs/overview")["jobs"]
            return [it for it in jobs if "repeats" in it["name"] and it["tasks"]["running"] == 2]

        archiving = pool.submit(lite.flink.archive, *files)
        (job,) = eventually(lambda: busy() or (archiving.done() and archiving.result()), 300)
        workers[0].kill()
        assert outcomes(archiving.result()) == {"accepted": 50_000, "duplicate": 10_000}
        failures = flink_cluster.ask(address, f"jobs/{job['jid']}/exceptions")["exceptionHistory"]
        assert failures["entries"]
        assert totals(lite.close("2026-04-01")) == [f"{sum(n % 7 for n in range(50_000))}.00"]


@pytest.mark.flink
@slow
@pytest.mark.skipif(
    not (brokers.REAL and os.environ.get("METERBOOK_FLINK_JARS")),
    reason="Flink's Kafka source needs METERBOOK_TEST_KAFKA and METERBOOK_FLINK_JARS",
)
def test_from_kafka_through_flink_to_an_invoice(lite, tmp_path):
    kafka, events = brokers.Kafka(), plain_usage(1_000)
    lite.at("04-02").terms(catalog(more=flink(tmp_path)))
    for partition in range(3):
        kafka.send(partition, *events[partition::3])
        kafka.send(partition, use(0, "04-01T07:00"))
    kafka.send(0, b"\xff")
    kafka.send(0, json.dumps(use(3, "03-10"), indent=1))
    assert outcomes(lite.flink.archive_topic(kafka.topic)) == {"accepted": 1_004, "rejected": 1}
    assert (lite.events.rejected()[0].row, lite.close().waiting_for) == (335, ["usage/3"])
    kafka.send(3, *events[:100])
    kafka.send(3, use(0, "04-01T07:00"))
    assert outcomes(lite.flink.archive_topic(kafka.topic)) == {"accepted": 1, "duplicate": 100}
    assert (totals(lite.close()), lite.verify().mismatches) == (["3000.00"], [])


@pytest.mark.parametrize(
    ("meter", "cause"),
    [
        ('formula = "a * b * c * d * e"', "too few digits"),
        ('value = "größe"', "cannot read the field 'größe'"),
        ('value = "items.0"', "cannot read the field 'items.0'"),
    ],
)
def test_apply_refuses_what_flink_cannot_do(lite, tmp_path, meter, cause):
    with pytest.raises(InvalidTerms, match=cause):
        lite.terms(catalog(meter=f'aggregation = "sum"\n{meter}', more=flink(tmp_path)))


def test_a_type_belongs_to_one_side(shop, tmp_path):
    shop.terms(catalog(more=flink(tmp_path)))
    assert shop.send(use(1, "03-10"), use(1, "03-10", type="other")) == {
        "accepted": 1,
        "rejected": 1,
    }
    assert "gives this type to Flink" in shop.events.rejected()[0].reason
    with pytest.raises(InvalidTerms, match="the database has events of the type 'other'"):
        shop.terms(catalog(more=flink(tmp_path).replace('"use"', '"use", "other"')))
    assert "JSON_VALUE(`data`, 'lax $[\"units\"]')" in shop.flink.sql()
    shop.terms(catalog())  # it has none of Flink's yet


def test_a_sum_that_may_have_overflowed_is_an_error():
    row = {"events": 2 * 10**8, "total": "5", "lowest": "0", "highest": str(10**18 - 1)}
    with pytest.raises(Refused, match="too large to be exact"):
        flink_sql.tally_of(Meter("use", "sum", "units"), row)


def test_setup_on_a_python_that_is_too_new_for_flink_uses_an_older_one(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_python_version", lambda: "3.14")
    monkeypatch.setenv("METERBOOK_FLINK_HOME", str(tmp_path / "flink"))
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refused, match=r"needs python3\.12 or python3\.11 on the PATH"):
        home.set_up()
    (tmp_path / "python3.12").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "python3.12").chmod(0o700)
    with pytest.raises(Unavailable, match=r"python3\.12 could not make an environment"):
        home.set_up()
