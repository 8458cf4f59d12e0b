"""Books that are linked to the fake Stripe."""

from datetime import timedelta
from fractions import Fraction

import pytest

import fake_stripe
from meterbook.integrations.stripe import client
from scenario import SIGNED, catalog, use

LINKED = 'external_ids = { stripe = "cus_acme" }'
SYNC = "[sync.stripe]"
AUTOMATIC = f'{SYNC}\ncollection = "charge_automatically"'
FIRST, SECOND = "INV-000001", "INV-000002"


@pytest.fixture(name="stripe")
def stripe_fixture(monkeypatch, request):
    monkeypatch.setattr(client, "_BETWEEN_REQUESTS", 0)
    monkeypatch.setattr(client, "_BACKOFF", (0.01, 0.01, 0.05))
    with fake_stripe.running() as fake:
        for name in {"lite", "shop"} & set(request.fixturenames):
            books = request.getfixturevalue(name)
            fake.clock = lambda books=books: books.now.timestamp()
        monkeypatch.setenv("METERBOOK_STRIPE_KEY", "sk_test_1")
        monkeypatch.setenv("METERBOOK_STRIPE_URL", fake.url)
        monkeypatch.delenv("METERBOOK_STRIPE_WEBHOOK_SECRET", raising=False)
        yield fake


def march(shop, units=100, **terms):
    shop.terms(catalog(**{"customer": LINKED, "more": SYNC, "meter": SIGNED} | terms))
    shop.send(use(units, "03-10", id="march"))
    return shop.invoice_on("04-02")


def sync(shop, *numbers, **how):
    return shop.sync.run("stripe", *numbers, **how)


def synced(shop):
    """Twice, and well apart, so that no old event leads to the next visit by luck."""
    for _ in range(2):
        shop.now += timedelta(minutes=20)
        result = sync(shop)
        assert (result.failed, result.problem) == ([], None)


def reissued(shop, number=FIRST):
    shop.customers.change("acme", name=f"Acme Ltd, after {number}")
    return shop.reissue(number, "wrong name")


def cash(shop):
    """In cents, as are the others."""
    return sum(Fraction(payment.amount) for payment in shop.payments.list()) * 100


def still_open(shop):
    return {owed.number: Fraction(owed.open) * 100 for owed in shop.receivables()}


def differences(shop):
    return [
        (its.where.removesuffix(" at stripe"), its.recomputed, its.stored)
        for its in shop.reconcile().diffs
    ]
