"""Seats that are billed in advance: 365.00 a seat a year, which is 1.00 a day."""

from fractions import Fraction

import pytest

from meterbook import InvalidTerms, bill
from meterbook.invoicing.close import planning
from price_lists import amounts, assert_proven, listed
from scenario import ROOT, catalog, paid, time, totals, use, write

YEAR = 'start = 2026-04-01\nalign = "start"'


def seats(price="price = 365", aggregation="time_weighted", plan="", subscription="", **terms):
    return catalog(
        price,
        meter=f'aggregation = "{aggregation}"\nvalue = "units"\ndescription = "Seats"',
        plan=f'interval = "year"\nin_advance = ["units"]\n{plan}',
        subscription=f"{YEAR}\n{subscription}",
        **terms,
    )


def report(shop, count, at, id=None):
    shop.send(use(count, at, id))
    return shop.close()


def test_seats_are_billed_at_the_start_and_as_they_are_added(shop, tmp_path):
    shop.terms(seats())
    assert totals(report(shop, 1, "04-01")) == ["365.00"]
    assert totals(report(shop, 1, "06-01")) == []
    (added,) = report(shop, 6, "09-29").issued
    assert listed(added) == [
        (f"In advance for {added.period}: Seats, 5 more from 29 September 2026", "920.00")
    ]
    assert [event.value for event in shop.explain(added.number, 1).lines[0].events] == [
        "1",
        "1",
        "6",
    ]
    renewal = shop.invoice_on("2027-04-02")
    assert [(str(line.quantity), str(line.amount)) for line in renewal.lines] == [("6", "2190.00")]
    assert_proven(shop, tmp_path)


def test_seats_that_are_removed_or_voided_are_credited(lite, tmp_path):
    lite.terms(seats(aggregation="running_level", customer='tax = "10%"'))
    assert totals(report(lite, 3, "04-01")) == ["1204.50"]
    assert totals(report(lite, 10, "09-29", "slip")) == ["2024.00"]
    lite.events.void("acme", "use", "slip", "a slip")
    assert totals(lite.close()) == ["-2024.00"]
    (credit,) = report(lite, -2, "2027-03-22").issued
    assert listed(credit)[0][0].endswith("Seats, 2 fewer from 22 March 2027")
    assert (credit.kind, str(credit.total)) == ("credit_note", "-22.00")
    assert totals(lite.close_on("2027-04-02")) == ["401.50"]
    assert_proven(lite, tmp_path)


def test_a_late_report_adjusts_its_closed_year_and_the_one_that_was_billed_ahead(lite, tmp_path):
    lite.terms(seats())
    report(lite, 2, "04-01")
    lite.close_on("2027-04-02")
    assert totals(report(lite, 3, "2027-03-22")) == ["365.00"]
    assert amounts(lite.invoice_on("2028-04-02")) == ["10.00", "1095.00"]
    assert_proven(lite, tmp_path)


def test_in_all_they_pay_what_they_would_in_arrears(lite, tmp_path):
    terms = {
        "price": 'price = 365 }, { meter = "calls", price = 1',
        "plan": 'fee = 100\nfee_timing = "advance"',
        "subscription": 'discount = "10%"\nend = 2027-04-01\n'
        'overrides = [{ meter = "units", price = 730, from = 2026-12-22 }]',
        "more": '[meters.calls]\nevent = "call"\naggregation = "count"',
    }
    lite.terms(seats(**terms))
    lite.at("04-01").prepaid.add("acme", 50, "trial", free=True)
    for count, at in [(5, "04-01"), (8, "05-10T09:30"), (4, "12-22")]:
        report(lite, count, at)
        lite.send(use(None, at, type="call"))
    lite.close_on("2027-04-02")
    # Seat-days: 5 x 39.39583 + 8 x 225.60417 = 2,001.81; then 4 x 100, at 2.00.
    # With the fee and 3 calls that is 2,904.81, less 10% and the grant.
    assert paid(lite) == Fraction("2564.33")
    assert_proven(lite, tmp_path)


def test_they_are_revenue_month_by_month(lite):
    lite.terms(seats())
    report(lite, 1, "04-01")
    report(lite, 3, "05-22")
    lite.close_on("07-01")
    months = [(row.month, str(row.recognized), str(row.deferred)) for row in lite.revenue()]
    assert months[:3] == [
        ("2026-04", "30.00", "335.00"),
        ("2026-05", "51.00", "912.00"),
        ("2026-06", "90.00", "822.00"),
    ]


