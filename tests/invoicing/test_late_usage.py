import pytest

from meterbook import Refused
from meterbook.core.instants import to_micros
from meterbook.core.periods import Span
from meterbook.invoicing import closed_periods
from meterbook.rating.adjustments import quantities
from scenario import SIGNED, catalog, lines, time, totals, use


def march(shop, units=100, **terms):
    """March is invoiced for so many units, from the event `m`."""
    shop.terms(catalog(**terms))
    shop.send(use(units, "03-10", "m"))
    return shop.invoice_on("04-02")


def held(shop):
    shop.close()
    (review,) = shop.reviews.list()
    return review


def test_past_the_age_bound_usage_is_recorded_and_priced_but_not_billed(shop):
    march(shop)
    shop.close_on("05-02")
    shop.send(use(3, "03-20"))
    assert lines(shop.invoice_on("06-02")) == [("usage", "3.00", "Mar")]

    assert shop.send(use(9, "03-21")) == {"accepted": 1}

    assert lines(shop.invoice_on("07-02")) == []
    (entry,) = shop.unbilled()
    assert (entry.reason, entry.period_start, str(entry.amount)) == (
        "too_old",
        time("03-01"),
        "9.00",
    )
    assert (entry.events, entry.quantities) == (1, {"units": 9})


def test_periods_that_close_together_do_not_age_each_other(lite):
    lite.terms(catalog())
    lite.send(use(100, "03-10"))
    assert len(lite.close_on("08-02").issued) == 5
    lite.send(use(3, "03-20"))
    assert lines(lite.invoice_on("09-02"))[-1] == ("usage", "3.00", "Mar")


def test_with_an_age_bound_of_zero_late_usage_is_never_billed_but_a_void_is_credited(lite):
    march(lite, policy='max_age_periods = 0\nreview_above = "100%"')
    lite.send(use(3, "03-20"))
    lite.events.void("acme", "use", "m", "our test")
    note = lite.invoice_on("05-02")
    assert (note.kind, note.number, str(note.total)) == ("credit_note", "CN-000001", "-100.00")
    assert lite.not_billed() == [("too_old", "3.00", 1)]


def test_over_the_size_bound_it_is_held_until_approved(shop):
    march(shop)
    shop.send(use(21, "03-20"))
    review = held(shop)
    assert (review.customer, review.period_start, str(review.amount)) == (
        "acme",
        time("03-01"),
        "21.00",
    )
    assert lines(shop.invoice_on("05-02")) == []
    assert shop.not_billed() == [("held", "21.00", 1)]
    assert held(shop).id == review.id

    shop.reviews.approve(review.id, reason="real usage")

    assert shop.not_billed() == [("pending", "21.00", 1)]
    assert lines(shop.invoice_on("06-02")) == [("usage", "21.00", "Mar")]
    assert (shop.reviews.list(), shop.unbilled()) == ([], [])


def test_exactly_the_limit_is_not_held_and_small_changes_add_up(lite):
    march(lite, policy="max_age_periods = 9")
    lite.send(use(20, "03-20"))
    assert lines(lite.invoice_on("05-02"))[-1] == ("usage", "20.00", "Mar")
    lite.send(use("0.01", "03-21"))
    assert str(held(lite).amount) == "0.01"
    assert held(lite).detail.startswith("20.00 already posted without review")


@pytest.mark.parametrize(
    ("currency", "free", "over"), [("USD", "1", "1.01"), ("JPY", "100", "101")]
)
def test_the_floor_is_a_hundred_minor_units(lite, currency, free, over):
    march(lite, 0, currency=currency)
    lite.send(use(free, "03-20", "late"))
    assert lite.close().held == []
    lite.send(use(over, "03-20", "late"), correct=True, reason="more")
    assert str(held(lite).amount) == over


def test_an_approval_covers_its_amount_and_no_more(lite):
    march(lite)
    lite.send(use(50, "03-20"))
    lite.reviews.approve(held(lite).id, reason="ok")
    lite.send(use(20, "03-21"))
    assert lite.close().held == []
    lite.send(use(1, "03-22"))
    review = held(lite)
    assert str(review.amount) == "71.00"
    lite.reviews.waive(review.id, reason="enough")
    assert lines(lite.invoice_on("05-02"))[-1] == ("usage", "50.00", "Mar")
    assert lite.not_billed() == [("waived", "21.00", 2)]


def test_an_approval_lapses_when_nothing_is_due(lite):
    march(lite)
    lite.send(use(50, "03-20", "late"))
    lite.reviews.approve(held(lite).id, reason="ok")
    lite.events.void("acme", "use", "late", "mistake")
    lite.close()
    lite.send(use(50, "03-21"))
    assert str(held(lite).amount) == "50.00"


