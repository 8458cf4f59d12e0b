import pytest
from msgspec.structs import fields

from meterbook.core import codec
from meterbook.operations import accounts, contracts
from scenario import use

# As format 0001 stored them, each with the idempotency key that came with its request.
CHECKSUMS = {
    accounts.NewCatalog: "3e1b083b79f7",
    accounts.NewCustomer: "9c031dfb6aa5",
    accounts.CustomerChange: "4980d370404b",
    accounts.NewSubscription: "588c61a35865",
    accounts.SubscriptionChange: "795e9f85c210",
    accounts.Ending: "96288aff4601",
    accounts.Resumption: "6d78099b9609",
    contracts.NewOneOff: "056fb0f0881d",
    contracts.NewCredit: "056fb0f0881d",
    contracts.NewGrant: "de48a2cfec95",
}


@pytest.mark.parametrize("kind", CHECKSUMS)
def test_a_retry_of_a_request_from_before_an_upgrade_is_still_the_same_request(kind):
    like = contracts.NewOneOff if kind is contracts.NewCredit else kind  # which needed as much
    given = {field.name: "x" for field in fields(like) if field.required}
    request = kind(**given | ({"amount": "x"} if kind is contracts.NewGrant else {}))
    assert codec.checksum(request.for_checksum())[:12] == CHECKSUMS[kind]


def test_a_field_that_was_added_later_counts_once_it_is_given():
    requests = (contracts.NewCredit(reason="x", invoice=number) for number in (None, "1", "2"))
    assert len({codec.checksum(request.for_checksum()) for request in requests}) == 3


@pytest.mark.parametrize("route", ["keys", "customers", "events/corrections"])
def test_a_body_that_nests_too_deep_is_a_bad_request(site, route):
    answer = site.admin.post(
        f"/v1/{route}", content=b'{"name":%b%b}' % (b"[" * 3_000, b"]" * 3_000)
    )
    assert (answer.status_code, answer.json()["detail"]) == (400, "the body nests too deep")


def test_a_bad_correction_names_no_option_of_a_command(site):
    site.send(use(1, "03-10", "a"))
    body = {"reason": "recount", "events": [use(2, "03-10", "a"), {"id": "q"}]}
    (problem,) = site.admin.post("/v1/events/corrections", json=body).json()["problems"]
    assert "no customer" in problem["reason"]
    assert "--" not in problem["reason"]


def test_a_webhook_needs_a_port_that_can_exist(site):
    answer = site.admin.post("/v1/webhooks", json={"url": "http://127.0.0.1:99999/"})
    assert (answer.status_code, "99999" in answer.text) == (422, True)
