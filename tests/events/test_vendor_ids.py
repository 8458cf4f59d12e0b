"""On each biller's route, an id that comes again counts as that biller would count it."""

from datetime import timedelta

import pytest

from meterbook.restoring import restore
from scenario import catalog, paid, time

ROUTES = {
    "stripe": "/compat/stripe/v2/billing/meter_event_stream",
    "metronome": "/compat/metronome/v1/ingest",
    "lago": "/compat/lago/api/v1/events/batch",
    "openmeter": "/compat/openmeter/api/v1/events",
    "orb": "/compat/orb/v1/ingest",
}


def theirs(vendor, units, at=None, id="weekly", customer="acme", type="use"):
    at, data = at and time(at).isoformat(), {"units": str(units)}
    if vendor == "stripe":
        payload = {"stripe_customer_id": customer, **data}
        return {"identifier": id, "event_name": type, "timestamp": at, "payload": payload}
    if vendor == "openmeter":
        return {
            "id": id,
            "source": "app",
            "type": type,
            "subject": customer,
            "time": at,
            "data": data,
        }
    names = {
        "metronome": ("transaction_id", "customer_id", "event_type"),
        "lago": ("transaction_id", "external_subscription_id", "code"),
        "orb": ("idempotency_key", "external_customer_id", "event_name"),
    }[vendor]
    return dict(zip(names, (id, customer, type), strict=True), timestamp=at, properties=data)


def send(site, vendor, *events, **params):
    body = events if vendor in ("metronome", "openmeter") else {"events": events}
    site.ingest.post(ROUTES[vendor], json=body, params=params).raise_for_status()


def play(site, vendor, *deliveries):
    """Each is a time of arrival, units and any timestamp. Gives the bill and the conflicts."""
    for arrival, *said in deliveries:
        send(site.at(arrival), vendor, theirs(vendor, *said))
    site.shop.close_on("07-02")
    assert site.shop.verify().mismatches == site.shop.reconcile().diffs == []
    return paid(site.shop), len(site.shop.events.conflicts())


def test_stripe_bills_a_weekly_identifier_each_week(any_site):
    days = ("03-05", "03-05T10:00", "03-12", "03-12T23:59", "03-19")
    assert play(any_site, "stripe", *((day, 10) for day in days)) == (30, 0)
    assert [event.id for event in any_site.shop.events.list()] == [
        "weekly",
        "weekly@2026-03-12T00:00:00Z",
        "weekly@2026-03-19T00:00:00Z",
    ]


@pytest.mark.parametrize(("vendor", "days"), [("stripe", 1), ("openmeter", 32), ("metronome", 34)])
def test_a_window_runs_from_acceptance_and_an_exact_repeat_never_counts(site, vendor, days):
    def after(windows, seconds=0):
        return (time("03-05") + timedelta(days * windows, seconds)).isoformat()

    assert play(
        site,
        vendor,
        (after(0), 1, "03-01"),
        (after(1, -1), 20, "03-02"),  # a conflict, which does not make the window longer
        (after(1), 300, after(1)),
        (after(2, -1), 4_000, after(1, 5)),  # a conflict with the second use
        (after(3), 1, "03-01"),
        (after(3), "300.0", after(1)),
        (after(3), 50_000, after(1)),  # the same time with other data is no exact repeat
        (after(3, 1), 50_000, after(1)),
    ) == (50_301, 2)


@pytest.mark.parametrize(
    ("deliveries", "billed", "conflicts"),
    [
        ([("03-05", 1), ("06-05", 1)], 1, 0),
        ([("03-05", 1), ("06-05", 2)], 1, 1),
        ([("03-05", 1, "03-01"), ("03-05", 1, "03-02"), ("06-05", 1, "03-02")], 2, 0),
        ([("03-05", 1, "03-01"), ("06-05", 1, "03-01"), ("06-05", 1)], 1, 0),
        ([("03-05", 1, "03-01"), ("03-05", 2, "03-02"), ("03-05", 4, "03-02")], 3, 1),
    ],
)
def test_lago_keys_by_the_id_and_any_timestamp_that_was_given(site, deliveries, billed, conflicts):
    assert play(site, "lago", *deliveries) == (billed, conflicts)


@pytest.mark.parametrize(("vendor", "billed"), [("lago", 3), ("stripe", 1), ("metronome", 1)])
def test_one_batch_counts_as_its_events_would_one_by_one(site, vendor, billed):
    events = [theirs(vendor, 1, day) for day in ("03-01", "03-02", "03-02", "03-03", "03-01")]
    for _ in range(2):
        send(site, vendor, *events)
    assert play(site, vendor)[0] == billed