def test_a_decision_is_refused_once_the_events_have_changed_even_for_the_same_amount(shop):
    march(shop)
    shop.send(use(50, "03-20", "late"))
    stale = held(shop)
    shop.events.void("acme", "use", "late", "wrong day")
    shop.send(use(50, "03-21"))

    for decide in (shop.reviews.approve, shop.reviews.waive):
        with pytest.raises(Refused, match="have changed"):
            decide(stale.id, reason="ok")

    assert held(shop).id != stale.id
    assert [review.state for review in shop.reviews.list(all=True)] == ["replaced", "open"]


def test_waived_events_stay_waived_and_later_ones_are_billed(shop):
    march(shop)
    shop.send(use(50, "03-20", "late"))
    shop.reviews.waive(held(shop).id, reason="our outage")
    shop.send(use(60, "03-20", "late"), correct=True, reason="recount")
    shop.send(use(4, "03-21"))
    assert lines(shop.invoice_on("05-02"))[-1] == ("usage", "4.00", "Mar")
    assert shop.not_billed() == [("waived", "60.00", 1)]
    assert shop.verify().mismatches == []


@pytest.mark.parametrize(("units", "why"), [(10, "credit"), (200, "would not lower")])
def test_a_credit_or_a_correction_cannot_be_waived(lite, units, why):
    march(lite)
    lite.send(use(units, "03-10", "m"), correct=True, reason="recount")
    with pytest.raises(Refused, match=why):
        lite.reviews.waive(held(lite).id, reason="no")


def test_a_backfill_is_excluded_at_any_age_until_approved(shop):
    march(shop)
    shop.close_on("05-02")
    shop.close_on("07-02")
    staged = [use(9, "03-20"), use(100, "03-10", "m"), use(4, "07-01"), use(2, "06-15")]
    assert shop.send(*staged, backfill="lost", source="old") == {"accepted": 3, "duplicate": 1}

    assert [source.name for source in shop.sources.list().sources] == ["api"]
    assert [str(one.amount) for one in shop.backfills.show("lost").worth] == [
        "9.00",
        "2.00",
        "4.00",
    ]
    assert lines(shop.invoice_on("08-02")) == []
    assert shop.not_billed() == [("backfill", amount, 1) for amount in ("9.00", "2.00", "4.00")]

    assert shop.backfills.approve("lost", "found the logs").accepted == 3

    assert lines(shop.invoice_on("09-02")) == [("usage", "9.00", "Mar")]
    assert shop.not_billed() == [("held", "2.00", 1), ("held", "4.00", 1)]
    with pytest.raises(Refused, match="already approved"):
        shop.send(use(1, "03-22"), backfill="lost")


def test_a_staged_event_claims_no_key_and_a_rejected_backfill_is_never_billed(lite):
    lite.terms(catalog())
    lite.send(use(5, "03-10", "a"), use(7, "03-11"), backfill="maybe")
    assert lite.send(use(5, "03-10", "a")) == {"accepted": 1}
    assert lite.not_billed() == [("backfill", "7.00", 1)]
    lite.backfills.reject("maybe", "test data")
    assert (totals(lite.close_on("04-02")), lite.unbilled()) == (["5.00"], [])


def test_late_usage_is_rated_with_its_whole_period(lite):
    tiers = (
        'model = "graduated", included = 10, tiers = [{ up_to = 95, price = 1 }, { price = "0.5" }]'
    )
    assert lines(march(lite, price=tiers, plan="minimum = 92")) == [
        ("usage", "90.00"),
        ("minimum", "2.00"),
    ]
    lite.send(use(15, "03-20"))
    april = lite.invoice_on("05-02")
    assert lines(april)[1:] == [("usage", "10.00", "Mar"), ("minimum", "-2.00", "Mar")]
    assert [(tier.quantity, str(tier.unit_price)) for tier in april.lines[1].tiers] == [
        (5, "1"),
        (10, "0.5"),
    ]


def test_an_amendment_is_its_own_document_at_most_once_a_day(shop):
    invoice = march(shop, policy='adjustments = "amendment"')
    shop.send(use(5, "03-20"))
    (first,) = shop.close().issued
    assert (first.amends, first.period_start, lines(first)) == (
        invoice.number,
        time("03-01"),
        [("usage", "5.00", "Mar")],
    )

    shop.send(use(90, "03-10", "m"), correct=True, reason="recount")
    assert shop.close_on("04-02T23:59").issued == []
    second = shop.invoice_on("04-03")
    assert (second.number, second.kind, str(second.total)) == ("CN-000001", "credit_note", "-10.00")