def test_a_refund_of_seats_is_not_given_twice(lite):
    lite.terms(seats(subscription="end = 2027-04-01"))
    (invoice,) = report(lite, 2, "04-01", "only").issued
    lite.one_offs.credit(None, None, "goodwill", invoice=invoice.number)
    report(lite, 1, "09-29")
    lite.close_on("2027-04-02")
    assert (paid(lite), lite.reconcile().diffs) == (0, [])


@pytest.mark.parametrize(("approved", "owed"), [(True, ["1839816.00"]), (False, [])])
def test_an_absurd_number_of_seats_is_held(lite, approved, owed):
    lite.terms(seats())
    report(lite, 1, "04-01")
    closing = report(lite, 10**4, "09-29", "slip")
    assert (closing.issued, "held for review" in closing.blocked[0].reason) == ([], True)
    lite.customers.change("acme", name="Acme")
    lite.close()
    (review,) = lite.reviews.list()
    if approved:
        lite.reviews.approve(review.id, reason="real")
    else:
        lite.events.void("acme", "use", "slip", "a slip")
    assert (totals(lite.close()), lite.reviews.list()) == (owed, [])


def test_other_events_do_not_have_the_close_read_the_seats(lite, monkeypatch):
    lite.terms(seats())
    report(lite, 1, "04-01")
    asked, read = [], planning.seat_histories
    monkeypatch.setattr(
        planning, "seat_histories", lambda *given: asked.extend(given[1]) or read(*given)
    )
    lite.send(use(1, "04-05", type="call"))
    assert (lite.close().issued, asked) == ([], [])
    assert (totals(report(lite, 2, "2027-03-31")), len(asked)) == (["1.00"], 1)


@pytest.mark.parametrize(
    ("terms", "problem"),
    [
        ({"aggregation": "max"}, "units is not known in advance"),
        ({"price": "price = 365, included = 2"}, "put those in the meter's formula"),
        (
            {"subscription": 'overrides = [{ meter = "units", tiers = [{ price = 1 }] }]'},
            "no tiers",
        ),
    ],
)
def test_only_a_unit_price_for_a_lasting_level_is_billed_in_advance(lite, terms, problem):
    with pytest.raises(InvalidTerms, match=problem):
        lite.terms(seats(**terms))


def test_a_formula_gives_included_seats_at_each_time(lite):
    lite.terms(seats().replace('value = "units"', 'formula = "max(units - 2, 0)"'))
    assert [totals(report(lite, *sent)) for sent in [(1, "04-01"), (4, "09-29")]] == [
        [],
        ["368.00"],
    ]


def test_seats_below_zero_are_not_credited(lite):
    lite.terms(seats(aggregation="running_level", policy="skip_zero_invoices = true"))
    report(lite, 2, "04-01")
    closing = report(lite, -8, "09-29", "too-many")
    assert (closing.issued, "would be -6 from 2026-09-29" in closing.blocked[0].reason) == (
        [],
        True,
    )
    assert "too-many leaves the level below zero" in lite.close_on("2027-04-02").blocked[0].reason
    lite.send(use(6, "09-28"))
    lite.close()
    assert paid(lite) == 2 * 181 + 6


def test_seats_that_a_grant_pays_for_need_no_invoice(lite):
    lite.terms(seats(policy="skip_zero_invoices = true"))
    lite.at("04-01").prepaid.add("acme", 500, "trial", free=True)
    assert (report(lite, 1, "04-01").statements, lite.invoices.list()) == (1, [])


def test_bill_invoices_seats_on_the_days_that_they_were_added(tmp_path):
    events = [use(None, at, type="seats", count=n) for at, n in [("09-29", 6), ("04-01", 1)]]
    file, config = (
        write(tmp_path / "seats.jsonl", events),
        ROOT / "examples/deals/seats/billing.toml",
    )
    issued = bill(file, config=config, clock=lambda: time("12-01")).issued
    assert [(str(invoice.issue_date), str(invoice.total)) for invoice in issued[:2]] == [
        ("2026-04-01", "365.00"),
        ("2026-09-29", "920.00"),
    ]
