from datetime import timedelta

import pytest

from meterbook import Manner, Refused
from meterbook.core.periods import Span
from meterbook.invoicing.close import planning
from meterbook.invoicing.close.cutoff import CloseCutoff, CloseOptions
from meterbook.invoicing.close.run import close
from scenario import catalog, lines, time, totals, use


def test_the_slowest_of_four_sources_holds_the_close(shop):
    shop.terms(catalog(more="[sources.a]\n[sources.b]\n[sources.c]\n[sources.d]"))
    for source in "abcd":
        shop.send(use(10, "03-15"), source=source)
    for source in "abc":
        shop.send(use(1, "04-02"), source=source)

    waiting = shop.at("04-20").close()
    assert (waiting.issued, waiting.waiting_for) == ([], ["d"])

    shop.send(use(5, "03-30"), use(1, "04-01T06:00"), source="d")
    (invoice,) = shop.close().issued
    assert (invoice.number, invoice.period, str(invoice.total)) == (
        "INV-000001",
        "March 2026",
        "45.00",
    )
    assert invoice.closed_by == "watermark"
    assert shop.close().issued == []


def test_inside_the_grace_window_an_event_joins_its_period(shop):
    shop.terms(catalog())
    shop.send(use(100, "03-10"))
    assert shop.close_on("04-01T05:59:59.999999").issued == []
    shop.send(use(7, "03-31T23:58"))
    assert lines(shop.invoice_on("04-01T06:00")) == [("usage", "107.00")]


def test_one_second_after_the_freeze_it_is_a_labelled_adjustment(shop):
    shop.terms(catalog())
    shop.send(use(100, "03-10"))
    march = shop.invoice_on("04-01T06:00")
    shop.at("04-01T06:00:01").send(use(7, "03-31T23:58"))
    shop.send(use(50, "04-10"))

    april = shop.invoice_on("05-02")

    assert lines(april) == [("usage", "50.00"), ("usage", "7.00", "Mar")]
    adjustment = april.lines[1]
    assert adjustment.description.startswith("Usage for March 2026, billed in April")
    assert (adjustment.adjustment_for_period, adjustment.quantity) == (time("03-01"), 7)
    assert shop.invoices.show(march.number) == march
    assert lines(march) == [("usage", "100.00")]


def test_a_period_follows_the_customers_own_clock(shop):
    london = '[customers.utc]\nsubscriptions = [{ plan = "basic", start = 2026-03-01 }]'
    shop.terms(catalog(customer='timezone = "America/Los_Angeles"', more=london))
    shop.send(*(use(9, "03-31T23:00-07:00", customer=name) for name in ("acme", "utc")))

    issued = shop.close_on("05-02").issued

    assert [(invoice.customer, invoice.period, str(invoice.total)) for invoice in issued] == [
        ("utc", "March 2026", "0.00"),
        ("acme", "March 2026", "9.00"),
        ("utc", "April 2026", "9.00"),
        ("acme", "April 2026", "0.00"),
    ]
    assert (issued[1].period_start, issued[1].period_end) == (
        time("03-01T08:00"),
        time("04-01T07:00"),
    )


def test_the_clock_alone_closes_nothing(lite):
    lite.terms(catalog())
    lite.send(use(5, "03-10"), use(1, "06-01"))
    assert lite.at("12-01").close().issued == []
    assert lite.sources.list().watermark is None


def test_a_declared_source_with_no_position_means_no_watermark(lite):
    lite.terms(catalog(more="[sources.mobile]"))
    assert lite.close_on("04-02").waiting_for == ["mobile"]
    lite.sources.retire("mobile", "switched off")
    assert totals(lite.close()) == ["0.00"]
    lite.send(use(1, "04-02"), source="mobile")
    assert lite.close_on("05-02").waiting_for == ["mobile"]


def position(shop, name):
    return next(source.position for source in shop.sources.list().sources if source.name == name)


def test_a_position_never_moves_back_or_past_the_present(lite):
    lite.at("03-10").record([use(1, "03-09")], source="s")
    lite.record([use(1, "03-02")], source="s")
    lite.sources.heartbeat("s", "2026-03-03")
    assert position(lite, "s") == time("03-09")
    lite.record([use(1, "03-10T00:05:01")], source="s")
    assert position(lite, "s") == time("03-09")
    lite.record([use(1, "03-10T00:05")], source="s")
    assert position(lite, "s") == time("03-10")
    with pytest.raises(Refused, match="future"):
        lite.sources.heartbeat("s", "2026-03-11")


