"""The exact edges of the watermark, the bounds and pricing, where a `<` could pass for a `<=`."""

from datetime import timedelta

import pytest

from meterbook import FileOptions, Refused
from meterbook.billing import closed
from meterbook.billing.horizon import Horizon
from meterbook.catalog.model import SourceRule
from meterbook.instants import to_micros
from meterbook.log.sources import Origin, Partition, ProducersWord, Source
from meterbook.periods import Span
from meterbook.pricing.usage import MeterUsage
from scenario import catalog, lines, time, totals, use

LENIENT = "review_floor = 1000"
LEVEL = 'aggregation = "time_weighted"\nvalue = "units"'


def position(shop):
    return shop.sources.list().sources[0].position


# The watermark


def test_a_heartbeat_may_be_just_five_minutes_fast(lite):
    lite.at("03-10").sources.heartbeat("s", time("03-10T00:05"))
    assert position(lite) == time("03-10")
    with pytest.raises(Refused, match="future"):
        lite.sources.heartbeat("s", time("03-10T00:05:00.000001"))


def test_an_old_delivery_does_not_bring_back_a_retired_source(lite):
    lite.send(use(1, "03-10"), source="s")
    lite.sources.retire("s", "switched off")
    lite.send(use(1, "03-10"), source="s")
    assert lite.sources.list().sources[0].retired


def test_an_idle_source_gets_nowhere_before_it_has_been_silent_for_that_long():
    source = Source("s", time("03-10"), rule=SourceRule(idle_after=timedelta(days=1)))
    assert source.position(time("03-10T23:59:59.999999")) is None
    assert source.position(time("03-11")) == time("03-10")
    assert source.idle_through(time("03-05")) == time("03-11")
    assert source.idle_through(time("03-20")) == time("03-21")


def test_a_source_goes_no_further_than_its_slowest_producer(lite):
    lite.at("03-10").sources.heartbeat("s", time("03-02"), ProducersWord("slow"))
    lite.sources.heartbeat("s", time("03-11"), ProducersWord("fast"))
    assert position(lite) == time("03-02")
    lite.at("03-20").sources.heartbeat("s", time("03-20"), ProducersWord("slow"))
    assert position(lite) == time("03-10")  # a fast clock was believed only up to the present


def test_a_producer_is_listed_while_it_runs_or_events_of_its_are_missing(lite):
    lite.at("03-10").sources.heartbeat("other", word=ProducersWord("running"))
    lite.sources.heartbeat("s", word=ProducersWord("done", last=True))
    lite.sources.heartbeat("s", word=ProducersWord("lossy", sent=3, last=True))
    assert [(one.id, one.missing) for one in lite.sources.producers("s")] == [("lossy", 3)]
    lite.sources.retire("s", "its disk was lost", producer="lossy")
    assert lite.history()[-1].summary.endswith("of whose events 3 never arrived")
    assert [one.id for one in lite.sources.producers()] == ["running"]


def test_a_loss_names_the_offsets():
    assert "offsets 10 to 14." in Partition("t", 0, Origin("c"), 10, lost_to=15).loss
    assert "ends before offset 10," in Partition("t", 0, Origin("c"), 10, lost_to=9).loss


def test_a_period_closes_if_it_had_begun_by_the_last_event():
    march, grace = Span(time("03-01"), time("04-01")), timedelta()
    assert Horizon("through", time("05-01"), time("03-01")).allows(march, grace)
    assert not Horizon("through", time("05-01"), time("02-28T23:59")).allows(march, grace)


def test_a_fee_in_advance_waits_for_no_source_and_passes_no_time_that_was_given():
    now, earlier = time("05-01"), time("04-01")
    assert Horizon("watermark", earlier, now).present(now) == now
    assert Horizon("through", earlier, now).present(now) == earlier
    assert Horizon("watermark", now, earlier).present(now) == earlier


# The bounds


def test_the_size_bound_of_a_negative_invoice_is_a_share_of_its_size(lite):
    lite.terms(catalog(policy='review_above = "10%"'))
    lite.send(use(-500, "03-10"))
    lite.close_on("04-02")
    lite.send(use(50, "03-11"))
    assert ("usage", "50.00", "Mar") in lines(lite.invoice_on("05-02"))
    assert [one.adjustments for one in lite.lateness().periods][:1] == [1]


