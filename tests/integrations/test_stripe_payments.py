"""Histories at Stripe and in the books, and what each leaves on both sides. Amounts are cents."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from sqlalchemy import delete

from meterbook import Refused
from meterbook.invoicing.documents import sync_queue
from meterbook.storage import schema
from scenario import NEVER_CALLED, Shop, catalog, told, totals
from stripe_shop import (
    AUTOMATIC,
    FIRST,
    LINKED,
    SECOND,
    SYNC,
    cash,
    differences,
    march,
    reissued,
    still_open,
    sync,
    synced,
)


@pytest.fixture
def books(lite, stripe):
    """An invoice of 100.00 is open at Stripe."""
    march(lite)
    lite.webhooks.add(NEVER_CALLED, topics=["invoice.paid", "payment.failed"])
    synced(lite)
    return lite


@pytest.fixture
def sides(lite, stripe):
    def after_a_sync(outside=0):
        """Our cash, what is open here, and what Stripe asks. Nothing may differ."""
        synced(lite)
        assert (cash(lite), differences(lite)) == (stripe.cash() + outside, [])
        return cash(lite), still_open(lite), stripe.asked()

    return after_a_sync


def credit(books, amount, number=FIRST):
    books.one_offs.credit(None, amount, "goodwill", invoice=number)


def charge(books, amount):
    books.one_offs.charge("acme", amount, "more", now=True)


def topics(books):
    return [topic for topic, _ in told(books)]


def test_a_failed_payment_and_two_parts(shop, stripe):
    march(shop)
    shop.webhooks.add(NEVER_CALLED, topics=["invoice.paid", "payment.failed"])
    synced(shop)
    stripe.decline(stripe.debit(FIRST))
    first = stripe.pay(FIRST, 4000)
    assert differences(shop) == [(f"the cash for {FIRST}", "0.00 USD", "40.00 USD collected")]
    synced(shop)
    assert (cash(shop), still_open(shop), differences(shop)) == (4000, {FIRST: 6000}, [])
    stripe.pay(FIRST)
    synced(shop)
    assert (cash(shop), still_open(shop), differences(shop)) == (10000, {}, [])
    assert shop.payments.list()[1].reference == first["payment_intent"]
    (_, failure), (_, paid) = told(shop)
    assert topics(shop) == ["payment.failed", "invoice.paid"]
    assert failure["reason"] == "Your card was declined."
    assert {"number": FIRST, "state": "paid", "processor": "stripe"}.items() <= paid.items()


def test_more_payments_and_refunds_than_an_inner_list_holds(books, stripe, sides):
    first, *_ = [stripe.pay(FIRST, 500) for _ in range(12)]
    for _ in range(12):
        stripe.refund(first, 1)
    assert sides() == (5988, {FIRST: 4012}, 4000)


def test_a_refund_that_then_fails(books, stripe, sides):
    refund = stripe.refund(stripe.pay(FIRST), 3000)
    assert sides() == (7000, {FIRST: 3000}, 0)
    stripe.fail_refund(refund)
    assert sides() == (10000, {}, 0)


def test_a_refund_of_one_payment_for_two_invoices_is_booked_once(books, stripe, sides):
    charge(books, 50)
    synced(books)
    stripe.refund(stripe.pay_together(FIRST, SECOND), 1000)
    assert sides() == (14000, {FIRST: 666, SECOND: 334}, 0)


@pytest.mark.parametrize(("won", "left"), [(10000, {}), (6000, {FIRST: 4000})])
def test_a_dispute_that_is_won(books, stripe, sides, won, left):
    paid = stripe.pay(FIRST)
    synced(books)
    dispute = stripe.dispute(paid)
    assert sides() == (0, {FIRST: 10000}, 0)
    stripe.win(dispute, won)
    assert sides() == (won, left, 0)


def test_an_inquiry_moves_no_money(books, stripe, sides):
    stripe.dispute(stripe.pay(FIRST), is_inquiry=True)
    assert sides() == (10000, {}, 0)


@pytest.mark.parametrize("undo", ["void", "write_off"])
def test_a_lost_dispute_is_not_credited_too(books, stripe, sides, undo):
    stripe.dispute(stripe.pay(FIRST))
    synced(books)
    getattr(books, undo)(FIRST, "lost")
    assert sides() == (0, {}, 0)


def test_a_reissue_with_the_same_details_collects_a_lost_dispute_again(books, stripe, sides):
    paid = stripe.pay(FIRST)
    synced(books)
    with pytest.raises(Refused, match="details"):
        books.reissue(FIRST, "nothing is wrong")
    stripe.dispute(paid)
    synced(books)
    books.reissue(FIRST, "charged back")
    assert sides() == (0, {SECOND: 10000}, 10000)


@pytest.mark.parametrize("keeps_metadata", [True, False])
def test_a_revision_is_followed_and_a_reissue_does_not_collect_again(
    books, stripe, sides, keeps_metadata
):
    stripe.revise(FIRST, keeps_metadata=keeps_metadata)
    revision = stripe.revise(FIRST, keeps_metadata=keeps_metadata)
    assert sides() == (0, {FIRST: 10000}, 10000)
    assert [(its.state, its.remote_id) for its in books.sync.list()] == [("open", revision["id"])]
    stripe.pay(FIRST)
    reissued(books)
    assert sides() == (10000, {}, 0)


def test_a_revision_for_less_is_named_until_the_books_follow(books, stripe, sides):
    revision = stripe.revise(FIRST, 7000)
    synced(books)
    assert differences(books) == [(FIRST, "100.00 USD", f"70.00 USD as {revision['id']}")]
    credit(books, 30)
    assert sides() == (0, {FIRST: 7000}, 7000)


def test_a_credit_against_what_is_void_there_gives_nothing(books, stripe, sides):
    stripe.void(FIRST)
    credit(books, 30)
    synced(books)
    assert (stripe.asked(), differences(books)) == (0, [(FIRST, "100.00 USD", "void")])
    reissued(books)
    assert sides() == (0, {SECOND: 7000}, 7000)


def test_a_void_on_both_sides_agrees(books, stripe, sides):
    stripe.void(FIRST)
    books.void(FIRST, "a mistake")
    assert sides() == (0, {}, 0)


@pytest.mark.parametrize("paid", [0, 4000, 10000])
def test_a_void_gives_back_only_what_was_paid(books, stripe, sides, paid):
    if paid:
        stripe.pay(FIRST, paid)
    books.void(FIRST, "a mistake")
    assert sides() == (paid, {FIRST: -paid} if paid else {}, -paid)


def test_a_reissue_of_an_invoice_with_a_credit_note(books, stripe, sides):
    credit(books, 30)
    synced(books)
    reissued(books)
    assert sides() == (0, {SECOND: 7000}, 7000)
    assert [its["amount_remaining"] for its in stripe.every("invoice")] == [0, 7000]


@pytest.mark.parametrize(("succeeds", "left"), [(True, -3000), (False, 7000)])
def test_a_credit_waits_for_a_pending_payment_and_holds_back_nothing_else(
    books, stripe, sides, succeeds, left
):
    pending = stripe.debit(FIRST)
    credit(books, 30)
    charge(books, 5)
    result = sync(books)
    assert ([its.number for its in result.sent], result.failed, result.waiting) == ([SECOND], [], 1)
    assert "pending" in books.sync.list()[1].error
    (stripe.settle if succeeds else stripe.decline)(pending)
    assert sides() == (10000 * succeeds, {FIRST: left, SECOND: 500}, left + 500)


@pytest.mark.parametrize(("credited", "left"), [(30, 0), (50, -2000), (100, -7000)])
def test_what_was_refunded_is_not_credited_again(books, stripe, sides, credited, left):
    stripe.refund(stripe.pay(FIRST), 3000)
    credit(books, credited)
    assert sides() == (7000, {FIRST: left} if left else {}, left)


def test_a_credit_that_is_then_refunded_leaves_the_balance(books, stripe, sides):
    paid = stripe.pay(FIRST)
    credit(books, 30)
    assert sides() == (10000, {FIRST: -3000}, -3000)
    refund = stripe.refund(paid, 3000)
    assert sides() == (7000, {}, 0)
    stripe.fail_refund(refund)
    assert sides() == (10000, {FIRST: -3000}, -3000)
    books.payments.refund(FIRST, None, "transfer")
    charge(books, 50)
    assert sides(outside=-3000) == (7000, {SECOND: 5000}, 5000)


def test_a_credit_that_is_refunded_just_as_an_invoice_uses_it_is_collected(books, stripe, sides):
    charge(books, 50)
    stripe.pay(FIRST)
    credit(books, 30)
    synced(books)
    books.payments.refund(FIRST, None, "transfer")
    stripe.revise(SECOND)
    assert stripe.pay(SECOND)["amount"] == 2000
    charge(books, 10)
    assert sides(outside=-3000) == (9000, {SECOND: 3000, "INV-000003": 1000}, 4000)
    stripe.pay("INV-000003")
    assert sides(outside=-3000) == (13000, {}, 0)


def test_a_credit_that_was_taken_off_the_balance_by_hand_is_not_taken_again(books, stripe, sides):
    paid = stripe.pay(FIRST)
    credit(books, 30)
    synced(books)
    stripe.refund(paid, 3000)
    stripe.change_balance(3000)
    assert sides() == (7000, {}, 0)


@pytest.mark.parametrize(
    ("how", "cents", "ours", "theirs"),
    [
        ({}, 0, "100.00", "70.00"),
        ({"to_balance": 3000}, 10000, "0.00", "-30.00"),
        ({"refund": 3000}, 7000, "30.00", "0.00"),
    ],
)
def test_a_credit_note_made_by_hand_is_named_and_not_given_again(
    books, stripe, sides, how, cents, ours, theirs
):
    if how:
        stripe.pay(FIRST)
    note = stripe.credit(FIRST, 3000, **how)
    synced(books)
    named = f"{theirs} USD open, with a credit note made by hand: -30.00 USD as {note['id']}"
    assert differences(books) == [(FIRST, f"{ours} USD open", named)]
    credit(books, 30)
    assert (sides()[0], stripe.every("credit_note")) == (cents, [note])


def test_our_credit_note_is_voided_there(books, stripe):
    credit(books, 30)
    synced(books)
    stripe.void_credit(*stripe.every("credit_note"))
    synced(books)
    assert differences(books) == [("CN-000001", "-30.00 USD", "void")]


def test_a_balance_given_by_hand_is_named_and_not_given_again(books, stripe, sides):
    stripe.change_balance(-2000)
    named = "a credit of 20.00 USD that no document here explains"
    assert differences(books) == [("the balance of acme", None, named)]
    books.one_offs.credit("acme", 20, "goodwill", now=True)
    assert sides() == (0, {FIRST: 10000, "CN-000001": -2000}, 8000)


def test_the_balance_settles_later_invoices_and_comes_back_from_a_void_one(books, stripe, sides):
    stripe.pay(FIRST)
    credit(books, 30)
    charge(books, 10)
    charge(books, 50)
    assert sides() == (10000, {"INV-000003": 3000}, 3000)
    stripe.void("INV-000003")
    books.void("INV-000003", "a mistake")
    assert sides() == (10000, {FIRST: -2000}, -2000)


def test_a_credit_that_a_person_applies_is_not_applied_again(books, stripe, sides):
    books.one_offs.credit("acme", 30, "goodwill", now=True)
    assert sides() == (0, {FIRST: 10000, "CN-000001": -3000}, 7000)
    books.payments.apply("CN-000001", FIRST)
    assert (sides(), stripe.balance()) == ((0, {FIRST: 7000}, 7000), 0)


def test_a_carried_amount_is_open_until_it_is_paid(books, stripe, sides):
    charge(books, "0.30")
    charge(books, 5)
    assert sides() == (0, {FIRST: 10000, SECOND: 30, "INV-000003": 500}, 10530)
    stripe.pay("INV-000003")
    assert sides() == (530, {FIRST: 10000}, 10000)


def test_a_carried_amount_that_is_paid_outside_is_not_collected(books, stripe, sides):
    charge(books, "0.30")
    synced(books)
    books.payments.add(SECOND, None, "transfer")
    assert sides(outside=30) == (30, {FIRST: 10000}, 10000)


def test_an_overpayment_settles_the_next_invoice(books, stripe, sides):
    pending = stripe.debit(FIRST)
    stripe.pay(FIRST, 4000)
    stripe.settle(pending)
    assert sides() == (14000, {FIRST: -4000}, -4000)
    charge(books, 50)
    assert sides() == (14000, {SECOND: 1000}, 1000)


def test_a_payment_that_a_person_records_is_not_collected_again(books, stripe, sides):
    books.payments.add(FIRST, 40, "first transfer")
    assert sides(outside=4000) == (4000, {FIRST: 6000}, 6000)
    books.payments.add(FIRST, 60, "second transfer")
    assert sides(outside=10000) == (10000, {}, 0)
    assert (stripe.invoice(FIRST)["status"], topics(books)) == ("paid", ["invoice.paid"])


@pytest.mark.parametrize("amount", [40, 100])
def test_nor_is_one_that_came_before_the_invoice_was_sent(lite, stripe, sides, amount):
    march(lite, more=AUTOMATIC)
    lite.payments.add(FIRST, amount, "transfer")
    assert sides(outside=amount * 100) == (10000, {}, 0)
    assert (stripe.cash(), len(stripe.documents())) == (10000 - amount * 100, amount < 100)


def test_the_email_asks_only_for_what_is_left(lite, stripe, sides):
    march(lite)
    lite.payments.add(FIRST, 40, "transfer")
    credit(lite, 10)
    assert (sides(outside=4000), stripe.emailed) == ((4000, {FIRST: 5000}, 5000), [5000])


@pytest.mark.parametrize("fault", ["lose", "500 before", "500 after", None])
@pytest.mark.parametrize("step", [1, 2])
def test_a_payment_is_reported_once_despite_faults_and_rivals(books, stripe, sides, fault, step):
    books.payments.add(FIRST, 40, "transfer")
    stripe.faults = {stripe.posts + step: fault}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(sync, [books] * (1 if fault else 3)))
    stripe.keys.clear()
    assert sides(outside=4000) == (4000, {FIRST: 6000}, 6000)


def test_a_payment_that_bounces_after_it_was_reported_is_named(books, stripe):
    books.payments.add(FIRST, 100, "cheque")
    synced(books)
    books.payments.fail(FIRST, "cheque")
    synced(books)
    assert (cash(books), differences(books)) == (0, [(FIRST, "100.00 USD open", "0.00 USD open")])
    reissued(books)
    synced(books)
    assert (stripe.asked(), differences(books)) == (10000, [])


def test_a_customer_who_pays_both_ways_is_named(books, stripe, sides):
    stripe.pay(FIRST)
    books.payments.add(FIRST, 100, "transfer")
    synced(books)
    assert differences(books) == [(FIRST, "-100.00 USD open", "0.00 USD open")]
    books.payments.refund(FIRST, None, "transfer back")
    assert sides() == (10000, {}, 0)


def test_stripes_own_payment_that_a_person_records_is_booked_once(books, stripe, sides):
    books.payments.add(FIRST, 40, stripe.pay(FIRST, 4000)["payment_intent"])
    assert sides() == (4000, {FIRST: 6000}, 6000)


@pytest.mark.parametrize("syncs_between", [False, True])
@pytest.mark.parametrize(
    ("marked", "recorded", "paid"),
    [(None, 100, 10000), (None, 40, 10000), (4000, 40, 4000), (4000, 60, 10000)],
)
def test_what_is_marked_as_paid_there_and_recorded_here_is_booked_once(
    books, stripe, sides, syncs_between, marked, recorded, paid
):
    stripe.mark_paid(FIRST, marked)
    if syncs_between:
        assert sides(outside=marked or 10000)[0] == (marked or 10000)
    books.payments.add(FIRST, recorded, "transfer")
    left = 10000 - paid
    assert sides(outside=paid) == (paid, {FIRST: left} if left else {}, left)


def test_a_write_off_gives_no_credit_and_a_late_payment_is_not_collected_again(
    books, stripe, sides
):
    books.write_off(FIRST, "no answer")
    assert sides() == (0, {}, 10000)
    assert stripe.documents() == [(FIRST, "invoice", "uncollectible", 10000)]
    stripe.pay(FIRST)
    assert sides() == (10000, {}, 0)
    assert stripe.documents() == [(FIRST, "invoice", "paid", 10000)]
    assert [str(its.total) for its in books.invoices.list()] == ["100.00", "-100.00", "100.00"]
    assert books.sync.list() == []


@pytest.mark.parametrize(
    ("then", "outside", "expected"),
    [
        (lambda books, stripe: stripe.pay(FIRST), 0, (7000, {}, 0)),
        (lambda books, _: books.payments.add(FIRST, 70, "transfer"), 7000, (7000, {}, 0)),
        (lambda books, _: books.payments.add(FIRST, 100, "transfer"), 10000, (10000, {}, 0)),
        (lambda books, _: credit(books, 10), 0, (0, {FIRST: 6000}, 6000)),
        (lambda books, _: books.write_off(FIRST, "more", amount=5), 0, (0, {FIRST: 6500}, 6500)),
        (lambda books, _: books.write_off(FIRST, "the rest"), 0, (0, {}, 7000)),
        (lambda books, _: credit(books, 70), 0, (0, {}, 0)),
        (lambda books, _: reissued(books), 0, (0, {SECOND: 7000}, 7000)),
    ],
)
def test_a_part_write_off_is_not_collected(books, stripe, sides, then, outside, expected):
    books.write_off(FIRST, "disputed", amount=30)
    assert (sides(), stripe.invoice(FIRST)["status"]) == ((0, {FIRST: 7000}, 7000), "open")
    then(books, stripe)
    assert (sides(outside), stripe.balance()) == (expected, 0)
    assert not any(note["post_payment_amount"] for note in stripe.every("credit_note"))


def test_nor_is_one_that_came_before_the_invoice_was_charged(lite, stripe, sides):
    march(lite, more=AUTOMATIC)
    lite.write_off(FIRST, "disputed", amount=30)
    assert sides() == (7000, {}, 0)


@pytest.mark.parametrize(("succeeds", "left"), [(True, 0), (False, 7000)])
def test_a_part_write_off_waits_for_a_pending_payment(books, stripe, sides, succeeds, left):
    pending = stripe.debit(FIRST)
    books.write_off(FIRST, "disputed", amount=30)
    synced(books)
    (stripe.settle if succeeds else stripe.decline)(pending)
    assert sides() == (10000 * succeeds, {FIRST: left} if left else {}, left)


def test_what_is_written_off_before_it_is_sent_is_not_sent(lite, stripe, sides):
    march(lite, more=AUTOMATIC)
    lite.write_off(FIRST, "gone")
    assert sync(lite, dry_run=True).planned == []
    assert (sides(), stripe.documents()) == ((0, {}, 0), [])


def test_what_an_earlier_version_saw_paid_is_booked_and_not_announced_again(books, stripe, sides):
    stripe.decline(stripe.debit(FIRST))
    stripe.refund(stripe.pay(FIRST), 500)
    with books.log.database.write() as tx:
        old = replace(sync_queue.find(tx, FIRST), state="paid", paid_at=books.now)
        sync_queue.save(tx, [old])
        tx.execute(delete(schema.processor_progress))
    books.at("09-01").sync.keep_up()
    assert (cash(books), books.payments.list()[0].paid_at, told(books)) == (9500, old.paid_at, [])


def test_restored_books_book_everything_again_and_change_nothing_there(books, stripe, tmp_path):
    books.payments.add(FIRST, 40, "transfer")
    credit(books, 10)
    books.backup(copy := tmp_path / "before.db")
    synced(books)
    stripe.pay(FIRST)
    stripe.keys.clear()
    posts = stripe.posts
    with Shop(str(copy)).at("04-03") as restored:
        sync(restored)
        assert (cash(restored), still_open(restored), stripe.posts) == (9000, {}, posts)


@pytest.mark.parametrize("syncs_between", [False, True])
@pytest.mark.parametrize("credited", [30, 0])
def test_a_refund_that_is_made_there_and_recorded_here_is_named(
    books, stripe, sides, credited, syncs_between
):
    paid = stripe.pay(FIRST)
    if credited:
        credit(books, credited)
    synced(books)
    mine = books.payments.refund(FIRST, 30, "my own reference")
    if syncs_between:
        synced(books)
    stripe.refund(paid, 3000)
    synced(books)
    named = (
        "0.00 USD open; the refund of 30.00 USD (payment 3) may be the one recorded by hand,"
        " of 30.00 USD (payment 2)"
    )
    assert differences(books) == [(FIRST, f"{60 - credited}.00 USD open", named)]
    books.payments.reverse(mine.id, "Stripe made it")
    assert sides() == (7000, {} if credited else {FIRST: 3000}, 0)


@pytest.mark.parametrize(
    ("won", "paid_again", "left"), [(10000, 0, 0), (6000, 0, 4000), (6000, 1000, 3000)]
)
def test_a_reissue_is_not_collected_once_the_dispute_is_won(
    books, stripe, sides, won, paid_again, left
):
    dispute = stripe.dispute(stripe.pay(FIRST))
    synced(books)
    reissued(books)
    assert sides() == (0, {SECOND: 10000}, 10000)
    if paid_again:
        stripe.pay(SECOND, paid_again)
    stripe.win(dispute, won)
    assert sides() == (won + paid_again, {SECOND: left} if left else {}, left)
    assert stripe.balance() == 0


@pytest.mark.parametrize("fault", ["lose", "500 before", "500 after", None])
def test_nor_once_the_refund_has_failed_despite_faults_and_rivals(books, stripe, sides, fault):
    refund = stripe.refund(stripe.pay(FIRST), 3000)
    synced(books)
    reissued(books)
    assert sides() == (7000, {SECOND: 3000}, 3000)
    stripe.fail_refund(refund)
    stripe.faults = {stripe.posts + 1: fault}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(sync, [books] * (1 if fault else 3)))
    stripe.keys.clear()
    assert (sides(), stripe.balance()) == ((10000, {}, 0), 0)


@pytest.mark.parametrize(
    ("paid", "lost", "expected"),
    [
        (0, None, (0, {}, 9000)),
        (0, 300, (0, {}, 0)),
        (0, 200, (0, {}, 0)),
        (0, 50, (0, {FIRST: 4000}, 4000)),
        (10000, None, (10000, {"CN-000002": -1000}, -1000)),
    ],
)
def test_a_credit_for_what_was_written_off_is_no_money_at_stripe(
    lite, stripe, sides, paid, lost, expected
):
    plan = 'fee = 365\nfee_timing = "advance"\ninterval = "year"'
    lite.terms(catalog(plan=plan, customer=LINKED, more=SYNC, subscription="start = 2026-01-01"))
    lite.invoice_on("01-01T08:00")
    synced(lite)
    if paid:
        stripe.pay(FIRST, paid)
        synced(lite)
    lite.write_off(FIRST, "no answer", amount=lost)
    synced(lite)
    lite.at("04-01").subscriptions.end("acme")
    assert totals(lite.close_on("04-02"))[0] == "-275.00"
    assert sides() == expected