def test_the_longest_id_can_be_reused_exported_and_read_back(any_site, tmp_path):
    long_id = "".join(map(chr, range(0x4E00, 0x4E00 + 1_024)))
    for day in ("03-05", "03-12", "03-12"):
        send(any_site.at(day), "stripe", theirs("stripe", 1, id=long_id))
    assert any_site.shop.export(tmp_path / "all.parquet") == 2
    assert any_site.shop.ingest(tmp_path / "all.parquet").duplicate == 2


@pytest.mark.parametrize("backfill", [{}, {"backfill_id": "history"}])
def test_orbs_key_is_one_across_event_names(any_site, backfill):
    site = any_site
    site.shop.terms(catalog(more='[meters.other]\nevent = "other"\naggregation = "count"'))
    first, other_name = theirs("orb", 1, "03-10"), theirs("orb", 1, "03-10", type="other")
    send(site, "orb", first, other_name, theirs("orb", 1, "03-10", customer="b"), **backfill)
    send(site, "orb", theirs("orb", 2, "03-11", type="third"), first, **backfill)
    if backfill:
        site.shop.backfills.approve("history", "checked")
    stored = [(event.customer, event.type) for event in site.shop.events.list()]
    assert stored == [("acme", "use"), ("b", "use")]
    assert play(site, "orb", ("06-20", 5, "06-20")) == (1, 2)


def test_a_reused_id_goes_to_the_customer_that_it_has_since_been_linked_to(site):
    send(site.at("03-05"), "stripe", theirs("stripe", 1, customer="cus_1"))
    site.shop.customers.change("acme", external_ids={"stripe": "cus_1"})
    for day in ("03-05", "03-12", "03-12T01:00", "03-19"):
        send(site.at(day), "stripe", theirs("stripe", 1, customer="cus_1"))
    assert [event.customer for event in site.shop.events.list()] == ["cus_1", "acme", "acme"]


def test_a_cancel_takes_back_the_latest_use(site):
    for day, units in (("03-05", 1), ("03-12", 20), ("03-19", 300)):
        send(site.at(day), "stripe", theirs("stripe", units))
    cancel = {"event_name": "use", "type": "cancel", "cancel": {"identifier": "weekly"}}
    for _ in range(2):
        site.ingest.post("/v2/billing/meter_event_adjustments", json=cancel).raise_for_status()
    assert play(site, "stripe", ("03-19T01:00", 300)) == (21, 0)


def stripe_event(site, **payload):
    body = {"event_name": "use", "payload": payload}
    return site.ingest.post("/v2/billing/meter_events", json=body)


def test_stripe_makes_up_an_identifier_and_may_name_its_own_keys(site):
    site.shop.customers.change("acme", external_ids={"stripe": "cus_1"})
    made = [stripe_event(site, account="cus_1", units="5").json()["identifier"] for _ in range(2)]
    assert [event.id for event in site.shop.events.list(customer="acme")] == made
    unclear = stripe_event(site, account="cus_1", reseller="cus_2", units="20")
    assert "could be in 'account' or 'reseller'" in unclear.json()["error"]["message"]
    site.shop.terms(catalog(more='[compat.stripe.customer_keys]\nuse = "account"'), overwrite=True)
    stripe_event(site, account="acme", stripe_customer_id="cus_2", units="300").raise_for_status()
    assert "has no account" in stripe_event(site, stripe_customer_id="cus_1", units="1").text
    assert play(site, "stripe")[0] == 310


@pytest.mark.parametrize(("given", "said"), [(1773100800, "10T00:00:00"), (None, "20T00:00:00")])
def test_lago_is_answered_with_a_date_and_time(site, given, said):
    event = theirs("lago", 1) | {"timestamp": given}
    answer = site.ingest.post("/compat/lago/api/v1/events", json={"event": event}).json()
    assert answer["event"]["timestamp"] == f"2026-03-{said}Z"


def test_orbs_key_stays_one_across_names_when_its_customer_is_linked(site):
    send(site.at("03-05"), "orb", theirs("orb", 10, "03-05", customer="orb_1", type="other"))
    site.shop.customers.change("acme", external_ids={"orb": "orb_1"})
    send(site, "orb", theirs("orb", 10, "03-05", customer="orb_1"))
    assert [event.type for event in site.shop.events.list()] == ["other"]


def test_uses_of_an_id_that_are_sent_again_after_a_restore_count_as_they_first_did(site):
    shop = site.at("03-04").shop
    shop.customers.change("acme", name="Last before the backup")
    restore(shop.location, None, ["none"], "pg_restore", lambda: time("03-20"), "tester")
    for at in ("03-05", "03-05T10:00", "03-07", "03-09", "03-07"):
        send(site.at("03-21"), "stripe", theirs("stripe", 10, at))
    shop.sources.retire("lost-in-restore")
    assert play(site, "stripe") == (30, 1)