def test_duplicates_and_conflicts_move_a_source_and_rejects_do_not(lite):
    lite.at("03-20").record([use(1, "03-05", "a")])
    lite.record([use(1, "03-05", "a")], source="s")
    assert position(lite, "s") == time("03-05")
    lite.record([use(1, "03-06", "a"), use(1, "03-09", "")], source="s")
    assert position(lite, "s") == time("03-06")


def test_heartbeat_and_ignored_sources(lite):
    rules = '[sources.fleet]\nposition = "heartbeats"\n[sources.debug]\nposition = "ignored"'
    lite.terms(catalog(more=rules))
    lite.send(use(1, "03-02"), source="debug")
    lite.send(use(2, "03-03"), use(1, "04-05"), source="fleet")
    assert lite.close().waiting_for == ["fleet"]
    lite.sources.heartbeat("fleet")
    assert totals(lite.close()) == ["3.00"]


def test_an_idle_source_keeps_what_it_gained_when_it_wakes(lite):
    lite.terms(catalog(more='[sources.mobile]\nidle_after = "48h"'))
    lite.send(use(4, "03-30T12:00"), source="mobile")
    assert lite.at("04-03T05:59").close().waiting_for == ["mobile"]
    assert totals(lite.at("04-03T06:00").close()) == ["4.00"]
    lite.at("04-10").record([use(1, "03-31")], source="mobile")
    assert position(lite, "mobile") == time("04-08")


def test_closing_by_hand(shop):
    shop.terms(catalog())
    shop.send(use(5, "03-10"), use(6, "04-01"), source="feed")
    assert [invoice.closed_by for invoice in shop.close("2026-04-01").issued] == ["through"]

    with pytest.raises(Refused, match="future"):
        shop.close("2026-05-01", force=True, reason="no")
    with pytest.raises(Refused, match="feed"):
        shop.at("05-02").close("2026-05-01")
    with pytest.raises(Refused, match="reason"):
        shop.close("2026-05-01", force=True)
    (april,) = shop.close("2026-05-01", force=True, reason="the feed is down").issued

    assert (april.closed_by, str(april.total)) == ("forced", "6.00")
    last = shop.history()[-1]
    assert (last.kind, last.actor, last.at, last.reason) == (
        "close.force",
        "tester",
        time("05-02"),
        "the feed is down",
    )


def test_a_dry_run_is_the_preview_and_changes_nothing(lite):
    lite.terms(catalog(plan="fee = 10"))
    lite.send(use(5, "03-10"), source="feed")
    (preview,) = lite.close("2026-09-01", dry_run=True).issued
    assert (preview.number, str(preview.total)) == (None, "15.00")
    assert lite.invoices.list() == []
    assert len(lite.history()) == 1


BY_MODEL = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
OTHER = '[customers.other]\nsubscriptions = [{ plan = "basic", start = 2026-03-01 }]'


def test_unpriced_usage_blocks_only_its_own_subscription_until_it_has_a_price(shop):
    large = 'where = { model = "large" }, price = 2'
    shop.terms(catalog(large, meter=BY_MODEL, more=OTHER))
    shop.send(use(5, "03-10", model="large"), use(3, "03-11", model="new"))

    closing = shop.close_on("05-02")

    assert [invoice.customer for invoice in closing.issued] == ["other", "other"]
    (blocked,) = closing.blocked
    assert (blocked.customer, blocked.period_start) == ("acme", time("03-01"))
    assert "model = new" in blocked.reason
    assert "Add a price" in blocked.reason
    assert shop.not_billed() == [("unpriced", None, 1)]
    shop.terms(catalog(large + ' }, { meter = "units", price = 1', meter=BY_MODEL, more=OTHER))
    assert [(invoice.number, str(invoice.total)) for invoice in shop.close().issued] == [
        ("INV-000003", "13.00"),
        ("INV-000004", "0.00"),
    ]


