"""The exact edges of the watermark, the bounds, identity and pricing: where `<` is not `<=`."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from meterbook import FileOptions, Refused
from meterbook.catalog.model import SourceRule
from meterbook.core.instants import to_micros
from meterbook.core.periods import Span
from meterbook.events.sources import Origin, Partition, ProducersWord, Source
from meterbook.invoicing import closed_periods
from meterbook.invoicing.close.cutoff import CloseCutoff, CloseOptions
from meterbook.invoicing.close.run import close
from meterbook.rating.adjustments import quantities
from meterbook.rating.usage import MeterUsage
from scenario import SIGNED, catalog, lines, outcomes, time, totals, use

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
    assert [(producer.id, producer.missing) for producer in lite.sources.producers("s")] == [
        ("lossy", 3)
    ]
    lite.sources.retire("s", "its disk was lost", producer="lossy")
    assert lite.history()[-1].summary.endswith("of whose events 3 never arrived")
    assert [producer.id for producer in lite.sources.producers()] == ["running"]


def test_a_delivery_does_not_take_a_source_past_its_producers(lite):
    lite.at("03-10").sources.heartbeat("s", time("03-02"), ProducersWord("slow"))
    lite.send(use(1, "03-09"), source="s")
    assert position(lite) == time("03-02")


def test_once_a_producer_is_retired_its_source_stands_where_the_others_do(lite):
    lite.at("03-10").sources.heartbeat("s", time("03-02"), ProducersWord("crashed"))
    lite.sources.heartbeat("s", time("03-09"), ProducersWord("sound"))
    lite.sources.retire("s", " its disk\nwas lost ", producer="crashed")
    assert (position(lite), lite.history()[-1].reason) == (time("03-09"), "its disk was lost")


def test_a_source_that_leaves_the_catalog_keeps_what_idling_gained_and_takes_no_other_along(lite):
    lite.terms(catalog(more='[sources.mobile]\nidle_after = "1d"\n[sources.unheard]'))
    lite.send(use(1, "03-01"), source="mobile")
    lite.at("03-10").terms(catalog())
    found = [(source.name, source.position) for source in lite.at("03-20").sources.list().sources]
    assert found == [("mobile", time("03-09"))]


def test_a_topic_is_awaited_until_its_partitions_stand_for_it_and_none_idles_unread():
    idle, heard = SourceRule("partitions", timedelta(hours=1)), time("03-01")
    topic = Source("usage", heard, rule=idle, declared=True)
    assert (topic.active, replace(topic, partitioned=True).active) == (True, False)
    assert not Source("heard of only", heard).active
    one = Source("usage/0", heard, partition=Partition("usage", 0, Origin("c"), 0))
    assert one.advice is None
    one = replace(one, rule=replace(idle, position="events"))
    assert [topic.position(time("04-01")), one.position(time("04-01"))] == [None, None]


@pytest.mark.parametrize(("issue", "scheduled"), [("automatic", 1), ("manual", 0)])
def test_the_scheduler_leaves_only_manual_periods_to_a_person(lite, issue, scheduled):
    lite.terms(catalog(policy=f'issue = "{issue}"'))
    lite.at("04-02").sources.heartbeat("api")
    assert len(close(lite.log, CloseOptions(scheduled=True)).issued) == scheduled
    assert len(lite.close().issued) == 1 - scheduled


def test_a_loss_names_the_offsets():
    assert "offsets 10 to 14." in Partition("t", 0, Origin("c"), 10, lost_to=15).loss
    assert "ends before offset 10," in Partition("t", 0, Origin("c"), 10, lost_to=9).loss


def test_a_period_closes_if_it_had_begun_by_the_last_event():
    march, grace = Span(time("03-01"), time("04-01")), timedelta()
    assert CloseCutoff("through", time("05-01"), time("03-01")).allows(march, grace)
    assert not CloseCutoff("through", time("05-01"), time("02-28T23:59")).allows(march, grace)


def test_a_fee_in_advance_waits_for_no_source_and_passes_no_time_that_was_given():
    now, earlier = time("05-01"), time("04-01")
    assert CloseCutoff("watermark", earlier, now).present(now) == now
    assert CloseCutoff("through", earlier, now).present(now) == earlier
    assert CloseCutoff("watermark", now, earlier).present(now) == earlier


# The bounds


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


# Identity


def rows(shop, *units, **how):
    events = [{key: one for key, one in use(n, "03-10").items() if key != "id"} for n in units]
    return shop.record(events, options=FileOptions(id_from_content=True), **how)


def test_a_row_without_an_id_conflicts_even_if_its_file_has_the_first_version_too(lite):
    rows(lite.at("03-20"), 5)
    assert outcomes(rows(lite, 7, 5)) == {"duplicate": 1, "conflict": 1}


def test_a_row_without_an_id_brings_back_the_voided_event_that_it_revises(lite):
    lite.at("03-20").terms(catalog())
    lite.events.void_import(rows(lite, 5).import_id, "wrong")
    assert rows(lite, 7, correct=True, reason="revised").corrected == 1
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
    lite.send(use(1, "03-10"))
    assert lite.invoice_on("04-02").lines[0].per == per


def test_a_slice_with_no_usage_has_no_share_of_a_volume_price(lite):
    change = 'start = 2026-04-01\nchanges = [{ at = 2026-04-11, plan = "next" }]'
    volume = 'model = "volume", tiers = [{ price = 1 }]'
    lite.terms(catalog(volume, subscription=change, more='[plans.next]\nextends = "basic"'))
    lite.send(use(30, "04-20"))
    assert lines(lite.invoice_on("05-02")) == [("usage", "30.00")]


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


def test_a_line_is_broken_down_by_its_dimensions(lite):
    lite.terms(catalog(meter='aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'))
    lite.send(use(1, "03-10", model="a"), use(2, "03-10", model="b"))
    parts = lite.invoice_on("04-02").lines[0].breakdown
    assert [(part.dimensions["model"], part.quantity) for part in parts] == [("a", 1), ("b", 2)]


def test_lines_say_how_they_stand_to_what_was_billed_in_advance(lite):
    plan, subscription = 'fee = 31\nfee_timing = "advance"', 'start = 2026-03-01\ndiscount = "10%"'
    lite.terms(catalog(plan=plan, subscription=subscription))
    lite.close_on("03-01")
    lite.subscriptions.end("acme", at="2026-03-11")
    lite.send(use(100, "03-10"))
    assert [(line.description, str(line.amount)) for line in lite.invoice_on("04-02").lines] == [
        ("Fee for plan basic: credit for what was billed in advance", "-21.00"),
        ("units, 1 March 2026 to 10 March 2026", "100.00"),
        ("Discount of 10%, less what was billed in advance", "-7.90"),
    ]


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
    assert [str(balance.left) for balance in lite.balances()] == ["0.00", "95.00"]
    lite.events.void("acme", "use", "wrong", "a test")
    assert lines(lite.invoice_on("06-02"))[-3:] == [
        ("usage", "-25.00", "Mar"),
        ("prepaid", "20.00", "Mar"),
        ("prepaid", "5.00", "Mar"),
    ]
