"""Payments, refunds and failures, and what they leave open."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import delete, update

from credit_checks import ledger
from meterbook import Refused
from meterbook.storage import schema
from scenario import NEVER_CALLED, catalog, told, totals, use

FIRST, SECOND = "INV-000001", "INV-000002"


def invoiced(shop, **terms):
    """For 100.00, on 2 April, and due on 2 May."""
    shop.terms(catalog(**terms))
    shop.webhooks.add(NEVER_CALLED, ["invoice.paid", "invoice.overdue", "payment.failed"])
    shop.send(use(100, "03-10"))
    shop.close_on("04-02")
    return shop


def owed(shop, **how):
    return [(its.number, str(its.open), its.state) for its in shop.receivables(**how)]


def test_part_payments_settle_an_invoice_and_a_repeat_changes_nothing(shop):
    invoiced(shop)
    assert owed(shop) == [(FIRST, "100.00", "unpaid")]
    assert [shop.payments.add(FIRST, 40, "tx1").is_repeat for _ in range(2)] == [False, True]
    assert (owed(shop), told(shop)) == ([(FIRST, "60.00", "part_paid")], [])
    with pytest.raises(Refused, match=r"already has a payment of 40.00 USD with this reference"):
        shop.payments.add(FIRST, 41, "tx1")
    assert [str(shop.payments.add(FIRST, None, "tx2").amount) for _ in range(2)] == ["60.00"] * 2
    assert (owed(shop), ledger(shop)) == ([], {"cash": -100, "revenue": 100})
    assert [(topic, data["number"], data["state"]) for topic, data in told(shop)] == [
        ("invoice.paid", FIRST, "paid")
    ]


def test_the_same_payment_from_several_programs_at_once_counts_once(shop):
    invoiced(shop)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: shop.payments.add(FIRST, 40, "tx1"), range(8)))
    assert (sum(not its.is_repeat for its in results), ledger(shop)["cash"]) == (1, -40)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"amount": "10.005"}, "more decimal places"),
        ({"amount": "-5"}, "must not be negative"),
        ({"amount": "0"}, "comes to nothing"),
        ({"reference": " "}, "reference"),
        ({"invoice": "INV-9"}, "there is no document"),
        ({"date": "2026-06-01"}, "future"),
    ],
)
def test_a_payment_that_cannot_be_right_is_refused(lite, how, words):
    with pytest.raises(Refused, match=words):
        invoiced(lite).payments.add(**{"invoice": FIRST, "amount": 10, "reference": "tx"} | how)


def test_an_overpayment_is_refunded_or_settles_another_invoice(shop):
    invoiced(shop).payments.add(FIRST, 130, "tx1")
    shop.send(use(50, "04-10"))
    shop.close_on("05-02")
    assert owed(shop) == [(FIRST, "-30.00", "in_credit"), (SECOND, "50.00", "unpaid")]
    with pytest.raises(Refused, match=r"30.00 USD can be applied"):
        shop.payments.apply(FIRST, SECOND, 31)
    for _ in range(2):
        shop.payments.apply(FIRST, SECOND, 20)
        assert str(shop.payments.refund(FIRST, None, "back").amount) == "-10.00"
    assert (owed(shop), ledger(shop)) == (
        [(SECOND, "30.00", "unpaid")],
        {"cash": -120, "revenue": 150},
    )


def test_a_credit_note_on_a_paid_invoice_is_owed_until_it_is_refunded(lite):
    invoiced(lite).payments.add(FIRST, 100, "tx1")
    note = lite.one_offs.credit(None, 30, "outage", invoice=FIRST).document
    assert owed(lite) == [(FIRST, "-30.00", "in_credit")]
    with pytest.raises(Refused, match=r"only 100.00 USD"):
        lite.payments.refund(FIRST, 101, "back")
    lite.payments.refund(note, 30, "back")
    assert (owed(lite), ledger(lite)) == ([], {"cash": -70, "revenue": 70})


def test_a_payment_that_comes_back_leaves_the_invoice_open_and_is_announced(shop):
    invoiced(shop).payments.fail(FIRST, "card1", reason="declined")
    shop.payments.add(FIRST, 100, "debit1")
    for _ in range(2):
        shop.at("04-09").payments.fail(FIRST, "debit1", reason="no funds")
        shop.payments.add(FIRST, 100, "debit1")  # as when a statement is imported again
    assert (owed(shop), ledger(shop)) == ([(FIRST, "100.00", "unpaid")], {"revenue": 100})
    assert shop.receivables()[0].failed_at == shop.now
    assert [(topic, data.get("amount")) for topic, data in told(shop)] == [
        ("payment.failed", "0.00"),
        ("invoice.paid", None),
        ("payment.failed", "-100.00"),
    ]


def test_a_second_try_under_the_same_reference_is_told_apart_by_its_date(lite):
    payments = invoiced(lite).at("04-20").payments
    steps = [
        lambda: payments.add(FIRST, 100, "debit", date="2026-04-03"),
        lambda: payments.fail(FIRST, "debit", date="2026-04-05"),
        lambda: payments.add(FIRST, 100, "debit", date="2026-04-10"),
        lambda: payments.fail(FIRST, "debit", date="2026-04-12"),
    ]
    for place, step in enumerate(steps):
        assert step().open == place % 2 * 100
        assert all(earlier().is_repeat for earlier in steps[: place + 1])
        if place == 2:
            with pytest.raises(Refused, match="say when with --date"):
                payments.fail(FIRST, "debit")
    payments.add(FIRST, 1, "found later", date="2026-04-04")
    assert f"{lite.receivables()[0].failed_at:%m-%d}" == "04-12"


def test_a_slip_is_reversed_and_recorded_again(lite):
    wrong = invoiced(lite).payments.add(FIRST, 1000, "tx1")
    assert [lite.payments.reverse(wrong.id, "a slip").is_repeat for _ in range(2)] == [False, True]
    lite.payments.add(FIRST, 100, "tx1")
    assert (owed(lite), ledger(lite)["cash"]) == ([], -100)


def test_a_wrong_date_is_mended_under_the_same_reference(lite):
    wrong = invoiced(lite).at("04-20").payments.add(FIRST, 100, "tx1")
    lite.payments.reverse(wrong.id, "the wrong day")
    assert [
        lite.payments.add(FIRST, 100, "tx1", date="2026-04-05").is_repeat for _ in range(2)
    ] == [False, True]
    assert owed(lite, as_of="2026-04-06") == owed(lite) == []


def test_a_reissue_gives_a_new_due_date_and_keeps_the_age(lite):
    invoiced(lite).at("07-01").customers.change("acme", name="Acme Ltd")
    lite.reissue(FIRST, "wrong name")
    assert [(its.age_days, its.days_overdue) for its in lite.receivables()] == [(90, 0)]


def test_payments_follow_an_invoice_that_is_reissued(lite):
    invoiced(lite).payments.add(FIRST, 40, "tx1")
    lite.customers.change("acme", name="Acme Ltd")
    lite.reissue(FIRST, "wrong name")
    assert lite.payments.add(SECOND, 40, "tx1").is_repeat
    lite.payments.add(FIRST, 10, "with the old number")
    assert owed(lite) == [(SECOND, "50.00", "part_paid")]


def test_an_invoice_is_overdue_from_the_day_after_its_due_date_and_is_announced_once(shop):
    invoiced(shop, customer='timezone = "Asia/Tokyo"')
    assert shop.at("05-02T14:59").payments.announce_overdue() == 0
    assert [shop.at("05-02T15:00").payments.announce_overdue() for _ in range(2)] == [1, 0]
    ((topic, data),) = told(shop)
    assert (topic, data["open"], data["age_days"], data["days_overdue"]) == (
        "invoice.overdue",
        "100.00",
        31,
        1,
    )


def test_receivables_as_of_a_months_end_count_payments_by_their_date(lite):
    invoiced(lite).at("05-03").payments.add(FIRST, 40, "tx1", date="2026-04-30")
    lite.payments.add(FIRST, 60, "tx2", date="2026-05-01")
    assert owed(lite, as_of="2026-05-01") == [(FIRST, "60.00", "part_paid")]
    assert owed(lite, as_of="2026-04-01") == owed(lite) == []


def test_books_that_kept_no_payments_catch_up(lite):
    invoiced(lite).send(use(50, "04-10"), use(20, "05-10"))
    lite.close_on("05-02"), lite.close_on("06-02")
    for _ in range(2):
        lite.payments.catch_up("2026-06-01", "paid before", but_for=[SECOND])
    assert [number for number, *_ in owed(lite)] == [SECOND, "INV-000003"]
    assert ledger(lite)["cash"] == -100


def test_a_grant_may_wait_for_its_payment(shop):
    shop.terms(catalog(customer="prepaid_only = true"))
    sale = shop.at("03-01").prepaid.add("acme", 100, "top-up", when_paid=True).invoice
    shop.payments.add(sale, 99, "tx1")
    shop.send(use(30, "03-10"))
    assert [(its.state, its.available) for its in shop.balances()] == [("unpaid", 0)]
    assert not shop.checks.check("acme").allowed
    assert totals(shop.close_on("04-02")) == ["30.00"]
    shop.send(use(20, "04-03"))
    shop.payments.add(sale, 1, "tx2")
    assert shop.checks.check("acme").allowed
    assert (totals(shop.close_on("05-02")), str(shop.balances()[0].left)) == (["0.00"], "80.00")
    assert ledger(shop) == {"cash": -100, "deferred": 80, "revenue": 50}


def test_a_grant_waits_again_if_its_payment_comes_back(lite):
    lite.terms(catalog())
    sale = lite.at("03-01").prepaid.add("acme", 100, "top-up", when_paid=True).invoice
    lite.payments.add(sale, 100, "debit")
    lite.send(use(30, "03-10"))
    assert totals(lite.close_on("04-02")) == ["0.00"]
    lite.payments.fail(sale, "debit")
    lite.send(use(20, "04-10"))
    assert (totals(lite.close_on("05-02")), lite.balances()[0].state) == (["20.00"], "unpaid")
    lite.payments.add(sale, 100, "transfer")
    lite.send(use(5, "05-10"))
    assert (totals(lite.close_on("06-02")), str(lite.balances()[0].left)) == (["0.00"], "65.00")
    assert ledger(lite) == {"cash": -100, "deferred": 65, "revenue": 55}


def test_no_second_top_up_is_sold_while_the_first_is_unpaid(lite):
    lite.terms(
        catalog(customer="top_up = { below = 10, amount = 50, cap = 500, when_paid = true }")
    )
    for day in ("03-02", "03-03"):
        lite.send(use(5, day))
        lite.act_on_spend()
    (sale,) = lite.invoices.list()
    lite.payments.add(sale.number, None, "tx1")
    lite.act_on_spend()
    assert [str(its.available) for its in lite.balances()] == ["40.00"]


def test_the_journal_has_the_sellers_own_account_codes(lite):
    more = """
        [ledger]
        account_codes = { receivable = 1200, cash = "1800" }
        [tax_rates.vat]
        rate = "19%"
        account_code = "3806"
    """
    invoiced(lite, customer='tax = "vat"', more=more).payments.add(FIRST, 119, "tx1")
    assert [(its.account_code, str(its.amount)) for its in lite.ledger.journal()] == [
        ("1200", "119.00"),
        ("revenue", "-100.00"),
        ("3806", "-19.00"),
        ("1800", "119.00"),
        ("1200", "-119.00"),
    ]


@pytest.mark.parametrize(
    ("damage", "where"),
    [
        (delete(schema.payments), "cash of acme in USD, against the payments"),
        (update(schema.payments).values(applies_to=SECOND), "payment 1"),
        (
            update(schema.receivables).values(is_open=False),
            "receivable of acme in USD, against the open documents",
        ),
    ],
)
def test_reconcile_finds_a_payment_or_a_receivable_that_was_changed(lite, damage, where):
    invoiced(lite).payments.add(FIRST, 40, "tx1")
    with lite.log.database.write() as tx:
        tx.execute(damage)
    assert where in [difference.where for difference in lite.reconcile().diffs]