def test_an_unreadable_event_blocks_until_the_meter_has_a_default(lite):
    lite.terms(catalog())
    lite.send(use(5, "03-10"), use(None, "03-11", "odd", unit=4))
    (blocked,) = lite.close_on("04-02").blocked
    assert "in the event odd, the field units is missing; did you mean 'unit'?" in blocked.reason
    assert lite.not_billed() == [("unreadable", None, 1)]
    lite.terms(catalog(meter='aggregation = "sum"\nvalue = "units"\ndefault = { units = 1 }'))
    assert totals(lite.close()) == ["6.00"]


def test_a_customer_on_hold_gets_nothing_until_released(lite):
    lite.terms(catalog(policy='adjustments = "amendment"'))
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    lite.customers.change("acme", hold=True)
    lite.send(use(2, "03-11"), use(30, "04-11"))
    closing = lite.close_on("05-02")
    assert closing.issued == []
    assert "on hold" in closing.blocked[0].reason
    lite.customers.change("acme", hold=False)
    assert totals(lite.close()) == ["2.00", "30.00"]


def test_moving_from_another_biller(shop):
    numbering = '[numbering]\ninvoice = { prefix = "A-", first = 4120, digits = 5 }'
    shop.terms(catalog(subscription="start = 2026-01-01\nbill_from = 2026-03-01", more=numbering))
    shop.send(use(9, "02-10"), use(5, "03-10"))
    invoice = shop.invoice_on("04-02")
    assert (invoice.number, invoice.period, str(invoice.total)) == ("A-04120", "March 2026", "5.00")
    assert shop.not_billed() == [("billed_elsewhere", None, 1)]
    with pytest.raises(Refused, match="began at 4120"):
        shop.terms(
            catalog(
                subscription="start = 2026-01-01\nbill_from = 2026-03-01",
                more=numbering.replace("4120", "5000"),
            )
        )


def test_usage_of_an_unknown_customer_waits_for_a_subscription(shop):
    shop.terms(catalog())
    shop.send(use(8, "03-10", customer="acmee"), use(1, "03-10", type="uses"))
    shop.close_on("04-02")
    unmetered, stranger = shop.unbilled()
    assert (stranger.reason, stranger.quantities) == ("no_subscription", {"units": 8})
    assert "did you mean 'acme'" in stranger.detail
    assert (unmetered.reason, unmetered.events) == ("unmetered", 1)
    assert "did you mean 'use'" in unmetered.detail
    shop.subscriptions.add("acmee", "basic", manner=Manner(retroactive=True), start="2026-03-01")
    assert totals(shop.close()) == ["8.00"]


DEFAULT = '[default_subscription]\nplan = "basic"\nstart = 2026-02-01'


def test_the_default_subscription_begins_with_the_first_priced_event_and_is_then_fixed(shop):
    shop.terms(catalog(plan="fee = 10", subscription="start = 2027-01-01", more=DEFAULT))
    early = [use(1, "01-20", customer="new"), use(1, "02-10", customer="new", type="other")]
    shop.send(*early, use(5, "03-20", customer="new"))
    invoice = shop.invoice_on("04-02")
    assert (invoice.customer, invoice.period, str(invoice.total)) == ("new", "March 2026", "15.00")

    shop.send(use(2, "02-15", customer="new"))
    assert lines(shop.invoice_on("05-02")) == [("fee", "10.00")]
    assert ("no_subscription", None, 2) in shop.not_billed()


def test_a_contract_takes_over_from_the_default_subscription(lite):
    base = catalog(
        subscription="start = 2027-01-01",
        more=DEFAULT + '\n[plans.gold]\nextends = "basic"\nfee = 30',
    )
    lite.terms(base)
    lite.send(use(5, "03-20", customer="new"))
    lite.close_on("04-02")
    contract = base + '[customers.new]\nsubscriptions = [{ plan = "gold", start = 2026-05-01 }]'
    lite.terms(contract)
    assert lite.terms(contract).changes == []
    lite.send(use(2, "04-20", customer="new"), use(3, "05-20", customer="new"))
    assert totals(lite.close_on("06-02")) == ["2.00", "33.00"]


