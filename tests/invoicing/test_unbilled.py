"""No usage is neither billed nor listed."""

import json
from datetime import timedelta

import pytest

from meterbook import FileOptions, Refused
from scenario import catalog, outcomes, paid, time, totals, use, write

SUM = 'aggregation = "sum"\nvalue = "units"'
ONLY_OK = f'{SUM}\nwhere = {{ status = ["ok"] }}'
OUTPUT = '[meters.output]\nevent = "use"\naggregation = "sum"\nvalue = "output"\n'
DEFAULT = '[default_subscription]\nplan = "basic"\nstart = 2026-01-01'


def test_usage_after_its_subscription_is_listed_beside_a_yearly_fee(shop):
    platform = """
        [[customers.acme.subscriptions]]
        plan = "platform"
        start = 2026-03-01
        [plans.platform]
        currency = "USD"
        interval = "year"
        fee = 1200"""
    shop.terms(catalog(subscription="start = 2026-03-01\nend = 2026-04-01", more=platform))
    shop.send(use(50, "03-10"), use(500, "04-10"))
    assert totals(shop.close_on("05-02")) == ["50.00"]
    assert [(entry.reason, entry.quantities) for entry in shop.unbilled()] == [
        ("not_in_plan", {"units": 500})
    ]


def test_a_meter_that_the_plan_does_not_price_is_listed_unless_it_is_never_billed(shop):
    shop.terms(catalog(more=OUTPUT))
    shop.send(use(5, "03-10", output=70))
    assert totals(shop.close_on("04-02")) == ["5.00"]
    priced = catalog('price = 1 }, { meter = "output", price = 1', more=OUTPUT)
    shop.terms(priced)  # too late for March
    assert [(entry.period, entry.quantities) for entry in shop.unbilled()] == [
        ("March 2026", {"output": 70})
    ]
    shop.terms(catalog(more=f"{OUTPUT}billable = false"))
    assert shop.unbilled() == []


def test_filtered_events_are_listed_until_they_are_billed(shop):
    everything = '[meters.all]\nevent = "use"\naggregation = "count"\nbillable = false'
    shop.terms(catalog(meter=ONLY_OK, more=everything, policy="review_floor = 1000"))
    shop.send(use(5, "03-10", status="ok"), *(use(7, "03-10", status="success") for _ in range(2)))
    shop.send(use(1, "03-11"))
    march = shop.invoice_on("04-02")
    shop.terms(catalog(meter=SUM))
    (entry,) = shop.unbilled()
    assert (march.total, entry.reason, entry.events) == (5, "filtered", 3)
    assert entry.detail.endswith("status = success (2); status = (none) (1)")
    shop.reprice(march.number, confirm=True, reason="the filter was wrong")
    assert (totals(shop.close_on("05-02")), shop.unbilled()) == (["15.00"], [])


def test_billed_usage_is_not_listed_once_its_meter_is_renamed_or_gone(lite):
    lite.terms(catalog())
    lite.send(use(5, "03-10"))
    lite.close_on("04-02")
    lite.terms(
        catalog()
        .replace("meters.units", "meters.calls")
        .replace('meter = "units', 'meter = "calls')
    )
    assert lite.unbilled() == []
    lite.terms(catalog().replace('event = "use"', 'event = "other"'))
    lite.send(use(1, "04-10"))
    assert lite.not_billed() == [("unmetered", None, 1)]


@pytest.mark.parametrize("reason", ["filtered", "not_in_plan"])
def test_a_sudden_rise_alerts_and_a_steady_share_does_not(lite, reason):
    images = '[meters.images]\nevent = "image"\naggregation = "count"'
    lite.terms(catalog(meter=ONLY_OK, more=images))
    odd = {"status": "success"} if reason == "filtered" else {"type": "image"}

    def day(number, count):
        at = (time("03-10") + timedelta(days=number, hours=number)).isoformat()
        lite.send(*(use(1, at, **(odd if n < count else {"status": "ok"})) for n in range(50)))
        return [alert.kind for alert in lite.alerts()]

    assert [day(n, 3) for n in range(4)] == [[]] * 4
    assert [day(4, 40), day(5, 40), day(6, 3)] == [[reason], [reason], []]


@pytest.mark.parametrize(
    ("event", "status", "said"),
    [
        ({"customer": "acne", "status": "ok"}, 1, "no_subscription"),
        ({"type": "usee"}, 1, "unmetered"),
        ({"status": "success"}, 1, "status = success"),
        ({"status": "error"}, 0, "status = error"),
    ],
)
def test_bill_says_which_rows_it_did_not_bill(cli, event, status, said):
    write("billing.toml", catalog(meter=f'{ONLY_OK}\nunless = {{ status = "error" }}'))
    write("usage.jsonl", [use(1, "03-10", status="ok"), use(5, "03-10", **event)])
    result = cli("bill usage.jsonl --config billing.toml --json", status)
    assert (len(json.loads(result.stdout)["unbilled"]), said in result.stderr) == (1, True)


