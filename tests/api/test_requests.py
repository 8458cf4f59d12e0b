import pytest
from msgspec.structs import fields

from meterbook.core import codec
from meterbook.operations import accounts, contracts

# Books hold such checksums, each with the idempotency key that came with its request.
CHECKSUMS = {
    accounts.NewCatalog: "3e1b083b79f7",
    accounts.NewCustomer: "9c031dfb6aa5",
    accounts.CustomerChange: "4980d370404b",
    accounts.NewSubscription: "588c61a35865",
    accounts.SubscriptionChange: "d24b10c3e652",
    accounts.Ending: "96288aff4601",
    accounts.Resumption: "6d78099b9609",
    contracts.NewOneOff: "056fb0f0881d",
    contracts.NewCredit: "ddeda0134312",
    contracts.NewGrant: "de48a2cfec95",
}


@pytest.mark.parametrize("kind", CHECKSUMS)
def test_a_retry_of_a_request_from_before_an_upgrade_is_still_the_same_request(kind):
    request = kind(**{field.name: "x" for field in fields(kind) if field.required})
    assert codec.checksum(request)[:12] == CHECKSUMS[kind]