def test_an_invoice_keeps_the_terms_and_details_that_it_was_issued_with(lite):
    seller = '[seller]\nname = "Us"\npayment_terms = "Net 14"'
    lite.terms(catalog(customer='name = "Acme"\ntax = "10%"', more=seller))
    lite.send(use(100, "03-10"))
    march = lite.invoice_on("04-02")
    assert (march.seller.name, march.bill_to.name, str(march.due_date)) == (
        "Us",
        "Acme",
        "2026-04-16",
    )

    lite.terms(catalog("price = 3", customer='name = "Acme 2"\ntax = "20%"'))
    lite.send(use(10, "03-11"), use(10, "04-11"))
    april = lite.invoice_on("05-02")

    assert lines(april) == [
        ("usage", "30.00"),
        ("usage", "10.00", "Mar"),
        ("tax", "6.00"),
        ("tax", "1.00"),
    ]
    assert (str(april.subtotal), str(april.tax), str(april.total)) == ("40.00", "7.00", "47.00")
    assert lite.invoices.show(march.number) == march
    assert lite.verify().mismatches == []


def test_status_names_what_the_close_waits_for_and_what_needs_a_person(shop):
    shop.terms(catalog(more="[sources.slow]"))
    shop.send(use(100, "03-10", "a"), use(1, "04-02"), source="slow")
    shop.close()
    shop.send(use(90, "03-11"), use(1, "03-10", "a"), use(1, "03-10", ""))
    shop.send(use(1, "03-12"), backfill="old")

    state = shop.at("05-03").status()

    assert (state.waiting_for, state.next_close) == (["slow"], time("05-01T06:00"))
    assert [str(review.amount) for review in state.held] == ["90.00"]
    assert (state.rejected, state.conflicts, state.staged_backfills) == (1, 1, ["old"])
    shop.events.dismiss("producer mended")
    assert (shop.status().rejected, shop.status().conflicts) == (0, 0)
    assert len(shop.events.rejected(all=True)) == len(shop.events.conflicts(all=True)) == 1


def test_a_source_that_never_delivered_goes_with_its_declaration(lite):
    lite.terms(catalog(more='[sources.mobile]\nidle_after = "1h"'))
    lite.at("03-05").terms(catalog())
    assert totals(lite.close_on("04-02")) == ["0.00"]


@pytest.mark.parametrize(("issue", "scheduled"), [("automatic", 1), ("manual", 0)])
def test_the_scheduler_leaves_only_manual_periods_to_a_person(lite, issue, scheduled):
    lite.terms(catalog(policy=f'issue = "{issue}"'))
    lite.at("04-02").sources.heartbeat("api")
    assert len(close(lite.log, CloseOptions(scheduled=True)).issued) == scheduled
    assert len(lite.close().issued) == 1 - scheduled


def test_a_period_closes_if_it_had_begun_by_the_last_event():
    march, grace = Span(time("03-01"), time("04-01")), timedelta()
    assert CloseCutoff("through", time("05-01"), time("03-01")).allows(march, grace)
    assert not CloseCutoff("through", time("05-01"), time("02-28T23:59")).allows(march, grace)


def test_a_fee_in_advance_waits_for_no_source_and_passes_no_time_that_was_given():
    now, earlier = time("05-01"), time("04-01")
    assert CloseCutoff("watermark", earlier, now).present(now) == now
    assert CloseCutoff("through", earlier, now).present(now) == earlier
    assert CloseCutoff("watermark", now, earlier).present(now) == earlier


def test_refused_during_grace(shop):
    shop.terms(catalog('price = "0.50"', subscription="start = 2026-06-01"))
    shop.send(use(40, "06-10"))
    assert shop.close_on("07-01T02:00").issued == []
    shop.send(use(10, "06-30T23:00"))
    assert totals(shop.close_on("07-01T06:00")) == ["25.00"]


def test_billing_outruns_a_derived_table(shop):
    shop.terms(catalog())
    for day in range(1, 6):
        shop.send(use(1, f"03-0{day}"))
    assert totals(shop.close_on("04-02")) == ["5.00"]


def test_a_cancellation_races_the_close(shop, monkeypatch):
    shop.terms(catalog())
    shop.send(use(50, "03-10"))
    plan = planning.plan

    def plan_then_cancel(*arguments):
        planned = plan(*arguments)
        shop.subscriptions.end("acme", at="2026-04-01T00:10")
        return planned

    monkeypatch.setattr(planning, "plan", plan_then_cancel)
    shop.close_on("04-01T07:00")
    monkeypatch.undo()
    shop.close_on("06-01")
    assert [(invoice.period_end, str(invoice.total)) for invoice in shop.invoices.list()] == [
        (time("04-01"), "50.00"),
        (time("04-01T00:10"), "0.00"),
    ]
