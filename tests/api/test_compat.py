"""The vendors' own SDKs, unmodified, against the real server. Every base address is loopback."""

import importlib
import subprocess
import warnings
from itertools import count

import pytest

from scenario import ROOT, Shop, catalog, time, use
from served import Process

MARCH_10 = int(time("03-10").timestamp())
_customers = count()


def sdk(name):
    with warnings.catch_warnings(action="ignore"):  # their deprecations are their own
        return importlib.import_module(name)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compat")
    with Shop(str(folder / "books.db")) as shop:
        shop.terms(catalog(meter='aggregation = "sum"\nvalue = "value"'))
        with Process(shop.at("03-20"), folder, "--no-scheduler") as running:
            yield running.site


class Vendor:
    """A customer of their own, known to the vendor as `theirs`, whose March soon ends."""

    def __init__(self, site, name):
        self.site, self.shop, self.url = site, site.shop, f"{site.url}/compat/{name}"
        self.customer, self.key = f"customer{next(_customers)}", site.key("ingest")
        self.theirs = f"{name}_{self.customer}"
        self.shop.at("03-20").customers.add(self.customer, external_ids={name: self.theirs})
        self.shop.subscriptions.add(self.customer, "basic", start="2026-03-01")

    def invoiced(self):
        assert [
            conflict
            for conflict in self.shop.events.conflicts()
            if conflict.customer == self.customer
        ] == []
        self.shop.at("04-02").close("2026-04-01", force=True, reason="a test")
        (invoice,) = self.shop.invoices.list(self.customer)
        return str(invoice.total)


def stripe_client(url, key):
    everywhere = dict.fromkeys(["api", "connect", "files", "meter_events"], url)
    return sdk("stripe").StripeClient(key, base_addresses=everywhere)


def test_stripe(server):
    vendor, stripe = Vendor(server, "stripe"), sdk("stripe")
    client = stripe_client(vendor.url, vendor.key)

    def event(value, **more):
        payload = {"stripe_customer_id": vendor.theirs, "value": str(value), "model": "a&b [x]"}
        return {"event_name": "use", "payload": payload, **more}

    v1, v2 = client.v1.billing, client.v2.billing
    stream = stripe_client(vendor.url, v2.meter_event_session.create().authentication_token)
    for _ in range(2):
        made = v1.meter_events.create(event("1.25", identifier="a", timestamp=MARCH_10))
        assert (made.identifier, made.timestamp) == ("a", MARCH_10)
        v1.meter_events.create(event(2), {"idempotency_key": "shared-by-retries"})
        made = v2.meter_events.create(event(4, identifier="b", timestamp="2026-03-10T00:00:00Z"))
        assert made.object == "v2.billing.meter_event"
        batch = [event(8, identifier="c", timestamp=MARCH_10), event(100, identifier="d")]
        stream.v2.billing.meter_event_stream.create(
            {"events": [*batch, event(200, identifier="e")]}
        )
        for version, name in ((v1, "d"), (v2, "e")):
            cancel = {"event_name": "use", "type": "cancel", "cancel": {"identifier": name}}
            assert version.meter_event_adjustments.create(cancel).status == "complete"
    with pytest.raises(stripe.InvalidRequestError, match="customer: is blank"):
        v1.meter_events.create({"event_name": "use", "payload": {"value": "1"}})
    with pytest.raises(stripe.AuthenticationError):  # a session's token is for the stream alone
        stream.v1.billing.meter_events.create(event(1))
    another_source = stripe_client(vendor.url, server.key("ingest"))
    with pytest.raises(stripe.InvalidRequestError, match="has sent no"):
        another_source.v1.billing.meter_event_adjustments.create(
            {"event_name": "use", "type": "cancel", "cancel": {"identifier": "a"}}
        )
    stored = vendor.shop.events.list(customer=vendor.customer)[0]
    assert stored.data == {"value": "1.25", "model": "a&b [x]"}
    assert vendor.invoiced() == "15.25"


def test_openmeter(server):
    vendor, models = Vendor(server, "openmeter"), sdk("openmeter.models")

    def event(name, value, **more):
        fields = {"source": "app", "specversion": "1.0", "type": "use", "subject": vendor.theirs}
        return models.Event(id=name, data={"value": value}, **fields, **more)

    with sdk("openmeter").Client(endpoint=vendor.url, token=vendor.key) as client:
        for _ in range(2):
            client.events.ingest_event(event("a", 1.25, time=time("03-10")))
            client.events.ingest_events([event("b", 2), event("c", 4)])
            client.events.ingest_events_json(event("d", "8"))
        with pytest.raises(sdk("corehttp.exceptions").HttpResponseError, match="id: is blank"):
            client.events.ingest_event(event("", 1))
    assert vendor.invoiced() == "15.25"


def test_lago(server):
    vendor, models = Vendor(server, "lago"), sdk("lago_python_client.models")
    address = f"{vendor.url}/"
    client = sdk("lago_python_client.client").Client(
        api_key=vendor.key, api_url=address, ingest_api_url=address
    )

    def event(name, value, **more):
        ids = {"transaction_id": name, "external_subscription_id": vendor.theirs, "code": "use"}
        return models.Event(properties={"value": value}, **ids, **more)

    for _ in range(2):
        assert client.events.create(event("a", 1.25, timestamp=MARCH_10)).transaction_id == "a"
        batch = [event("b", 6, timestamp=f"{MARCH_10}.123"), event("c", "8")]
        client.events.batch_create(models.BatchEvent(events=batch))
    with pytest.raises(sdk("lago_python_client.exceptions").LagoApiError) as refused:
        client.events.create(event("d", 1, timestamp=5))
    assert "before the year 2000" in refused.value.response["error_details"]["base"][0]
    assert vendor.invoiced() == "15.25"