def test_after_the_end_late_usage_is_amended_until_the_calendar_ages_it(lite):
    march(lite, subscription="start = 2026-03-01\nend = 2026-03-15")
    lite.close_on("05-02")
    lite.send(use(5, "03-12"))
    assert [(invoice.amends, str(invoice.total)) for invoice in lite.close_on("06-02").issued] == [
        ("INV-000001", "5.00")
    ]
    lite.send(use(3, "03-13"), use(1, "03-15"))
    assert lite.close_on("06-09").issued == []
    assert lite.not_billed() == [("no_subscription", None, 1), ("too_old", "3.00", 1)]


def test_a_correction_is_billable_wherever_its_event_was(lite):
    march(lite, policy="max_age_periods = 0")
    lite.send(use(5, "03-20", "old"))
    lite.send(use(110, "03-10", "m"), use(6, "03-20", "old"), correct=True, reason="recount")
    assert lines(lite.invoice_on("05-02"))[-1] == ("usage", "10.00", "Mar")
    assert lite.not_billed() == [("too_old", "6.00", 1)]


def test_a_correction_may_move_an_event_into_a_period_past_its_age_bound(lite):
    march(lite, policy="max_age_periods = 0")
    lite.send(use(100, "04-10"), use(7, "04-11", "moved"))
    lite.close_on("05-02")
    lite.send(use(7, "03-11", "moved"), correct=True, reason="wrong month")
    assert lines(lite.invoice_on("06-02")) == [
        ("usage", "7.00", "Mar"),
        ("usage", "-7.00", "Apr"),
    ]
    assert lite.verify().mismatches == []


def test_late_events_that_frozen_terms_cannot_read_or_price_are_left_out(lite):
    meter = (
        'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]\ndefault = { model = "a" }'
    )
    march(lite, meter=meter, price='where = { model = "a" }, price = 1')
    lite.send(use("many", "03-20"), use(4, "03-20", model="b"), use(2, "03-20"))
    assert lines(lite.invoice_on("05-02")) == [("usage", "2.00", "Mar")]
    assert lite.not_billed() == [("unpriced", None, 1), ("unreadable", None, 1)]


def test_a_late_level_corrects_each_period_that_it_carries_into(lite):
    march(
        lite,
        0,
        meter='aggregation = "time_weighted"\nvalue = "units"',
        policy="review_floor = 99\nmax_age_periods = 1",
    )
    lite.close_on("05-02")
    lite.send(use(31, "03-22"))
    assert lines(lite.invoice_on("06-02")) == [("usage", "31.00"), ("usage", "31.00", "Apr")]
    assert lite.not_billed() == [("too_old", "10.00", 1)]


def test_a_waiver_does_not_reach_an_event_that_is_later_moved_into_its_period(lite):
    march(lite)
    lite.send(use(10, "04-03", "moved"), use(500, "03-11"))
    lite.reviews.waive(held(lite).id, reason="our outage")
    lite.send(use(10, "03-30", "moved"), correct=True, reason="wrong month")
    assert lines(lite.invoice_on("05-02")) == [("usage", "10.00", "Mar")]
    assert lite.not_billed() == [("waived", "500.00", 1)]


def test_moving_an_event_that_was_not_billable_does_not_escape_the_age_bound(lite):
    march(lite, policy="max_age_periods = 0")
    lite.send(use(9, "02-10", "moved"))
    lite.send(use(9, "03-11", "moved"), correct=True, reason="wrong month")
    assert lite.not_billed() == [("too_old", "9.00", 1)]


def test_a_level_that_is_moved_back_carries_through_the_periods_between(lite):
    meter = 'aggregation = "time_weighted"\nvalue = "units"'
    march(lite, 0, meter=meter, policy="review_floor = 99\nmax_age_periods = 0")
    lite.close_on("05-02")
    lite.send(use(31, "05-03", "moved"))
    lite.send(use(31, "03-22", "moved"), correct=True, reason="wrong month")
    assert lines(lite.invoice_on("06-02"))[1:] == [
        ("usage", "10.00", "Mar"),
        ("usage", "31.00", "Apr"),
    ]


def test_a_forced_close_that_only_ages_a_period_is_still_a_decision(lite):
    march(lite, subscription="start = 2026-03-01\nend = 2026-04-01")
    assert lite.at("06-02").close("2026-06-01", force=True, reason="gone").issued == []
    assert (lite.history()[-1].kind, lite.history()[-1].reason) == ("close.force", "gone")


def test_a_late_peak_is_reported_once_across_a_plan_change(lite):
    change = 'start = 2026-03-01\nchanges = [{ at = 2026-03-16, plan = "next" }]'
    meter = 'aggregation = "max"\nvalue = "units"'
    march(lite, meter=meter, subscription=change, more='[plans.next]\nextends = "basic"')
    lite.send(use(105, "03-20"))
    assert lite.unbilled()[0].quantities == {"units": 5}


