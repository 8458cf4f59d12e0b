"""Checks over HTTP, and the scopes for a gateway and for signing customers up."""

import time
from concurrent.futures import ThreadPoolExecutor

from scenario import catalog, first_on, totals, use
from served import Process, counted, eventually


def ask(client, **asked):
    answer = client.post("/v1/checks", json={"customer": "acme", **asked})
    assert answer.status_code == 200, answer.text
    return answer.json()


def test_a_check_counts_what_any_writer_stored_over_a_second_ago(any_site):
    site = any_site
    site.shop.customers.change("acme", spend_limit=10)
    assert ask(site.gateway) == {
        "allowed": True,
        "reason": None,
        "detail": None,
        "remaining": "10.00",
        "currency": "USD",
        "remaining_quantity": None,
        "reserved_until": None,
        "as_of": "2026-03-20T00:00:00Z",
    }
    site.shop.send(use(4, "03-19"))
    assert counted(site.gateway.post("/v1/events", json=use(6, "03-19"))) == {"accepted": 1}
    time.sleep(1)
    assert ask(site.gateway)["reason"] == "spend_limit"


def test_what_is_changed_through_a_server_shows_in_its_next_check(site):
    site.admin.patch("/v1/customers/acme", json={"prepaid_only": True}).raise_for_status()
    assert ask(site.gateway)["reason"] == "balance"
    site.admin.post("/v1/prepaid", json={"customer": "acme", "amount": "10", "reason": "top-up"})
    assert ask(site.gateway)["remaining"] == "10.00"
    assert ask(site.gateway, reserve="4", request_id="a")["remaining"] == "6.00"
    assert ask(site.gateway)["remaining"] == "6.00"
    site.send(use(1, "03-20", request_id="a"))
    assert ask(site.gateway, reserve="9", request_id="b")["allowed"]
    released = site.gateway.post("/v1/checks/release", json={"customer": "acme", "request_id": "b"})
    assert released.json() == {"released": True}
    assert ask(site.gateway)["remaining"] == "9.00"


def test_a_gateway_key_reads_nothing_and_holds_no_close_until_it_has_sent(site):
    assert ask(site.gateway)["allowed"]
    paths = "customers", "usage", "invoices", "prepaid"
    assert {site.gateway.get(f"/v1/{path}").status_code for path in paths} == {403}
    for client in (site.read, site.approve):
        assert client.post("/v1/checks", json={"customer": "acme"}).status_code == 403
    assert totals(site.shop.close_on("04-02")) == ["0.00"]
    site.at("04-20").gateway.post("/v1/events", json=use(1, "04-20"))
    assert totals(site.shop.close_on("05-02")) == []
    site.admin.post("/v1/keys/gateway/revoke").raise_for_status()
    assert site.gateway.post("/v1/checks", json={"customer": "acme"}).status_code == 401


def test_a_mistake_in_a_check_is_named(site):
    for asked, status, words in [
        ({"reserve": "1"}, 422, "needs `request_id`"),
        ({"reserve": 0.1, "request_id": "r"}, 400, "reserve"),
        ({"features": "sso"}, 400, "features"),
        ({"meter": "unit"}, 422, "did you mean 'units'"),
    ]:
        answer = site.gateway.post("/v1/checks", json={"customer": "acme", **asked})
        assert (answer.status_code, words in answer.json()["detail"]) == (status, True)


def test_a_check_knows_what_a_rate_card_prices(site):
    card = """
        [rate_cards.models]
        currency = "USD"
        rows = [{ model = "small*", units = 2 }]
        [plans.listed]
        extends = "basic"
        prices = []
        rate_cards = ["models"]
        spend_limit = 10
        [customers.bolt]
        subscriptions = [{ plan = "listed", start = 2026-03-01 }]
    """
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
    price = 'price = 1, where = { model = "own" }'
    site.shop.terms(catalog(price, meter=meter, more=card), retroactive=True)
    asked = {"customer": "bolt", "meter": "units"}
    answers = [ask(site.gateway, **asked, dimensions={"model": its}) for its in ("small-2", "huge")]
    assert [answer["reason"] for answer in answers] == [None, "unpriced"]


def test_a_subscribe_key_signs_customers_up_and_touches_no_price_or_past(site):
    client, new = site.subscribe, {"customer": "bolt"}
    assert client.post("/v1/customers", json={"id": "bolt", "spend_limit": "5"}).is_success
    assert client.post("/v1/subscriptions", json=new | {"plan": "basic"}).is_success
    assert client.post("/v1/subscriptions/end", json=new | {"at": "period-end"}).is_success
    assert client.get("/v1/subscriptions", params=new).json()["data"][0]["plan"] == "basic"
    refused = [
        client.post("/v1/subscriptions/end", json=new | {"retroactive": True}),
        client.post("/v1/subscriptions/override", json=new | {"discount": "100%"}),
        client.post("/v1/prepaid", json=new | {"amount": "5", "reason": "mine"}),
        client.post("/v1/subscriptions/change", json=new | {"discount": "100%"}),
        client.post("/v1/subscriptions", json=new | {"plan": "basic", "bill_from": "2099-01-01"}),
        client.patch("/v1/customers/bolt", json={"hold": True}),
        client.put("/v1/catalog", json={"toml": ""}),
        client.get("/v1/invoices"),
    ]
    assert {answer.status_code for answer in refused} == {403}


@first_on("postgresql")
def test_two_servers_allow_ten_requests_for_ten_and_top_up_once(shop, tmp_path):
    shop.terms(catalog(customer="prepaid_only = true"))
    shop.at("03-20").prepaid.add("acme", 10, "top-up")
    key = shop.keys.create("gateway", "gateway").key
    with Process(shop, tmp_path) as first, Process(shop, tmp_path) as second:
        clients = [server.site.with_key(key) for server in (first, second)]

        def serve(number):
            if ask(clients[number % 2], reserve="1.00", request_id=f"r{number}")["allowed"]:
                event = use(1, "03-20", request_id=f"r{number}")
                counted(clients[number % 3 % 2].post("/v1/events", json=event))

        with ThreadPoolExecutor(16) as threads:
            list(threads.map(serve, range(120)))
        assert str(shop.usage("acme")[0].spend) == "10.00"
        shop.customers.change("acme", top_up={"below": 5, "amount": 20, "cap": 100})
        eventually(lambda: all(ask(client)["remaining"] == "20.00" for client in clients))
    assert [str(invoice.total) for invoice in shop.invoices.list()] == ["10.00", "20.00"]
