"""How the books hear of changes at Stripe, and what that costs in reads."""

from datetime import timedelta

import pytest

from fake_stripe import webhook
from meterbook.integrations.payments.processor import Failed
from meterbook.server import routine
from stripe_shop import FIRST, cash, march, still_open, synced

SECRET, PATH = "whsec_test", "/webhooks/stripe"
ALLOCATION = 10_000


@pytest.fixture
def stranger(lite, site, stripe, monkeypatch):
    """With no key. An invoice is open, and the event list is not due to be read for an hour."""
    monkeypatch.setenv("METERBOOK_STRIPE_WEBHOOK_SECRET", SECRET)
    march(lite)
    synced(lite)
    return site.with_key(None)


def after(books, **time):
    books.now += timedelta(**time)
    books.sync.keep_up()
    return cash(books)


def test_events_may_come_twice_and_in_any_order(lite, stripe, stranger):
    stripe.refund(stripe.pay(FIRST), 3000)
    assert after(lite, minutes=1) == 0
    for event in [*stripe.every("event")[::-1], *stripe.every("event")]:
        assert stranger.post(PATH, **webhook(event, SECRET)).status_code == 204
        lite.sync.keep_up()
    assert [str(payment.amount) for payment in lite.payments.list()] == ["100.00", "-30.00"]


def test_a_dispute_names_no_customer_and_is_found_by_its_payment(lite, stripe, stranger):
    paid = stripe.pay(FIRST)
    synced(lite)
    stripe.dispute(paid)
    stranger.post(PATH, **webhook(stripe.every("event")[-1], SECRET))
    assert after(lite, minutes=1) == 0


def test_a_webhook_that_is_lost_is_made_up_for_within_the_hour(lite, stripe, stranger):
    stripe.pay(FIRST)
    assert (after(lite, minutes=59), after(lite, minutes=1)) == (0, 10000)


def test_only_what_stripe_has_signed_lately_is_taken(lite, stripe, stranger, monkeypatch):
    stripe.pay(FIRST)
    good = webhook(event := stripe.every("event")[-1], SECRET)
    for bad in (
        webhook(event, "whsec_other"),
        webhook(event, SECRET, age=301),
        good | {"content": good["content"] + b" "},
        good | {"content": b"\xff"},
        good | {"headers": {}},
        good | {"headers": {"Stripe-Signature": "t=now"}},
        good | {"headers": {"Stripe-Signature": b"t=1,v1=\xe9"}},
    ):
        assert stranger.post(PATH, **bad).status_code == 401
    assert stranger.post(PATH, **webhook([], SECRET)).status_code == 400
    assert stranger.post(PATH, **webhook("x" * (1 << 20), SECRET)).status_code == 413
    assert after(lite, minutes=1) == 0
    monkeypatch.setenv("METERBOOK_STRIPE_WEBHOOK_SECRET", "")
    assert stranger.post(PATH, **webhook(event, "")).status_code == 401


def test_an_event_about_somebody_else_costs_no_read(lite, stripe, stranger):
    event = {"type": "charge.succeeded", "data": {"object": {"customer": "cus_other"}}}
    reads = stripe.reads
    assert stranger.post(PATH, **webhook(event, SECRET)).status_code == 204
    assert (after(lite, minutes=1), stripe.reads) == (0, reads)


def test_events_that_stripe_has_forgotten(lite, stripe):
    march(lite)
    synced(lite)
    stripe.pay(FIRST)
    assert after(lite, days=31) == 10000


def test_more_events_than_a_page_holds(lite, stripe):
    march(lite)
    synced(lite)
    stripe.pay(FIRST)
    for _ in range(150):
        stripe.tell("charge.succeeded", {"customer": "cus_other"})
    assert after(lite, minutes=10) == 10000


def test_a_visit_that_fails_is_tried_again_with_no_new_event(lite, stripe):
    march(lite)
    synced(lite)
    lite.payments.add(FIRST, 40, "transfer")
    stripe.faults = {stripe.posts + 1: "500 before"}
    with pytest.raises(Failed, match="acme: Stripe answered 500"):
        lite.sync.keep_up()
    after(lite, minutes=1)
    assert stripe.asked() == 10000
    after(lite, minutes=1)
    assert stripe.asked() == 6000


def test_the_end_of_a_pending_payment_is_waited_for_without_asking(lite, stripe):
    march(lite)
    synced(lite)
    pending = stripe.debit(FIRST)
    lite.void(FIRST, "a mistake")
    after(lite, minutes=1)
    reads = stripe.reads
    assert (after(lite, minutes=5), stripe.reads) == (0, reads)
    stripe.settle(pending)
    assert (after(lite, minutes=5), stripe.asked()) == (10000, -10000)


def test_the_daily_check_does_not_read_each_transfer(lite, stripe):
    march(lite)
    synced(lite)
    for transfer in range(3):
        lite.payments.add(FIRST, 10, f"transfer {transfer}")
        lite.sync.keep_up()
    reads = stripe.reads
    assert (list(lite.sync.compared()), stripe.reads - reads) == ([], 5)


def test_the_daily_check_first_books_what_has_just_been_paid(lite, stripe):
    march(lite)
    synced(lite)
    stripe.pay(FIRST)
    assert (routine._reconcile(lite), still_open(lite)) == (0, {})


@pytest.mark.parametrize(("secret", "a_month"), [("", 4_740), (SECRET, 1_140)])
def test_the_reads_of_an_idle_month_with_ten_open_invoices(
    lite, stripe, monkeypatch, secret, a_month
):
    monkeypatch.setenv("METERBOOK_STRIPE_WEBHOOK_SECRET", secret)
    march(lite)
    for name in "bcdefghij":
        stripe.emails[f"cus_{name}"] = f"{name}@example.com"
        lite.customers.add(name, external_ids={"stripe": f"cus_{name}"})
        lite.one_offs.charge(name, 5, "setup", now=True, currency="USD")
    synced(lite)
    assert len(stripe.every("invoice", status="open")) == 10
    before = stripe.reads
    for _ in range(24 * 60):  # each day is like this one
        lite.now += timedelta(minutes=1)
        lite.sync.keep_up()
    assert routine._reconcile(lite) == 0
    assert 30 * (stripe.reads - before) == a_month < ALLOCATION
