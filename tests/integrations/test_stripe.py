"""The official SDK, against a stateful fake on loopback."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from itertools import count

import pytest

import fake_stripe
from meterbook import Books, Refused
from meterbook.core.periods import Span
from meterbook.integrations.payments.processor import OutgoingLine, folded
from meterbook.integrations.stripe import processor as connector
from scenario import SIGNED, Shop, catalog, start, time, use

LINKED = 'external_ids = { stripe = "cus_acme" }'
SYNC = "[sync.stripe]"


@pytest.fixture
def stripe(monkeypatch):
    monkeypatch.setattr(connector, "_BETWEEN_REQUESTS", 0)
    monkeypatch.setattr(connector, "_BACKOFF", (0.01, 0.01, 0.05))
    with fake_stripe.running() as fake:
        monkeypatch.setenv("METERBOOK_STRIPE_KEY", "sk_test_1")
        monkeypatch.setenv("METERBOOK_STRIPE_URL", fake.url)
        yield fake


def march(shop, units=100, **terms):
    shop.terms(catalog(**{"customer": LINKED, "more": SYNC, "meter": SIGNED} | terms))
    shop.send(use(units, "03-10", id="march"))
    return shop.invoice_on("04-02")


def sync(shop, *numbers, **how):
    return shop.sync.run("stripe", *numbers, **how)


def test_an_adjustment_keeps_its_own_period_and_the_payment_comes_back(shop, stripe):
    march(shop, customer=f'{LINKED}\ntax = "10%"')
    shop.webhooks.add("https://example.com/hook", topics=["invoice.paid"])
    shop.send(use(12, "03-30"), use(50, "04-10"))
    shop.close_on("05-02")
    planned = sync(shop, dry_run=True).planned
    assert ([str(one.total) for one in planned], stripe.requests) == (["110.00", "68.20"], [])
    assert [one.state for one in sync(shop).sent] == ["open", "open"]
    (april,) = stripe.every("invoice", number="INV-000002")
    first, second, third = (int(time(f"0{month}-01").timestamp()) for month in (3, 4, 5))
    assert [
        (one["amount"], int(one["period"]["start"]), int(one["period"]["end"]) + 1)
        for one in stripe.every("invoiceitem", invoice=april["id"])
    ] == [(5000, second, third), (1200, first, second), (620, second, third)]
    assert (april["auto_advance"], april["days_until_due"]) == ("true", "30")
    stripe.pay("INV-000001")
    again = sync(shop)
    assert (again.sent, [(one.number, one.state) for one in again.settled]) == (
        [],
        [("INV-000001", "paid")],
    )
    assert [one.number for one in shop.sync.list()] == ["INV-000002"]
    assert [webhook.waiting for webhook in shop.webhooks.list()] == [1]
    assert shop.reconcile().diffs == []


def invoice_and_credit_note(shop):
    march(shop, plan="fee = 5", policy='adjustments = "amendment"')
    shop.send(use(-10, "03-11"))
    shop.close_on("04-03")


BOTH = [("INV-000001", "invoice", "open", 10500), ("CN-000001", "credit_note", "issued", 1000)]
STEPS = 5  # the draft, two items, finalizing, and the credit note


@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.parametrize("fault", ["lose", "500 before", "500 after", "429"])
def test_a_fault_at_each_step_leaves_one_right_document(lite, stripe, tmp_path, fault, forgets):
    invoice_and_credit_note(lite)
    for step in range(1, STEPS + 1):
        lite.backup(copy := tmp_path / f"{step}.db")
        stripe.objects, stripe.keys, stripe.requests, stripe.faults = {}, {}, [], {step: fault}
        with Shop(str(copy)).at("04-04") as shop:
            assert len(sync(shop).failed) == fault.startswith("500")
            assert not stripe.faults
            if forgets:
                stripe.keys.clear()
            assert not sync(shop).failed
            assert stripe.documents() == BOTH
            assert [one.state for one in shop.sync.list(all=True)] == ["open", "credited"]


class Crash(BaseException):
    pass


@pytest.mark.parametrize("forgets", [False, True])
def test_a_crash_after_each_request(lite, stripe, tmp_path, monkeypatch, forgets):
    invoice_and_credit_note(lite)
    call = connector.StripeProcessor._call
    for step in count(1):

        def crashing(*arguments, step=step, **options):
            answer = call(*arguments, **options)
            if len(stripe.requests) == step:
                raise Crash
            return answer

        monkeypatch.setattr(connector.StripeProcessor, "_call", crashing)
        lite.backup(copy := tmp_path / f"{step}.db")
        stripe.objects, stripe.keys, stripe.requests = {}, {}, []
        with Shop(str(copy)).at("04-04") as shop:
            try:
                sync(shop)
                break
            except Crash:
                if forgets:
                    stripe.keys.clear()
            assert not sync(shop).failed
            assert stripe.documents() == BOTH
    assert step > 2 * STEPS


def test_the_command_is_killed_once_stripe_has_finalized(lite, stripe):
    invoice_and_credit_note(lite)
    prelude = (
        "import os; from meterbook.integrations.payments.sending import Sending\n"
        "Sending._record = lambda *_: os.kill(os.getpid(), 9)"
    )
    with start(lite, "sync", "stripe", prelude=prelude) as killed:
        assert killed.wait() == -9
    assert stripe.documents() == BOTH[:1]
    stripe.keys.clear()
    with start(lite, "sync", "stripe") as again:
        assert "Sent 2 documents." in again.stdout.read()
    assert stripe.documents() == BOTH


def test_runs_at_once_and_restored_books_create_nothing_twice(lite, stripe, tmp_path):
    invoice_and_credit_note(lite)
    lite.backup(copy := tmp_path / "before.db")
    with ThreadPoolExecutor(4) as pool:
        assert not any(one.failed for one in pool.map(sync, [lite] * 4))
    stripe.keys.clear()
    with Shop(str(copy)).at("04-04") as restored:
        assert len(sync(restored).sent) == 2
    assert stripe.documents() == BOTH


def test_300_lines_are_folded(lite, stripe):
    lite.terms(catalog(customer=f'{LINKED}\ntax = "10%"', more=SYNC))
    for n in range(1, 301):
        lite.one_offs.charge("acme", n, "work")
    assert len(lite.invoice_on("04-02").lines) == 301
    sync(lite)
    assert stripe.documents() == [("INV-000001", "invoice", "open", 4_966_500)]
    *_, rest, tax = items = stripe.every("invoiceitem")
    assert (len(items), rest["description"], tax["amount"]) == (250, "52 more lines", 451_500)


def test_folding_keeps_periods_apart_while_there_is_room():
    days = [Span(time(f"03-0{n}"), time(f"03-0{n + 1}")) for n in (1, 2, 3)]
    lines = [OutgoingLine("line", Decimal(1), day) for day in days for _ in range(3)]
    assert [(one.amount, one.period) for one in folded(lines, 3)] == [(3, day) for day in days]
    last_two = Span(days[1].start, days[2].end)
    assert [(one.amount, one.period) for one in folded(lines, 2)] == [(3, days[0]), (6, last_two)]


@pytest.mark.parametrize(
    ("currency", "units", "total", "state"),
    [
        ("JPY", 1234, 1234, "open"),
        ("ISK", 1234, 123400, "open"),
        ("KWD", "1.23", 1230, "open"),
        ("USD", 0, 0, "paid"),
        ("USD", "0.30", 30, "carried"),
        ("USD", -7, -700, "credited"),
    ],
)
def test_currencies_and_odd_totals(lite, stripe, currency, units, total, state):
    march(lite, units, currency=currency)
    assert [one.state for one in sync(lite).sent] == [state]
    assert [document[3] for document in stripe.documents()] == [total]
    assert lite.reconcile().diffs == []


@pytest.mark.parametrize(("currency", "units"), [("KWD", "1.234"), ("MGA", "1.20")])
def test_what_cannot_be_sent_exactly_waits_for_a_person(lite, stripe, currency, units):
    march(lite, units, currency=currency)
    lite.one_offs.charge("acme", 60, "setup", now=True)
    result = sync(lite)
    assert (f"exactly {units} {currency}" in result.failed[0].error, result.waiting) == (True, 1)
    lite.sync.skip("INV-000001", "paid by transfer")
    assert [one.number for one in sync(lite).sent] == ["INV-000002"]


@pytest.mark.parametrize(("paid", "state"), [(False, "open"), (True, "paid")])
def test_a_reissue_is_paid_for_once(lite, stripe, paid, state):
    march(lite)
    sync(lite)
    if paid:
        stripe.pay("INV-000001")
    lite.customers.change("acme", name="Acme Ltd")
    lite.reissue("INV-000001", "wrong name")
    sync(lite)
    assert stripe.documents()[1:] == [
        ("CN-000001", "credit_note", "issued", 10000),
        ("INV-000002", "invoice", state, 10000),
    ]
    assert stripe.balances["cus_acme"] == 0


def test_a_credit_larger_than_its_invoice_goes_to_the_balance(lite, stripe):
    march(lite, 1, policy='adjustments = "amendment"\nreview_floor = 100')
    lite.send(use(-30, "03-11"))
    lite.close_on("04-03")
    sync(lite)
    assert stripe.documents()[1] == ("CN-000001", "invoice", "paid", -3000)


def test_one_customers_failure_stops_no_other_and_the_scheduler_backs_off(lite, stripe):
    lite.terms(catalog(customer=LINKED, more=SYNC))
    lite.customers.add("aaa", external_ids={"stripe": "cus_typo"})
    lite.subscriptions.add("aaa", "basic", start="2026-03-01")
    lite.close_on("04-02")
    assert lite.sync.keep_up() == 1
    asked = len(stripe.requests)
    assert (lite.sync.keep_up(), len(stripe.requests)) == (0, asked)
    for _ in range(3):
        lite.now += timedelta(hours=9)
        lite.sync.keep_up()
    assert "No such customer: 'cus_typo'" in lite.alerts()[0].message
    assert [difference.where for difference in lite.reconcile().diffs] == ["INV-000001 at stripe"]
    lite.customers.change("aaa", external_ids={"stripe": "cus_other"})
    assert [one.customer for one in sync(lite).sent] == ["aaa"]


def test_a_draft_that_was_changed_or_deleted_at_stripe(lite, stripe):
    march(lite)
    stripe.faults = {3: "500 before"}
    sync(lite)
    (draft,) = stripe.every("invoice")
    draft["total"] += 1
    assert "comes to 100.01 at Stripe" in sync(lite).failed[0].error
    stripe.objects.clear()
    sync(lite)
    assert stripe.documents() == [("INV-000001", "invoice", "open", 10000)]


def test_reconcile_compares_both_sides(lite, stripe):
    march(lite)
    for amount in (1, 2):
        lite.one_offs.charge("acme", amount, "extra", now=True)
    sync(lite)
    first, second, third = stripe.every("invoice")
    first["total"], second["status"] = 9999, "void"
    third["metadata"]["meterbook_number"] = "INV-000077"
    assert [
        (difference.where[:10], difference.recomputed, difference.stored)
        for difference in lite.reconcile().diffs
    ] == [
        ("INV-000001", "100.00 USD", f"99.99 USD as {first['id']}"),
        ("INV-000002", "1.00 USD", "void"),
        ("INV-000003", "2.00 USD", "missing"),
        ("INV-000077", None, f"2.00 USD as {third['id']}"),
    ]


def test_linking_a_customer_sends_nothing_from_before(lite, stripe):
    march(lite, customer="")
    lite.customers.change("acme", external_ids={"stripe": "cus_acme"})
    assert (sync(lite).never_queued, stripe.documents()) == (1, [])
    assert sync(lite, since="2026-04-03").sent == []
    assert len(sync(lite, "INV-000001", dry_run=True).planned) == 1
    assert len(sync(lite, since="2026-04-01").sent) == 1


def test_an_outage_delays_no_close_and_loses_nothing(lite, stripe, monkeypatch):
    with fake_stripe.running() as gone:
        monkeypatch.setenv("METERBOOK_STRIPE_URL", gone.url)
    march(lite)
    assert sync(lite).failed[0].error == "Stripe cannot be reached"
    assert lite.invoice_on("05-02").number == "INV-000002"
    monkeypatch.setenv("METERBOOK_STRIPE_URL", stripe.url)
    assert len(sync(lite).sent) == 2


@pytest.mark.parametrize(
    ("key", "more", "cause"),
    [
        ("sk_live_1", SYNC, "sandbox, and the key for stripe is a live one"),
        ("rk_live_1", SYNC, "live one"),
        ("", SYNC, "set METERBOOK_STRIPE_KEY"),
        ("sk_test_1", "", r"the catalog has no \[sync.stripe\]"),
    ],
)
def test_refusals(lite, stripe, monkeypatch, key, more, cause):
    march(lite, more=more)
    monkeypatch.setenv("METERBOOK_STRIPE_KEY", key)
    with pytest.raises(Refused, match=cause):
        sync(lite)
    lite.reconcile()
    assert stripe.requests == []


def reissued(shop):
    shop.customers.change("acme", name="Acme Ltd")
    shop.reissue("INV-000001", "wrong name")


def test_a_cancellation_is_found_again_once_its_invoice_shows_as_credited(lite, stripe):
    march(lite)
    sync(lite)
    reissued(lite)
    stripe.faults[stripe.posts + 1] = "500 after"
    assert [one.state for one in sync(lite).settled] == ["credited"]
    sync(lite)
    assert [document[1:] for document in stripe.documents()[1:]] == [
        ("credit_note", "issued", 10000),
        ("invoice", "open", 10000),
    ]


def test_a_reissue_of_what_is_void_at_stripe_is_collected(lite, stripe):
    march(lite)
    sync(lite)
    stripe.every("invoice")[0]["status"] = "void"
    reissued(lite)
    assert [one.state for one in sync(lite).sent] == ["skipped", "open"]


def test_a_reissue_of_what_was_settled_another_way_is_not_sent(lite, stripe):
    march(lite)
    lite.sync.skip("INV-000001", "paid by transfer")
    reissued(lite)
    assert (sync(lite).sent, stripe.documents()) == ([], [])


def test_reconcile_sees_a_skipped_document_that_reached_stripe(lite, stripe):
    march(lite)
    stripe.faults = {3: "500 after"}
    sync(lite)
    lite.sync.skip("INV-000001", "paid by transfer")
    assert lite.reconcile().diffs[0].stored.startswith("skipped here, but open there")


def test_what_a_test_key_sent_has_not_been_sent(tmp_path, stripe, monkeypatch):
    with Books(tmp_path / "live.db", clock=lambda: time("2020-04-02")) as books:
        books.apply_text(catalog(customer=LINKED, more=SYNC))
        books.one_offs.charge("acme", 5, "setup", now=True)
        sync(books)
        stripe.objects, stripe.keys = {}, {}
        monkeypatch.setenv("METERBOOK_STRIPE_KEY", "sk_live_1")
        assert sync(books).never_queued == 1
        assert [one.live for one in sync(books, "INV-000001").sent] == [True]
        monkeypatch.setenv("METERBOOK_STRIPE_KEY", "sk_test_1")
        with pytest.raises(Refused, match="give a live key"):
            sync(books)
