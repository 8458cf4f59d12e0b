"""Voids, changes of tax and write-offs; and issuing just what was previewed."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from credit_checks import ledger
from meterbook import Manner, Refused, verify_bundle
from meterbook.audit import history
from meterbook.invoicing.idempotency import IdempotencyKey
from meterbook.operations.billing import WriteOff
from scenario import SIGNED, catalog, lines, paid, totals, use

VAT = 'tax = "19%"\ntax_id = "FR40303265045"'
ANY_LATE = 'review_above = "1000%"'
IN_ADVANCE = 'fee = 90\nfee_timing = "advance"'


def march(shop, units=1000, **terms):
    shop.terms(catalog(**{"customer": VAT, "policy": ANY_LATE} | terms))
    shop.send(use(units, "03-10", "a"))
    return shop.invoice_on("04-02").number


def left(shop):
    return [str(balance.left) for balance in shop.balances()]


def test_a_void_invoice_is_cancelled_exactly_and_never_billed_again(shop, tmp_path):
    number = march(shop)
    before = shop.invoices.show(number)

    voided = shop.void(number, "they were on a trial")

    note = voided.cancellation
    assert (note.number, note.cancels, str(note.total), voided.remainder) == (
        "CN-000001",
        number,
        "-1190.00",
        None,
    )
    assert shop.invoices.show(number) == before
    assert shop.invoices.related(number).voided_by == note.number
    assert (ledger(shop), shop.receivables(), shop.close().issued) == ({}, [], [])
    assert next((row.month, row.recognized, row.accrued) for row in shop.revenue()) == (
        "2026-03",
        0,
        0,
    )
    shop.evidence(note.number, tmp_path / "note.zip")
    assert verify_bundle(tmp_path / "note.zip").mismatches == []
    shop.send(use(5, "03-20"))
    assert lines(shop.invoice_on("05-02")) == [("usage", "5.00", "Mar"), ("tax", "0.95")]


def test_voiding_the_events_of_a_void_invoice_credits_nothing_more(lite):
    lite.void(march(lite), "a mistake")
    lite.events.void("acme", "use", "a", "never happened")
    assert totals(lite.close_on("05-02")) == ["0.00"]
    assert paid(lite) == 0


def test_a_void_document_cannot_be_corrected_again(lite):
    note = lite.void(number := march(lite), "a mistake").cancellation.number
    lite.customers.change("acme", name="Acme Ltd")
    for again in (lite.void, lite.write_off, lite.reissue):
        for document in (number, note):
            with pytest.raises(Refused):
                again(document, "once more")
    with pytest.raises(Refused, match="was voided, by CN-000001"):
        lite.one_offs.credit(None, 1, "goodwill", invoice=number)


def test_a_void_gives_back_its_draws_and_the_grant_never_pays_it_again(shop):
    shop.terms(catalog(customer=VAT, policy=ANY_LATE))
    shop.at("03-01").prepaid.add("acme", 60, "top-up")
    shop.send(use(100, "03-10"))
    invoice = shop.invoice_on("04-02")

    note = shop.void(invoice.number, "a mistake").cancellation

    assert (str(invoice.total), str(note.total), left(shop)) == ("47.60", "-47.60", ["60.00"])
    assert ledger(shop) == {"deferred": 60, "tax": Fraction("11.40")}
    shop.send(use(5, "03-20"), use(20, "04-10"))
    assert (totals(shop.close_on("05-02")), left(shop)) == (["0.00"], ["35.00"])
    assert [str(its.amount) for its in shop.prepaid.statement(1).movements] == [
        "-60.00",
        "60.00",
        "-5.00",
        "-20.00",
    ]


def with_the_fee_raised(shop, fee):
    shop.terms(catalog(plan=f'fee = {fee}\nfee_timing = "advance"'), retroactive=True)
    (invoice,) = shop.close().issued
    return invoice


def test_a_void_does_not_move_a_draw_to_what_was_billed_before_the_grant(lite):
    lite.terms(catalog(plan=IN_ADVANCE))
    assert totals(lite.at("03-05").close()) == ["90.00"]
    lite.prepaid.add("acme", 50, "goodwill", free=True)
    rise = with_the_fee_raised(lite, 120)
    assert (str(rise.total), left(lite)) == ("0.00", ["20.00"])
    voided = lite.void(rise.number, "a mistake")
    assert (voided.remainder, left(lite), paid(lite)) == (None, ["50.00"], 90)


def test_a_void_does_not_move_a_draw_to_what_was_billed_after_the_grant_was_revoked(lite):
    lite.terms(catalog(plan=IN_ADVANCE))
    lite.at("03-01").prepaid.add("acme", 100, "goodwill", free=True)
    (first,) = lite.at("03-05").close().issued
    lite.prepaid.revoke(1, "the trial is over")
    assert str(with_the_fee_raised(lite, 120).total) == "30.00"
    voided = lite.void(first.number, "a mistake")
    assert (voided.remainder, paid(lite)) == (None, 30)


def test_a_refund_that_late_usage_took_back_is_given_once_when_that_is_voided(shop):
    shop.terms(catalog(policy=ANY_LATE))
    shop.at("03-01").prepaid.add("acme", 100, "top-up")
    shop.send(use(40, "03-10"))
    shop.close_on("04-02")
    shop.prepaid.revoke(1, "they left")
    shop.send(use(25, "03-20"), use(10, "04-10"))
    april = shop.invoice_on("05-02")
    assert (str(april.total), paid(shop)) == ("35.00", 75)
    voided = shop.void(april.number, "a load test of ours")
    assert (str(voided.cancellation.total), voided.remainder) == ("-35.00", None)
    assert (paid(shop), ledger(shop), shop.reconcile().diffs) == (40, {"revenue": 40}, [])


def test_what_a_grant_gets_back_pays_a_later_invoice(lite):
    lite.terms(catalog())
    lite.at("03-01").prepaid.add("acme", 150, "top-up")
    lite.send(use(100, "03-10"), use(80, "04-10"))
    first, second = lite.close_on("05-02").issued
    voided = lite.void(first.number, "a mistake")
    assert [str(its.total) for its in (second, voided.cancellation, voided.remainder)] == [
        "30.00",
        "0.00",
        "-30.00",
    ]
    assert (left(lite), ledger(lite)) == (["70.00"], {"deferred": 70, "revenue": 80})


def with_april_credited(shop, amount, price="price = 1", plan="", **grant):
    """A grant pays for March, and so nothing of April."""
    shop.terms(catalog(price, meter=SIGNED, plan=plan, policy=ANY_LATE))
    shop.at("03-01").prepaid.add("acme", 90, "top-up", **grant)
    shop.send(use(90, "03-10"), use(90, "04-10"))
    march, april = shop.close_on("05-02").issued
    shop.one_offs.credit(None, amount, "an outage", invoice=april.number)
    return march.number, april.number


@pytest.mark.parametrize(("credited", "balance"), [(90, "90.00"), (20, "20.00")])
def test_a_grant_is_not_spent_on_what_has_been_credited(shop, credited, balance):
    march, _ = with_april_credited(shop, credited)
    shop.void(march, "a load test of ours")
    assert (left(shop), paid(shop), shop.reconcile().diffs) == ([balance], 90, [])
    shop.send(use(15, "04-20"))
    assert totals(shop.close_on("06-02")) == ["0.00"]
    assert Fraction(left(shop)[0]) == credited - 15


def test_a_void_frees_no_grant_to_pay_what_has_been_credited_of_the_same_period(lite):
    lite.terms(catalog(policy=ANY_LATE))
    lite.at("03-01").prepaid.add("acme", 90, "top-up")
    lite.send(use(90, "03-10"))
    march = lite.invoice_on("04-02")
    lite.send(use(30, "03-20"))
    lite.one_offs.credit(None, 30, "billed too late", invoice=lite.invoice_on("05-02").number)
    lite.void(march.number, "a load test of ours")
    assert (left(lite), paid(lite)) == (["90.00"], 90)


def test_a_grant_that_came_after_a_credited_period_pays_only_for_its_own_time(lite):
    with_april_credited(lite, 20)
    lite.prepaid.add("acme", 50, "goodwill", free=True)
    lite.send(use(5, "04-20"), use(30, "05-10"))
    assert (totals(lite.close_on("06-02")), left(lite)) == (["5.00"], ["0.00", "20.00"])


def test_a_grant_in_credits_is_not_spent_on_what_has_been_credited(lite):
    in_credits = {"price": "price = 2", "plan": 'credit_rate = "0.5"', "credits": 180}
    march, _ = with_april_credited(lite, 20, **in_credits)
    lite.void(march, "a load test of ours")
    assert (left(lite), paid(lite)) == (["40"], 90)


def test_usage_that_is_taken_back_frees_no_grant_to_pay_what_has_been_credited(lite):
    with_april_credited(lite, 90)
    lite.send(use(-50, "03-11"))
    lite.close_on("06-02")
    assert (left(lite), paid(lite)) == (["50.00"], 90)


def test_what_is_billed_after_a_credit_has_been_offset_is_paid_by_a_grant(lite):
    march, _ = with_april_credited(lite, 90)
    lite.void(march, "a load test of ours")
    lite.send(use(-90, "04-11"))
    lite.close_on("06-02")
    lite.send(use(30, "04-12"))
    assert (totals(lite.close_on("07-02")), left(lite), paid(lite)) == (["0.00"], ["60.00"], 90)


def test_a_void_credits_only_what_a_credit_note_has_left(lite):
    lite.one_offs.credit(None, 300, "goodwill", invoice=(number := march(lite)))
    assert str(lite.void(number, "a mistake").cancellation.total) == "-833.00"
    assert ledger(lite) == {}


def test_a_credit_that_a_void_invoice_carried_stays_due(lite):
    lite.terms(catalog())
    lite.at("03-05").one_offs.credit("acme", 25, "outage")
    lite.send(use(100, "03-10"))
    voided = lite.void(lite.invoice_on("04-02").number, "a mistake")
    assert [str(its.total) for its in (voided.cancellation, voided.remainder)] == [
        "-75.00",
        "-25.00",
    ]
    assert [(its.number, str(its.open)) for its in lite.receivables()] == [("CN-000002", "-25.00")]


def test_a_void_takes_back_a_credit_that_another_invoice_gave_for_it(lite):
    number = march(lite, 100, customer="")
    lite.record([use(90, "03-10", "a")], correct=True, reason="recount")
    lite.send(use(50, "04-10"))
    assert totals(lite.close_on("05-02")) == ["40.00"]
    voided = lite.void(number, "a mistake")
    assert [str(its.total) for its in (voided.cancellation, voided.remainder)] == [
        "-100.00",
        "10.00",
    ]
    assert paid(lite) == 50


def test_a_void_fee_in_advance_is_not_billed_when_its_period_closes(lite):
    lite.terms(catalog(plan=IN_ADVANCE, subscription="start = 2026-03-01\nend = 2026-04-01"))
    lite.void(lite.invoice_on("03-01T08:00").number, "their first month is free")
    lite.send(use(7, "03-10"))
    assert (totals(lite.close_on("04-02")), ledger(lite)) == (["7.00"], {"revenue": 7})


def test_a_void_in_a_locked_month_is_a_catch_up(lite):
    number = march(lite)
    lite.ledger.lock("2026-03", "reported")
    lite.void(number, "a mistake")
    assert [(row.recognized, row.catch_ups) for row in lite.revenue()] == [
        (1000, {}),
        (-1000, {"2026-03": -1000}),
    ]


def test_the_sale_of_a_grant_can_be_voided_until_it_has_been_used(lite):
    lite.terms(catalog(customer=VAT))
    unused, used = (lite.at("03-01").prepaid.add("acme", 100, "top-up").invoice for _ in range(2))
    assert str(lite.void(unused, "sold twice").cancellation.total) == "-119.00"
    lite.send(use(30, "03-10"))
    lite.close_on("04-02")
    assert left(lite) == ["0.00", "70.00"]
    with pytest.raises(Refused, match="has been used"):
        lite.void(used, "a mistake")
    with pytest.raises(Refused, match="revoke that first"):
        lite.write_off(used, "insolvent")
    lite.prepaid.revoke(2, "never paid")
    assert str(lite.write_off(used, "insolvent").total) == "-35.70"
    assert ledger(lite) == {"revenue": 30, "bad_debt": -30}


def test_a_void_gives_a_commitment_its_money_back_with_the_overage(lite):
    lite.terms(catalog())
    how = {"start": "2026-03-01", "end": "2026-06-01", "amount": 100, "overage": "150%"}
    lite.at("03-01").commitments.add("acme", "deal", **how)
    instalment = lite.invoice_on("03-01T08:00").number
    lite.send(use(140, "03-10"))
    invoice = lite.invoice_on("04-02")
    voided = lite.void(invoice.number, "a load test of ours")
    assert (str(invoice.total), str(voided.cancellation.total), voided.remainder) == (
        "60.00",
        "-60.00",
        None,
    )
    lite.send(use(30, "04-10"))
    assert (totals(lite.close_on("05-02")), left(lite)) == (["0.00"], ["70.00"])
    assert ledger(lite) == {"deferred": 70, "revenue": 30}
    with pytest.raises(Refused, match="is an instalment"):
        lite.void(instalment, "a mistake")


def with_free_credit_and_a_commitment(shop, end):
    shop.terms(catalog())
    how = {"start": "2026-03-01", "end": end, "amount": 200, "invoice": "as_used"}
    shop.at("03-01").commitments.add("acme", "deal", **how)
    shop.prepaid.add("acme", 50, "welcome", free=True, expires="2026-04-01")
    shop.send(use(90, "03-10"))
    return shop.invoice_on("04-02")


def test_a_void_does_not_turn_free_credit_into_money(shop):
    march = with_free_credit_and_a_commitment(shop, "2026-04-01")
    voided = shop.void(march.number, "a mistake")
    assert (str(march.total), voided.remainder, paid(shop)) == ("200.00", None, 0)
    assert (ledger(shop), shop.reconcile().diffs) == ({}, [])


def test_only_what_a_void_invoice_billed_counts_toward_a_commitment(lite):
    march = with_free_credit_and_a_commitment(lite, "2026-05-01")
    lite.void(march.number, "a mistake")
    assert (str(march.total), totals(lite.close_on("05-02"))) == ("40.00", ["160.00"])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_voiding_all_of_a_commitments_invoices_leaves_nothing_in_either_order(lite, order):
    lite.terms(catalog())
    how = {"start": "2026-03-01", "end": "2026-05-01", "amount": 200, "invoice": "as_used"}
    lite.at("03-01").commitments.add("acme", "deal", **how)
    lite.prepaid.add("acme", 40, "welcome", free=True)
    lite.send(use(100, "03-10"))
    march = lite.invoice_on("04-02")
    lite.send(use(50, "04-10"))
    issued = march, lite.invoice_on("05-02")
    assert [its.total for its in issued] == [60, 140]
    lite.void(issued[order[0]].number, "a mistake")
    assert paid(lite) == issued[order[1]].total
    lite.void(issued[order[1]].number, "a mistake")
    assert (ledger(lite), lite.receivables(), lite.reconcile().diffs) == ({}, [], [])
    assert "40.00" in left(lite)


def test_a_void_true_up_is_not_billed_again(lite):
    lite.terms(catalog(subscription="start = 2026-03-01\nend = 2026-04-01"))
    how = {"start": "2026-03-01", "end": "2026-04-01", "amount": 100, "invoice": "as_used"}
    lite.at("03-01").commitments.add("acme", "deal", **how)
    lite.send(use(60, "03-10"))
    voided = lite.void(lite.invoice_on("04-02").number, "a mistake")
    assert (str(voided.cancellation.total), voided.remainder) == ("-100.00", None)
    assert (lite.close_on("07-02").issued, ledger(lite)) == ([], {})


@pytest.mark.parametrize(("which", "earned"), [(0, 20), (1, 60)])
@pytest.mark.parametrize(("plan", "price"), [("", 1), ("prices_include_tax = true", "1.25")])
def test_an_interim_invoice_and_its_periods_are_voided_apart(lite, which, earned, plan, price):
    lite.terms(
        catalog(f'price = "{price}"', plan=plan, customer='tax = "25%"\ninvoice_threshold = 50')
    )
    lite.send(use(60, "03-10"))
    lite.at("03-11").act_on_spend()
    lite.send(use(20, "03-20"))
    lite.close_on("04-02")
    assert [str(its.total) for its in lite.invoices.list()] == ["75.00", "25.00"]
    assert lite.void(lite.invoices.list()[which].number, "a mistake").remainder is None
    assert ledger(lite) == {"revenue": earned, "tax": Fraction(earned, 4)}


def test_one_invoice_for_two_subscriptions_is_retaxed_and_voided_whole(lite):
    support = '[plans.support]\ncurrency = "USD"\nfee = 50'
    lite.terms(catalog(customer=f"{VAT}\ncombine_invoices = true", more=support))
    lite.at("03-01").subscriptions.add("acme", "support")
    lite.prepaid.add("acme", 70, "welcome", free=True)
    lite.send(use(100, "03-10"))
    number = lite.invoice_on("04-02").number
    lite.customers.change("acme", tax="10%")
    again = lite.reissue(number, "wrong tax", retax=True).replacement
    voided = lite.void(again.number, "a mistake")
    assert (str(again.total), str(voided.cancellation.total), voided.remainder) == (
        "88.00",
        "-88.00",
        None,
    )
    assert (left(lite), ledger(lite)) == (["70.00"], {})


def test_a_void_of_a_parents_invoice_takes_back_each_childs_share(lite):
    lite.terms(catalog(plan="fee = 10", customer=VAT, more='[customers.kid]\nparent = "acme"'))
    lite.send(use(100, "03-10", customer="kid"))
    lite.void(lite.invoice_on("04-02").number, "a mistake")
    assert [str(its.total) for its in lite.invoices.shares("kid", 10)] == ["-119.00", "119.00"]


def test_a_retax_issues_it_again_under_the_present_tax(shop):
    number = march(shop)
    shop.payments.add(number, 1000, "they left off the tax")
    shop.customers.change("acme", tax="reverse_charge")

    again = shop.reissue(number, "they are a business abroad", retax=True)

    assert [str(its.total) for its in (again.cancellation, again.replacement)] == [
        "-1190.00",
        "1000.00",
    ]
    assert again.replacement.taxes[0].exemption == "reverse_charge"
    assert (shop.receivables(), ledger(shop)) == ([], {"cash": -1000, "revenue": 1000})
    shop.customers.change("acme", tax="19%")
    shop.send(use(10, "03-20"))
    assert totals(shop.close_on("05-02")) == ["10.00"]
    shop.one_offs.credit(None, None, "goodwill", invoice=again.replacement.number)
    assert str(shop.invoices.list()[-1].total) == "-1000.00"
    assert shop.reconcile().diffs == []


def test_a_new_note_is_not_put_beside_the_old_tax_unasked(lite):
    number = march(lite)
    lite.customers.change("acme", tax="0%")
    with pytest.raises(Refused, match=r"To change the tax, add --retax$"):
        lite.reissue(number, "wrong tax")
    lite.customers.change("acme", note="Reverse charge")
    with pytest.raises(Refused, match="add --retax; to keep it, add --keep-tax"):
        lite.reissue(number, "wrong tax")
    kept = lite.reissue(number, "a note", retax=False).replacement
    assert str(kept.tax) == "190.00"
    assert str(lite.reissue(kept.number, "wrong tax", retax=True).replacement.total) == "1000.00"


def test_a_retax_takes_the_invoices_credit_notes_with_it(lite):
    lite.one_offs.credit(None, 100, "goodwill", invoice=(number := march(lite)))
    lite.customers.change("acme", tax="7%")
    with pytest.raises(Refused, match="bears the tax of INV-000001"):
        lite.reissue("CN-000001", "wrong tax", retax=True)
    again = lite.reissue(number, "wrong tax", retax=True)
    assert [str(its.total) for its in again.credit_notes] == ["119.00", "-107.00"]
    assert [(its.number, str(its.open)) for its in lite.receivables()] == [("INV-000002", "963.00")]
    assert ledger(lite) == {"revenue": 900, "tax": 63}


def test_a_retax_names_the_other_invoices_of_the_same_period(lite):
    number = march(lite)
    lite.send(use(100, "03-20"))
    april = lite.invoice_on("05-02").number
    lite.customers.change("acme", tax="0%")
    assert lite.reissue(number, "wrong tax", retax=True).still_to_retax == [april]
    assert lite.reissue(april, "wrong tax", retax=True).still_to_retax == []
    assert ledger(lite) == {"revenue": 1100}


def test_a_retaxed_fee_in_advance_is_credited_at_its_new_rate(lite):
    lite.terms(catalog(plan=IN_ADVANCE, customer=VAT, subscription="start = 2026-04-01"))
    number = lite.invoice_on("04-01T08:00").number
    lite.customers.change("acme", tax="10%")
    lite.reissue(number, "wrong tax", retax=True)
    lite.at("04-11").subscriptions.end("acme")
    assert totals(lite.close_on("04-12")) == ["-66.00"]
    assert ledger(lite) == {"revenue": 30, "tax": 3}


def test_a_retaxed_price_that_includes_tax_keeps_its_total(lite):
    number = march(lite, 119, plan="prices_include_tax = true")
    lite.customers.change("acme", tax="reverse_charge")
    assert str(lite.reissue(number, "wrong tax", retax=True).replacement.total) == "119.00"
    assert (ledger(lite), str(lite.revenue()[0].recognized)) == ({"revenue": 119}, "119.00")


def test_a_write_off_is_bad_debt_and_leaves_revenue(shop):
    shop.payments.add(number := march(shop), 476, "part")
    with pytest.raises(Refused, match=r"714.00 USD of INV-000001 is open"):
        shop.write_off(number, "insolvent", amount=715)

    note = shop.write_off(number, "insolvent")

    assert [str(n) for n in (note.subtotal, note.tax, note.total)] == [
        "-600.00",
        "-114.00",
        "-714.00",
    ]
    assert shop.receivables() == []
    assert ledger(shop) == {"cash": -476, "revenue": 1000, "bad_debt": -600, "tax": 76}


def test_a_write_off_may_leave_the_tax_due(lite):
    note = lite.write_off(march(lite), "insolvent", keep_tax=True)
    assert (str(note.tax), str(note.total)) == ("0.00", "-1190.00")
    assert ledger(lite) == {"revenue": 1000, "bad_debt": -1190, "tax": 190}
    assert [str(row.tax) for row in lite.ledger.tax_report()] == ["190.00"]


@pytest.mark.parametrize(("keep_tax", "bad_debt", "tax"), [(False, -900, 19), (True, -1071, 190)])
def test_a_debt_that_is_paid_after_all_is_no_credit_to_the_customer(lite, keep_tax, bad_debt, tax):
    lite.write_off(number := march(lite), "insolvent", keep_tax=keep_tax)
    with pytest.raises(Refused, match=r"1190.00 USD of INV-000001 was written off"):
        lite.payments.add(number, None, "from the liquidator")
    assert lite.payments.add(number, 119, "from the liquidator").open == 0
    assert lite.invoices.list()[-1].tie == f"reverses the write-off of {number}"
    assert ledger(lite) == {"cash": -119, "revenue": 1000, "bad_debt": bad_debt, "tax": tax}


def yearly(shop, fee=365, plan=""):
    """It earns 1.00 a day. It is unpaid, and January to March have been released."""
    plan += f'\nfee = "{fee}"\nfee_timing = "advance"\ninterval = "year"'
    shop.terms(catalog(plan=plan, customer='tax = "20%"', subscription="start = 2026-01-01"))
    number = shop.invoice_on("01-01T08:00").number
    shop.close_on("04-01")
    return number


def test_a_credit_for_a_cancellation_is_set_against_the_debt_before_a_write_off(lite):
    number = yearly(lite)
    lite.subscriptions.end("acme")
    note = lite.invoice_on("04-02").number
    with pytest.raises(Refused, match=f"payments apply --credit {note} --invoice {number}"):
        lite.write_off(number, "insolvent")
    lite.payments.apply(note, number)
    assert str(lite.write_off(number, "insolvent").total) == "-108.00"
    assert (ledger(lite), lite.receivables()) == ({"revenue": 90, "bad_debt": -90}, [])


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_void_takes_back_what_a_running_fee_has_earned(lite, is_locked):
    number = yearly(lite)
    if is_locked:
        lite.ledger.lock("2026-03", "reported")
    lite.at("04-10").void(number, "a mistake")
    for _ in range(2):
        rows = [(row.recognized, row.accrued) for row in lite.revenue()[:4]]
        deferred = [row.deferred for row in lite.revenue()[:4]]
        assert deferred == ([334, 306, 275, 0] if is_locked else [365, 365, 365, 0])
        assert rows == ([(31, 0), (28, 0), (31, 0), (-90, 0)] if is_locked else [(0, 0)] * 4)
        assert ledger(lite) == {}
        lite.close_on("06-02")


def months(shop, count=4):
    return [(row.recognized, row.deferred) for row in shop.revenue()[:count]]


def test_a_change_of_the_tax_in_a_running_fee_is_earned_as_the_fee_is(lite):
    number = yearly(lite, 438, "prices_include_tax = true")
    lite.customers.change("acme", tax="exempt")
    again = lite.reissue(number, "wrong tax", retax=True).replacement.number
    assert ledger(lite) == {"revenue": 108, "deferred": 330}
    assert [str(recognized) for recognized, _ in months(lite, 3)] == ["37.20", "33.60", "37.20"]
    lite.void(again, "a mistake")
    assert ledger(lite) == {}


def test_a_change_of_the_tax_in_a_fee_whose_period_has_closed_goes_to_its_months(lite):
    number = yearly(lite, 438, "prices_include_tax = true")
    lite.subscriptions.end("acme")
    note = lite.invoice_on("04-02").number
    lite.customers.change("acme", tax="exempt")
    assert lite.reissue(number, "wrong tax", retax=True).still_to_retax == [note]
    lite.reissue(note, "wrong tax", retax=True)
    assert ledger(lite) == {"revenue": 108}
    assert [str(recognized) for recognized, _ in months(lite, 3)] == ["37.20", "33.60", "37.20"]


def test_a_fee_leaves_deferred_revenue_as_it_is_earned_though_no_close_ran(lite):
    yearly(lite)
    lite.subscriptions.end("acme", at="2026-06-16")
    before = months(lite.at("07-02"), 6)[3:]
    lite.close_on("07-02")
    assert months(lite, 7)[3:] == [(30, 245), (31, 214), (15, 199), (0, 0)]
    assert [deferred for _, deferred in before] == [245, 214, 199]


def test_a_void_and_the_credit_that_it_takes_back_leave_nothing_open(lite):
    number = yearly(lite)
    lite.subscriptions.end("acme")
    assert totals(lite.close_on("04-02")) == ["-330.00"]
    assert str(lite.void(number, "a mistake").remainder.total) == "330.00"
    assert (ledger(lite), lite.receivables()) == ({}, [])


def test_a_write_off_is_reversed_before_a_change_of_tax_or_a_void(lite):
    lite.payments.add(number := march(lite), "1184.05", "less the bank's fee")
    lite.write_off(number, "the bank's fee")
    lite.customers.change("acme", tax="25%")
    again = lite.reissue(number, "wrong tax", retax=True)
    assert (str(again.write_off_reversal.total), str(lite.receivables()[0].open)) == (
        "5.95",
        "65.95",
    )
    lite.write_off(again.replacement.number, "they will not pay more")
    assert str(lite.void(again.replacement.number, "a mistake").cancellation.total) == "-1250.00"
    assert ledger(lite) == {"cash": Fraction("-1184.05")}


def two_to_review(shop):
    bolt = '[customers.bolt]\nsubscriptions = [{ plan = "basic", start = 2026-03-01 }]'
    shop.terms(catalog(policy='issue = "manual"', more=bolt))
    shop.send(use(100, "03-10"), use(7, "03-10", customer="bolt"))
    shop.at("04-02").sources.heartbeat("api")
    assert totals(shop.close(dry_run=True)) == ["100.00", "7.00"]


def test_the_history_names_the_person_who_issued_a_document(shop):
    two_to_review(shop)
    shop.close(customers=["bolt"])
    shop.close()
    shop.close()

    def issued(**about):
        found = history.search(shop.log.database, history.About(**about), None, 10)
        return [(its.actor, its.summary) for its in found if its.kind == "invoice.issue"]

    bolts, acmes = (("tester", f"issued INV-00000{n}") for n in (1, 2))
    assert issued() == [acmes, bolts]
    assert (issued(customer="acme"), issued(documents=["INV-000001"])) == ([acmes], [bolts])
    assert shop.reconcile().diffs == []


def test_a_person_issues_one_customers_invoice_as_it_was_previewed(shop):
    two_to_review(shop)
    shop.at("04-03").send(use(3, "04-02"))
    assert totals(shop.close(customers=["bolt"])) == ["7.00"]
    assert totals(shop.close(dry_run=True)) == ["100.00"]
    assert totals(shop.close(customers=["acme", "bolt"])) == ["100.00"]
    with pytest.raises(Refused, match="acne"):
        shop.close(customers=["acne"])


@pytest.mark.parametrize(
    ("change", "words", "total"),
    [
        (lambda shop: shop.send(use(5, "03-30")), "from 100.00 USD to 105.00 USD", "105.00"),
        (lambda shop: shop.one_offs.charge("acme", 1, "fee"), "to 101.00 USD", "101.00"),
        (lambda shop: shop.customers.change("acme", name="Acme Ltd"), "in its details", "100.00"),
    ],
)
def test_an_invoice_that_has_changed_since_its_preview_is_not_issued(lite, change, words, total):
    two_to_review(lite)
    change(lite)
    closing = lite.close(customers=["acme", "bolt"])
    assert (totals(closing), [its.customer for its in closing.blocked]) == (["7.00"], ["acme"])
    assert words in closing.blocked[0].reason
    assert totals(lite.close(dry_run=True, customers=["acme"])) == [total]
    assert [its.number for its in lite.close(customers=["acme"]).issued] == ["INV-000002"]


def test_a_part_is_written_off_once_however_many_retries_race(shop):
    number, key = march(shop), IdempotencyKey("retried", "the same request")
    with ThreadPoolExecutor(4) as pool:
        request = WriteOff("insolvent", amount="119")
        notes = {its.number for its in pool.map(lambda _: request.run(shop, number, key), range(4))}
    assert (notes, str(shop.receivables()[0].open)) == ({"CN-000001"}, "1071.00")


@pytest.mark.parametrize(("at", "due"), [("2026-04-01", 30), ("2026-04-11", 20)])
def test_a_plan_that_replaces_a_void_fee_is_billed_for_its_own_days(lite, at, due):
    small = '[plans.small]\ncurrency = "USD"\nfee = 30\nfee_timing = "advance"'
    lite.terms(catalog(plan=IN_ADVANCE, subscription="start = 2026-04-01", more=small))
    lite.void(lite.invoice_on("04-01T08:00").number, "the wrong plan")
    lite.at("04-11").subscriptions.change("acme", "small", at=at, manner=Manner(retroactive=True))
    lite.close_on("04-12")
    assert (paid(lite), ledger(lite)) == (due, {"deferred": due})
