"""The official SDK, against a stateful fake on loopback."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from itertools import count

import pytest

import fake_stripe
from meterbook import Books, Refused
from meterbook.core.periods import Span
from meterbook.integrations.payments.lines import OutgoingLine, folded
from meterbook.integrations.stripe import client
from scenario import SIGNED, Shop, catalog, start, time, use
from stripe_shop import (
    AUTOMATIC,
    FIRST,
    LINKED,
    SECOND,
    SYNC,
    differences,
    march,
    reissued,
    still_open,
    sync,
    synced,
)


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
    ] == [(5000, second, third), (1200, first, second)]
    assert (april["auto_advance"], april["total"]) == (True, 6820)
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
STEPS = 8  # the draft, two items, holding it, finalizing, the credit note, the email, the release


@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.parametrize("fault", ["lose", "500 before", "500 after", "429"])
def test_a_fault_at_each_step_leaves_one_right_document(lite, stripe, tmp_path, fault, forgets):
    invoice_and_credit_note(lite)
    for step in range(1, STEPS + 1):
        lite.backup(copy := tmp_path / f"{step}.db")
        stripe.objects, stripe.keys, stripe.requests, stripe.faults = {}, {}, [], {step: fault}
        with Shop(str(copy)).at("04-04") as shop:
            result = sync(shop)
            assert bool(result.failed or result.problem) == fault.startswith("500")
            assert not stripe.faults
            if forgets:
                stripe.keys.clear()
            assert not sync(shop).failed
            assert stripe.documents() == BOTH
            assert [one.state for one in shop.sync.list(all=True)] == ["open", "credited"]
            assert stripe.invoice(FIRST)["auto_advance"]


class Crash(BaseException):
    pass


@pytest.mark.parametrize("forgets", [False, True])
def test_a_crash_after_each_request(lite, stripe, tmp_path, monkeypatch, forgets):
    invoice_and_credit_note(lite)
    call = client.Client.call
    for step in count(1):

        def crashing(*arguments, step=step, **options):
            answer = call(*arguments, **options)
            if len(stripe.requests) == step:
                raise Crash
            return answer

        monkeypatch.setattr(client.Client, "call", crashing)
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
        "import os; from meterbook.integrations.payments.visit import Visit\n"
        "Visit._record = lambda *_: os.kill(os.getpid(), 9)"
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
    *_, rest = items = stripe.every("invoiceitem")
    assert (len(items), rest["description"]) == (250, "51 more lines")
    assert [tax["amount"] for tax in stripe.invoice(FIRST)["total_taxes"]] == [451_500]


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
    assert stripe.balance() == 0


def test_a_credit_larger_than_its_invoice_goes_to_the_balance(lite, stripe):
    march(lite, 1, policy='adjustments = "amendment"\nreview_floor = 100')
    sync(lite)
    lite.send(use(-30, "03-11"))
    lite.close_on("04-03")
    sync(lite)
    assert stripe.documents()[1] == ("CN-000001", "credit_note", "issued", 100)
    assert (stripe.asked(), still_open(lite), differences(lite)) == (-2900, {FIRST: -2900}, [])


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


def test_a_cancellation_is_found_again_once_its_invoice_shows_as_credited(lite, stripe):
    march(lite)
    sync(lite)
    reissued(lite)
    stripe.faults[stripe.posts + 1] = "500 after"
    assert sync(lite).failed
    assert [one.state for one in sync(lite).settled] == ["credited"]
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


def test_our_own_dates_are_sent(lite, stripe):
    march(lite)
    sync(lite.at("04-20"))
    invoice = stripe.invoice(FIRST)
    assert int(invoice["effective_at"]) == time("04-02").timestamp()
    assert invoice["due_date"] == time("05-02T23:59:59").timestamp()


def test_an_invoice_that_is_already_overdue_is_due_on_the_day_that_it_is_sent(lite, stripe):
    march(lite)
    sync(lite.at("05-20T09:00"))
    invoice = stripe.invoice(FIRST)
    assert invoice["due_date"] == time("05-20T23:59:59").timestamp()
    assert invoice["description"].endswith("It was due on 2026-05-02.")


WITH_TAX_ID = f'{LINKED}\ntax_id = "DE136695976"'
RATES = f"""{SYNC}
[tax_rates.vat]
description = "VAT"
rate = "19%"
[tax_rates.gst]
description = "GST"
rate = "5%"
[tax_rates.qst]
description = "QST"
rate = "9.975%"
[tax_rates.reverse]
description = "VAT"
exemption = "reverse_charge"
"""


def taxes(stripe, document):
    return [
        (
            stripe.find(tax["tax_rate_details"]["tax_rate"])["display_name"],
            *(tax[key] for key in ("tax_behavior", "taxable_amount", "amount")),
        )
        for tax in document["total_taxes"]
    ]


@pytest.mark.parametrize(
    ("tax", "plan", "total", "expected"),
    [
        ('"10%"', "", 1106, [("Tax", "exclusive", 1005, 101)]),
        ('"vat"', "", 1196, [("VAT", "exclusive", 1005, 191)]),
        ('"vat"', "prices_include_tax = true", 1005, [("VAT", "inclusive", 845, 160)]),
        (
            '["gst", "qst"]',
            "",
            1155,
            [("GST", "exclusive", 1005, 50), ("QST", "exclusive", 1005, 100)],
        ),
        ('"reverse"', "", 1005, [("VAT", "exclusive", 1005, 0)]),
    ],
)
def test_tax_is_sent_as_tax_and_taken_back_as_tax(lite, stripe, tax, plan, total, expected):
    march(
        lite,
        "10.02",
        customer=f"{WITH_TAX_ID}\ntax = {tax}",
        plan=f'fee = "0.03"\n{plan}',
        more=RATES,
    )
    synced(lite)
    invoice = stripe.invoice(FIRST)
    assert [item["amount"] for item in stripe.every("invoiceitem")] == [3, 1002]
    assert (invoice["total"], taxes(stripe, invoice)) == (total, expected)
    is_reverse_charge = invoice["total_taxes"][0]["taxability_reason"] == "reverse_charge"
    assert is_reverse_charge == (tax == '"reverse"')
    lite.void(FIRST, "a mistake")
    synced(lite)
    (note,) = stripe.every("credit_note")
    assert (note["total"], taxes(stripe, note)) == (total, expected)
    assert (stripe.asked(), differences(lite)) == (0, [])


@pytest.mark.parametrize("is_paid", [False, True])
def test_a_reissue_under_reverse_charge_with_a_credit_note(lite, stripe, is_paid):
    march(lite, customer=f'{WITH_TAX_ID}\ntax = "vat"', more=RATES)
    lite.one_offs.credit(None, 10, "goodwill", invoice=FIRST)
    synced(lite)
    assert stripe.asked() == 10710
    if is_paid:
        stripe.pay(FIRST)
    lite.customers.change("acme", tax="reverse")
    lite.reissue(FIRST, "they have a VAT id", retax=True)
    synced(lite)
    left = 9000 - 10710 * is_paid
    assert (stripe.asked(), still_open(lite), differences(lite)) == (left, {SECOND: left}, [])


def test_stripe_is_given_our_email_address_only_if_it_has_none(lite, stripe):
    stripe.emails["cus_acme"] = None
    march(lite)
    assert "give acme an email" in sync(lite).failed[0].error
    lite.customers.change("acme", email="pay@acme.example")
    assert len(sync(lite).sent) == 1
    lite.customers.change("acme", email="new@acme.example")
    lite.one_offs.charge("acme", 5, "setup", now=True)
    synced(lite)
    assert stripe.emails["cus_acme"] == "pay@acme.example"


def test_an_automatic_charge_needs_no_email_address(lite, stripe):
    stripe.emails["cus_acme"] = None
    march(lite, more=AUTOMATIC)
    assert [one.state for one in sync(lite).sent] == ["paid"]
    assert (stripe.cash(), still_open(lite)) == (10000, {})


@pytest.mark.parametrize(
    ("currency", "units", "step", "total"),
    [("KWD", "1.234", "0.01", 1230), ("MGA", "71.60", "1", 72)],
)
def test_a_reissue_rounds_what_was_blocked(lite, stripe, currency, units, step, total):
    march(lite, units, currency=currency)
    setting = f'round_totals_to = {{ {currency} = "{step}" }}'
    assert f"put {setting} under [seller], and reissue {FIRST}" in sync(lite).failed[0].error
    more = f"{SYNC}\n[seller]\n{setting}"
    lite.terms(catalog(customer=LINKED, more=more, meter=SIGNED, currency=currency))
    lite.reissue(FIRST, "to be collected")
    assert [one.number for one in sync(lite, dry_run=True).planned] == [SECOND]
    assert [one.state for one in sync(lite).sent] == ["skipped", "skipped", "open"]
    assert stripe.documents() == [(SECOND, "invoice", "open", total)]
    stripe.pay(SECOND)
    synced(lite)
    assert (still_open(lite), differences(lite)) == ({}, [])


def test_naming_an_invoice_that_has_been_reissued_does_not_collect_it_too(lite, stripe):
    march(lite)
    reissued(lite)
    sync(lite)
    sync(lite, FIRST)
    assert stripe.documents() == [(SECOND, "invoice", "open", 10000)]


def test_a_draft_of_what_has_since_been_voided_is_deleted(lite, stripe):
    march(lite, more=AUTOMATIC)
    stripe.faults = {3: "500 before"}
    sync(lite)
    lite.void(FIRST, "a mistake")
    synced(lite)
    assert (stripe.documents(), stripe.cash(), differences(lite)) == ([], 0, [])


def test_a_customer_who_is_linked_anew_still_has_the_old_invoice_followed(lite, stripe):
    march(lite)
    synced(lite)
    lite.customers.change("acme", external_ids={"stripe": "cus_other"})
    stripe.pay(FIRST)
    synced(lite)
    assert (still_open(lite), differences(lite)) == ({}, [])


def test_a_test_payment_is_not_cash_in_real_books(tmp_path, stripe):
    with Books(tmp_path / "live.db", clock=lambda: time("2020-04-02")) as books:
        books.apply_text(catalog(customer=LINKED, more=SYNC))
        books.one_offs.charge("acme", 5, "setup", now=True)
        sync(books)
        stripe.pay(FIRST)
        assert [one.state for one in sync(books).settled] == ["paid"]
        assert (books.payments.list(), differences(books)) == ([], [])


def test_another_document_with_our_number_is_neither_booked_nor_reused(lite, stripe):
    march(lite)
    marks = {"meterbook_number": FIRST, "meterbook_checksum": "of other books"}
    other = stripe.draft(
        customer="cus_acme",
        currency="usd",
        collection_method="charge_automatically",
        metadata=marks,
    )
    other["total"] = 700
    stripe.finalize(other)
    assert "another document with this number" in sync(lite).failed[0].error
    assert lite.payments.list() == []
    assert differences(lite) == [(FIRST, "100.00 USD", f"7.00 USD as {other['id']}")]
