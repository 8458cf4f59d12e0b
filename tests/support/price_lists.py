"""Short ways to write a catalog with a rate card, and to check what it billed."""

from meterbook import verify_bundle
from scenario import ANY_SIZE

LARGE = '{ model = "large", units = 3 }, { model = "small", units = 1 },'


def with_card(
    rows=None,
    *,
    card="",
    plan="",
    customer="",
    subscription="",
    more="",
    aggregation="sum",
    start="2026-03-01",
):
    """One meter with the dimensions `model` and `tier`, one plan, and the customer acme."""
    return f"""
        [policy]
        {ANY_SIZE}
        review_above = "1000%"
        [meters.units]
        event = "use"
        aggregation = "{aggregation}"
        value = "units"
        dimensions = ["model", "tier"]
        description = "Units"
        [rate_cards.list]
        currency = "USD"
        {"" if rows is None else f"rows = [{rows}]"}
        {card}
        [plans.basic]
        currency = "USD"
        rate_cards = ["list"]
        {plan}
        [customers.acme]
        {customer}
        [[customers.acme.subscriptions]]
        plan = "basic"
        start = {start}
        {subscription}
        {more}
    """


def amounts(invoice):
    return [str(line.amount) for line in invoice.lines]


def listed(invoice):
    return [(line.description, str(line.amount)) for line in invoice.lines]


def assert_proven(shop, folder):
    """Every document follows from the log, in the books and in its bundle."""
    assert (list(shop.verify().mismatches), shop.reconcile().diffs) == ([], [])
    for invoice in shop.invoices.list():
        shop.evidence(invoice.number, bundle := folder / "proof.zip")
        assert list(verify_bundle(bundle).mismatches) == []
        bundle.unlink()