def test_orb(server):
    vendor, orb = Vendor(server, "orb"), sdk("orb")

    def event(name, value, at, who="external_customer_id"):
        fields = {"idempotency_key": name, "event_name": "use", who: vendor.theirs}
        return {**fields, "timestamp": at, "properties": {"value": value}}

    with orb.Orb(api_key=vendor.key, base_url=f"{vendor.url}/v1") as client:
        for _ in range(2):
            batch = [event("a", 1.25, time("03-10")), event("b", 6, "2026-03-11T10:00:00")]
            assert client.events.ingest(events=batch).validation_failed == []
            staged = [event("c", 8, time("03-02"), "customer_id")]
            client.events.ingest(events=staged, backfill_id="orb-history")
        with pytest.raises(orb.BadRequestError) as refused:
            client.events.ingest(events=[event("d", 1, "yesterday")])
    assert refused.value.body["validation_failed"][0]["idempotency_key"] == "d"
    assert vendor.shop.backfills.approve("orb-history", "a test").accepted == 1
    assert vendor.invoiced() == "15.25"


def test_metronome(server):
    vendor, metronome = Vendor(server, "metronome"), sdk("metronome")

    def event(name, value):
        fields = {"transaction_id": name, "customer_id": vendor.theirs, "event_type": "use"}
        return {**fields, "timestamp": "2026-03-10T00:00:00Z", "properties": {"value": value}}

    with metronome.Metronome(bearer_token=vendor.key, base_url=vendor.url) as client:
        for _ in range(2):
            client.v1.usage.ingest(usage=[event("a", "1.25"), event("b", 14)])
        with pytest.raises(metronome.BadRequestError, match="id: is blank"):
            client.v1.usage.ingest(usage=[event("", 1)])
    assert vendor.invoiced() == "15.25"


SENDERS = {"node": ["node", "send.js"], "go": ["go", "run", "."]}


@pytest.mark.sdks
@pytest.mark.parametrize(
    ("language", "name"),
    [
        *(("node", one) for one in ("stripe", "openmeter", "lago", "orb", "metronome")),
        ("go", "stripe"),
    ],
)
def test_an_sdk_in_another_language_is_billed_and_sees_its_failures(server, language, name):
    vendor = Vendor(server, name)

    def send(url, key=vendor.key):
        command = [*SENDERS[language], name, url, key, vendor.theirs]
        folder = ROOT / "tests/sdks" / language
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        return done.returncode, done.stdout

    url = server.url if name == "stripe" else vendor.url
    assert send(url, "mb_unknown") == (1, "failed with 401")
    if name != "stripe":  # its SDKs can be given no path, so each calls an unknown route itself
        for wrong in (f"{server.url}/elsewhere", f"{vendor.url}/v1"):
            assert send(wrong) == (1, "failed with 404")
    assert [send(url), send(url)] == [(0, "")] * 2
    assert vendor.invoiced() == "15.25"


@pytest.mark.parametrize("path", ["/v1/billing/meters", "/compat/stripe/v1/charges", "/healthz"])
def test_an_unknown_route_has_the_key_that_stripes_node_sdk_goes_by(site, path):
    answer = site.ingest.post(path)
    assert answer.status_code in (404, 405)
    assert answer.json()["error"]["type"] == "invalid_request_error"


def as_stripe(site, path="meter_events", **form):
    key = site.ingest.headers["Authorization"].removeprefix("Bearer ")
    return site.ingest.post(f"/compat/stripe/v1/billing/{path}", data=form, auth=(key, ""))


def stripe_form(name, units, customer="cus_1"):
    payload = {"payload[stripe_customer_id]": customer, "payload[units]": units}
    return {"event_name": "use", "identifier": name, **payload}


def test_a_time_that_the_server_filled_in_makes_no_conflict(any_site):
    site = any_site
    for when, units in (("03-20", 5), ("03-20T10:00", 5), ("03-20T20:00", 6)):
        as_stripe(site.at(when), **stripe_form("a", units, "acme")).raise_for_status()
    assert [event.occurred_at for event in site.shop.events.list()] == [time("03-20")]
    assert [conflict.data for conflict in site.shop.events.conflicts()] == [{"units": "6"}]
    cancel = {"event_name": "use", "type": "cancel", "cancel[identifier]": "a"}
    assert "24 hours" in as_stripe(site.at("03-22"), "meter_event_adjustments", **cancel).text


def test_a_retry_across_the_linking_of_an_id_is_not_a_second_event(any_site):
    site = any_site
    as_stripe(site, **stripe_form("early", 1))
    site.shop.customers.change("acme", external_ids=["cus_1"])
    for name in ("early", "later"):
        as_stripe(site, **stripe_form(name, 1))
    site.shop.customers.change("acme", external_ids=["cus_2"])
    site.shop.customers.add("other", external_ids=["cus_1"])
    for name in ("early", "later"):
        as_stripe(site, **stripe_form(name, 1))
    stored = [(event.id, event.customer) for event in site.shop.events.list()]
    assert stored == [("early", "cus_1"), ("later", "acme")]
    assert site.shop.not_billed() == [("no_subscription", None, 1)]


def test_an_external_id_stands_for_one_customer(site):
    site.shop.customers.change("acme", external_ids={"stripe": "cus_1", "crm": "7"})
    taken = site.admin.post("/v1/customers", json={"id": "b", "external_ids": {"stripe": "cus_1"}})
    assert "already stands for acme" in taken.json()["detail"]
    site.shop.customers.add("b", external_ids={"orb": "cus_1", "crm": "7"})
    as_stripe(site, **stripe_form("a", 1), timestamp=MARCH_10)
    assert site.send(use(1, "03-10", "a")) == {"duplicate": 1}  # whichever way it comes