def test_a_late_event_at_a_periods_edge_touches_only_its_own():
    march = Span(time("03-01"), time("04-01"))
    start, end = (to_micros(one) for one in (march.start, march.end))
    touched = [
        closed.is_touched(march, False, [(at, at)]) for at in (start - 1, start, end - 1, end)
    ]
    assert touched == [False, True, True, False]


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
        march = closed.find(tx, (1, time("03-01")))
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


# Identity


def test_a_row_without_an_id_brings_back_the_voided_event_that_it_revises(lite):
    def deliver(units, **how):
        row = {key: one for key, one in use(units, "03-10").items() if key != "id"}
        return lite.record([row], options=FileOptions(id_from_content=True), **how)

    lite.at("03-20").terms(catalog())
    lite.events.void_import(deliver(5).import_id, "wrong")
    assert deliver(7, correct=True, reason="revised").corrected == 1
    assert totals(lite.close_on("04-02")) == ["7.00"]


# Pricing


def test_usage_that_just_meets_the_minimum_has_no_top_up(lite):
    lite.terms(catalog(plan='minimum = 15\nfee = 5\ndescription = "Starter"'))
    lite.send(use(10, "03-10"))
    march = lite.invoice_on("04-02")
    assert lines(march) == [("fee", "5.00"), ("usage", "10.00")]
    assert march.lines[0].description == "Starter"


@pytest.mark.parametrize(
    ("price", "per"),
    [('model = "package", size = 100, price = 3', 100), ("price = 3, per = 50", 50)],
)
def test_a_line_says_what_its_price_is_for(lite, price, per):
    lite.terms(catalog(price))
    assert lite.invoice_on("04-02").lines[0].per == per


def test_a_slice_with_no_usage_has_no_share_of_a_volume_price(lite):
    change = 'start = 2026-04-01\nchanges = [{ at = 2026-04-11, plan = "next" }]'
    volume = 'model = "volume", tiers = [{ price = 1 }]'
    lite.terms(catalog(volume, subscription=change, more='[plans.next]\nextends = "basic"'))
    lite.send(use(30, "04-20"))
    assert lines(lite.invoice_on("05-02")) == [("usage", "0.00"), ("usage", "30.00")]


def test_unique_users_are_counted_once_over_a_period_that_spans_months(lite):
    meter = 'aggregation = "unique_count"\nvalue = "units"'
    lite.terms(catalog(meter=meter, subscription='start = 2026-03-15\nalign = "start"'))
    lite.send(use("a", "03-20"), use("a", "04-02"), use("b", "04-02"), use("c", "03-21"))
    assert totals(lite.close_on("04-16")) == ["3.00"]


def test_unreadable_events_add_up_and_the_first_is_named():
    usage = MeterUsage("sum")
    for events, seq in [(2, 7), (3, 4), (1, 9)]:
        usage.add_unreadable(events, seq)
    assert (usage.unreadable, usage.first_unreadable) == (6, 4)


def test_a_grant_does_not_cover_the_period_that_begins_as_it_expires(lite):
    lite.terms(catalog())
    lite.at("03-01").prepaid.add("acme", 100, "deal", expires="2026-04-01", free=True)
    lite.send(use(10, "03-10"), use(20, "04-10"))
    assert totals(lite.close_on("05-02")) == ["0.00", "20.00"]


def test_a_credit_goes_back_to_the_last_grant_drawn_and_no_more_than_it_paid(lite):
    lite.terms(catalog(policy=LENIENT))
    lite.at("03-01").prepaid.add("acme", 50, "trial", expires="2026-04-01", free=True)
    lite.prepaid.add("acme", 100, "deal", free=True)
    lite.send(use(30, "03-10"), use(25, "03-11", "wrong"), use(15, "03-12", "worse"))
    lite.close_on("04-02")
    lite.events.void("acme", "use", "worse", "a test")
    lite.close_on("05-02")
    assert [str(one.left) for one in lite.balances()] == ["0.00", "95.00"]
    lite.events.void("acme", "use", "wrong", "a test")
    assert lines(lite.invoice_on("06-02"))[-3:] == [
        ("usage", "-25.00", "Mar"),
        ("prepaid", "20.00", "Mar"),
        ("prepaid", "5.00", "Mar"),
    ]
