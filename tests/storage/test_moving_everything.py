"""Books that have used every feature go to PostgreSQL and back, and bill on as if they had not."""

import signal
from uuid import NAMESPACE_OID, uuid5

from sqlalchemy import select

import served
from meterbook.events.sources import ProducersWord
from meterbook.events.store import batch_groups
from meterbook.monitoring.leases import Leases
from meterbook.moving import copying
from meterbook.storage import schema
from model_stream import ModelStream, streaming
from scenario import Shop, catalog, killed_after, lines, start, use, write
from stripe_shop import LINKED, SYNC, stripe_fixture, synced  # noqa: F401

TERMS = f"""
    {SYNC}
    [retention]
    months = 1
    delete = true
    [meters.calls]
    event = "call"
    aggregation = "count"
    [rate_cards.list]
    currency = "USD"
    rows = [{{ calls = 2 }}]
    [plans.calling]
    currency = "USD"
    fee = 10
    fee_timing = "advance"
    rate_cards = ["list"]
    spend_limit = 1000
    [[customers.bolt.subscriptions]]
    plan = "calling"
    start = 2026-03-01
    [[customers.bolt.commitments]]
    amount = 20
    start = 2026-03-01
    end = 2027-03-01
"""


def call(at):
    return use(None, at, customer="bolt", type="call")


def use_everything(shop, folder):
    more = TERMS + streaming(folder / "archive", "call")
    shop.terms(catalog(policy="max_age_periods = 1", customer=LINKED, more=more))
    shop.webhooks.add("http://127.0.0.1:1/hooks")
    stream = ModelStream(shop.at("03-20"), folder / "archive")
    for _ in range(batch_groups.MEMBERS + 1):
        stream.produce(0, call("03-10"))
        stream.settle()
    with served.on_a_thread(shop, folder) as site:
        event = {"event_name": "use", "identifier": "weekly"}
        event["payload"] = {"stripe_customer_id": "cus_acme", "units": "1"}
        for day in ("03-20", "03-27"):
            site.at(day).ingest.post("/v2/billing/meter_events", json=event).raise_for_status()
        site.ingest.get("/readyz").raise_for_status()
    for month in range(3, 7):
        shop.send(use(100, f"{month:02}-10", id=f"m{month}", user="ada@example.com"))
        shop.at(f"{month + 1:02}-02").close(shop.now, force=True, reason="in time")
    synced(shop)
    shop.erase("acme", "asked", where="user=ada@example.com")
    assert shop.prune().events
    shop.record([use(100, "06-10", id="m6", user="ada@example.com"), use(1, "06-10", id="m6"), {}])
    shop.send(use(7, "07-01", id="wrong"), use(50, "06-20"))
    shop.events.void("acme", "use", "wrong", "a test")
    shop.send(use(9, "07-01"))
    shop.events.void_import(shop.events.imports()[-1].id, "a test")
    shop.send(use(3, "07-01"), backfill="found")
    shop.backfills.show("found")
    shop.close(shop.now, force=True, reason="to hold the late usage")
    shop.one_offs.charge("acme", 5, "postage")
    shop.import_grants(
        write(folder / "g.csv", "customer,amount\nacme,30"), "r", origin="carried_over"
    )
    shop.payments.add(shop.invoices.list(customer="bolt")[0].number, 1, "part")
    shop.checks.check("bolt", reserve="1", request_id="r1")
    shop.sources.heartbeat("sdk", word=ProducersWord("worker-1"))
    shop.portal.create("acme")
    shop.sign_in_link(shop.keys.create("staff", "admin").name, "http://127.0.0.1:1")
    Leases(shop.log.database, "server").claim(["close"], shop.now)
    shop.compact(), shop.refresh(), shop.reconcile(), shop.alerts(), shop.close()
    shop.send(use(40, "07-02"))
    shop.customers.change("acme", spend_thresholds=["1"])
    shop.act_on_spend()
    scattered = [use(0, "07-02", str(uuid5(NAMESPACE_OID, str(n)))) for n in range(5_300)]
    shop.send(*scattered[:5_000])
    shop.send(*scattered[5_000:])
    shop.send(use(1, "07-02", customer="nobody"), use(1, "07-02", type="unknown"))
    shop.at("07-03").alerts()


def rows(shop):
    tables = (its for its in copying.TABLES if its is not schema.decisions)
    with shop.log.database.read() as tx:
        return {its.name: set(tx.execute(select(its))) for its in tables}


def next_month(shop):
    assert shop.at("08-02").send(use(100, "03-10", id="m3")) == {"duplicate": 1}
    shop.reviews.approve(shop.reviews.list()[0].id, reason="real")
    shop.backfills.approve("found", "real")
    issued = shop.close(shop.now, force=True, reason="in time").issued
    assert shop.verify().mismatches == []
    return [(invoice.number, str(invoice.total), lines(invoice)) for invoice in issued]


def test_there_and_back_through_a_kill(lite, stripe, postgres, tmp_path):
    use_everything(lite, tmp_path)
    before, back = rows(lite), str(tmp_path / "back.db")
    assert [name for name, its in before.items() if not its] == []
    lite.backup(tmp_path / "twin.db")
    with postgres.database("template0") as url:
        for old, new in ((lite.location, url), (url, back)):
            with Shop(old) as shop:
                doom = killed_after("meterbook.storage.whole_tables", "append", 60)
                with start(shop.at("07-03"), "move", "--to", new, prelude=doom) as process:
                    assert process.wait(120) == -signal.SIGKILL
                assert shop.move(new).mismatches == []
    with Shop(back) as moved, Shop(str(tmp_path / "twin.db")) as twin:
        keys = before["event_keys"] | before["recent_keys"]  # PostgreSQL has them in one table
        assert rows(moved) == before | {"event_keys": keys, "recent_keys": set()}
        issued = next_month(moved)
        assert issued == next_month(twin)
        # Usage of 43, postage of 5 and 50 for June, less a balance of 30; and a fee in advance.
        assert [its[:2] for its in issued] == [("INV-000011", "68.00"), ("INV-000012", "10.00")]