def test_the_size_bound_of_a_negative_invoice_is_a_share_of_its_size(lite):
    lite.terms(catalog(meter=SIGNED, policy='review_above = "10%"'))
    lite.send(use(-500, "03-10"))
    lite.close_on("04-02")
    lite.send(use(50, "03-11"))
    assert ("usage", "50.00", "Mar") in lines(lite.invoice_on("05-02"))
    assert [period.adjustments for period in lite.lateness().periods][:1] == [1]


def test_a_late_event_at_a_periods_edge_touches_only_its_own():
    march = Span(time("03-01"), time("04-01"))
    start, end = (to_micros(one) for one in (march.start, march.end))
    touched = [
        closed_periods.is_touched(march, False, [(at, at)])
        for at in (start - 1, start, end - 1, end)
    ]
    assert touched == [False, True, True, False]


LENIENT = "review_floor = 1000"


LEVEL = 'aggregation = "time_weighted"\nvalue = "units"'


@pytest.mark.parametrize(("first", "moved"), [("04-01", "02-27"), ("04-02", "03-01")])
def test_a_level_moved_from_a_periods_very_end_is_never_too_old_there(lite, first, moved):
    start = "start = 2026-02-01"
    policy = f"max_age_periods = 0\n{LENIENT}"
    lite.terms(catalog("price = 31", meter=LEVEL, policy=policy, subscription=start))
    lite.close_on("04-01T07:00")
    lite.send(use(10, first, "level"))
    lite.send(use(10, moved, "level"), correct=True, reason="wrong month")
    assert ("usage", "310.00", "Mar") in lines(lite.invoice_on("05-02"))


def test_an_earlier_cut_sees_no_later_waiver_or_repricing(lite):
    lite.terms(catalog())
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    lite.send(use(50, "03-11"))
    lite.close_on("05-02")
    lite.reviews.waive(lite.reviews.list()[0].id, reason="our fault")
    lite.terms(catalog("price = 2"), retroactive=True)
    lite.reprice("INV-000001", confirm=True, reason="the wrong price")
    with lite.log.database.read() as tx:
        march = closed_periods.find(tx, (1, time("03-01")))
    (waiver,), (before,) = march.waivers, march.superseded
    assert [len(march.as_at(waiver.through + n).waivers) for n in (0, 1)] == [0, 1]
    assert [march.as_at(before.seq + n).terms for n in (-1, 0)] == [before.terms, march.terms]
    assert before.terms != march.terms


def test_a_level_that_came_too_late_is_listed_for_the_periods_that_it_would_carry_into(lite):
    lite.terms(catalog("price = 1", meter=LEVEL, policy="max_age_periods = 0"))
    lite.close_on("05-02")
    lite.send(use(31, "03-31"))
    lite.close()
    assert [one[:2] for one in lite.not_billed()] == [("too_old", "1.00"), ("too_old", "31.00")]


def test_an_event_that_was_too_old_stays_so_when_it_is_moved(lite):
    lite.terms(catalog(policy=f"max_age_periods = 0\n{LENIENT}"))
    lite.close_on("05-02")
    lite.send(use(5, "04-10", "old"))
    lite.send(use(5, "03-10", "old"), correct=True, reason="wrong month")
    assert lite.not_billed() == [("too_old", "5.00", 1)]


def test_a_waived_level_stays_waived_where_it_carries_though_it_moves_within_its_month(lite):
    lite.terms(catalog("price = 1", meter=LEVEL))
    lite.close_on("05-02")
    lite.send(use(31, "03-31", "level"))
    lite.close()
    lite.reviews.waive(lite.reviews.list()[-1].id, reason="April is forgiven")
    lite.send(use(31, "03-30", "level"), correct=True, reason="a day earlier")
    assert [one[:2] for one in lite.not_billed()] == [("held", "2.00"), ("waived", "31.00")]


def test_late_quantities_add_up_over_a_plan_change_and_a_fee_is_none_of_them(lite):
    change = 'start = 2026-04-01\nchanges = [{ at = 2026-04-11, plan = "next" }]'
    lite.terms(
        catalog(plan="fee = 30", subscription=change, more='[plans.next]\nextends = "basic"')
    )
    april = lite.invoice_on("05-02")
    lite.send(use(1, "04-05"), use(2, "04-20"))
    assert [entry.quantities for entry in lite.unbilled()] == [{"units": 3}]
    with lite.log.database.read() as tx:
        assert quantities(closed_periods.find(tx, (1, time("04-01"))).terms, april.lines) == {}


def test_no_stated_age_bound(shop):
    shop.terms(catalog(subscription="start = 2026-01-01"))
    for month in range(1, 6):
        shop.send(use(100, f"0{month}-10"))
        shop.close_on(f"0{month + 1}-01T06:00")
    shop.send(use(4, "05-20"), use(9, "01-20"))
    assert lines(shop.invoice_on("07-02")) == [("usage", "4.00", "May")]
    assert shop.not_billed() == [("too_old", "9.00", 1)]