def test_an_external_id_names_its_customer_on_every_path(any_site, tmp_path):
    shop = any_site.shop
    shop.customers.change("acme", external_ids={"crm": "0042", "stripe": "cus_1"})
    any_site.send(use(1, "03-10", customer="0042"))
    shop.record([use(2, "03-10", customer="cus_1")])
    rows = write(
        tmp_path / "u.csv", "id,customer,type,occurred_at,units\nx,0042,use,2026-03-10T00:00Z,4\n"
    )
    assert shop.ingest(rows).slips == []
    shop.record([use(8, "03-10", customer="0042")], backfill="old")
    assert shop.backfills.show("old").totals == {"USD": 8}
    shop.backfills.approve("old", "found")
    assert outcomes(shop.record([use(4, "03-10", "x")])) == {"duplicate": 1}
    invoice = shop.invoice_on("04-02")
    assert (invoice.total, shop.compare(invoice.number, rows).same) == (15, 1)


def test_an_id_that_could_be_two_customers_is_rejected(shop):
    shop.terms(catalog(customer='external_ids = { crm = "42" }'))
    shop.send(first := use(1, "03-10", customer="42"))
    shop.customers.add("bolt", external_ids={"erp": "42"})
    assert shop.send(first, use(2, "03-10", customer="42")) == {"duplicate": 1, "rejected": 1}
    assert (
        "could be acme or bolt" in shop.record([use(2, "03-10", customer="42")]).problems[0].reason
    )
    assert shop.reconcile().diffs == []


@pytest.mark.parametrize("ids", [FileOptions(), FileOptions(id_from_content=True)])
def test_linking_never_bills_a_file_twice(shop, tmp_path, ids):
    shop.terms(catalog(more=DEFAULT))
    event = use(10, "03-10", customer="cus_1")
    rows = write(
        tmp_path / "u.jsonl",
        [{k: v for k, v in event.items() if k != "id" or not ids.id_from_content}],
    )
    shop.at("03-20").ingest(rows, options=ids)
    shop.customers.change("acme", external_ids=["cus_1"])
    assert outcomes(shop.ingest(rows, options=ids)) == {"duplicate": 1}
    assert totals(shop.close_on("04-02")) == ["0.00", "10.00"]
    assert shop.send(use(3, "04-10", customer="cus_1")) == {"accepted": 1}
    assert totals(shop.close_on("05-02")) == ["3.00"]


@pytest.mark.parametrize(("more", "outcome"), [(DEFAULT, "duplicate"), ("", "accepted")])
def test_an_event_that_comes_again_under_the_customers_own_id_is_billed_once(lite, more, outcome):
    lite.terms(catalog(more=more))
    lite.send(use(10, "03-10", "x", "cus_1"), use(5, "03-10", "y", "cus_1"))
    lite.customers.change("acme", external_ids=["cus_1"])
    lite.events.void("cus_1", "use", "y", "to be moved")
    assert [lite.send(use(10, "03-10", "x")), lite.send(use(5, "03-10", "y"))] == [
        *[{outcome: 1}, {"accepted": 1}]
    ]
    lite.close_on("04-02")
    assert paid(lite) == 15


def test_events_from_before_a_link_can_be_moved_to_the_customer(lite):
    lite.terms(catalog())
    lite.send(event := use(10, "03-10", customer="cus_1"))
    lite.customers.change("acme", external_ids=["cus_1"])
    assert "linked to acme; void them" in lite.unbilled()[0].detail
    lite.events.void_import(1, "not linked yet")
    assert [lite.send(event, correct=True, reason="linked") for _ in range(2)] == [
        *[{"accepted": 1}, {"duplicate": 1}]
    ]
    assert (totals(lite.close_on("04-02")), lite.unbilled()) == (["10.00"], [])


@pytest.mark.parametrize("remedy", ["deliver", "revoke", "retire"])
def test_the_close_waits_for_a_source_that_has_a_key(shop, remedy):
    shop.terms(toml := catalog())
    shop.at("04-10").keys.create("phones", "ingest", "mobile")
    closing = shop.close_on("05-02")
    assert ([invoice.period for invoice in closing.issued], closing.waiting_for) == (
        ["March 2026"],
        ["mobile"],
    )
    assert "`meterbook keys revoke phones`" in shop.status().advice[0]
    with pytest.raises(Refused, match="mobile"):
        shop.close("2026-05-01")
    if remedy == "deliver":
        shop.sources.heartbeat("mobile")
    elif remedy == "revoke":
        shop.keys.revoke("phones")
    else:
        shop.sources.retire("mobile")
        shop.terms(f'{toml}\n[seller]\nname = "Us"', reason="it stays retired")
    assert [invoice.period for invoice in shop.close().issued] == ["April 2026"]
