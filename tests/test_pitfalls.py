"""Faults that other billing systems have shipped, each with the right answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from meterbook import Unavailable
from meterbook.events.store import segments
from meterbook.invoicing.close import planning
from scenario import SIGNED, catalog, lines, time, totals, use

UNIQUE = 'aggregation = "unique_count"\nvalue = "user"'


def test_refused_during_grace(shop):
    shop.terms(catalog('price = "0.50"', subscription="start = 2026-06-01"))
    shop.send(use(40, "06-10"))
    assert shop.close_on("07-01T02:00").issued == []
    shop.send(use(10, "06-30T23:00"))
    assert totals(shop.close_on("07-01T06:00")) == ["25.00"]


def test_no_stated_age_bound(shop):
    shop.terms(catalog(subscription="start = 2026-01-01"))
    for month in range(1, 6):
        shop.send(use(100, f"0{month}-10"))
        shop.close_on(f"0{month + 1}-01T06:00")
    shop.send(use(4, "05-20"), use(9, "01-20"))
    assert lines(shop.invoice_on("07-02")) == [("usage", "4.00", "May")]
    assert shop.not_billed() == [("too_old", "9.00", 1)]


def test_billing_outruns_a_derived_table(shop):
    shop.terms(catalog())
    for day in range(1, 6):
        shop.send(use(1, f"03-0{day}"))
    assert totals(shop.close_on("04-02")) == ["5.00"]


def test_a_source_that_never_delivered_stalls_the_close_only_until_it_is_idle(shop):
    shop.terms(catalog(subscription="start = 2026-06-01", more='[sources.b]\nidle_after = "1h"'))
    shop.send(use(20, "06-10"), use(1, "07-02"), source="a")
    assert totals(shop.close()) == ["20.00"]


def test_a_backlog_is_not_idleness(shop):
    shop.terms(catalog(subscription="start = 2026-06-01", more="[sources.b]"))
    shop.send(use(20, "06-10"), use(1, "07-02"), source="a")
    assert shop.close().waiting_for == ["b"]
    shop.send(use(6, "06-11"), use(1, "07-02"), source="b")
    assert totals(shop.close()) == ["26.00"]


def test_key_claimed_before_the_write(shop, monkeypatch):
    def full_disk(*_):
        raise Unavailable("disk full")

    shop.terms(catalog())
    event = use(8, "03-10")
    with monkeypatch.context() as patched:
        patched.setattr(segments, "store", full_disk)
        with pytest.raises(Unavailable):
            shop.send(event)
    assert shop.send(event) == {"accepted": 1}
    assert totals(shop.close_on("04-02")) == ["8.00"]


def test_blank_id(shop):
    assert shop.send(*(use(1, "03-10", "") for _ in range(3))) == {"rejected": 3}


def test_a_new_id_on_each_retry(shop):
    shop.terms(catalog())
    for _ in range(3):
        shop.send(use(15, "03-10", request_id="r"))
    assert totals(shop.close_on("04-02")) == ["15.00"]


def test_half_stored_batch(shop):
    shop.terms(catalog())
    batch = [use(1, "03-10", "e1"), use(2, "03-10", "e2"), use(4, "03-10", "e3")]
    shop.send(batch[0])
    assert shop.send(*batch) == {"accepted": 2, "duplicate": 1}
    assert shop.send(*batch) == {"duplicate": 3}
    assert totals(shop.close_on("04-02")) == ["7.00"]


def test_a_retry_is_an_error(shop):
    shop.terms(catalog())
    batch = [use(2, "03-10", "a"), use(3, "03-10", "b")]
    shop.send(*batch)
    retry = shop.record(batch)
    assert (retry.duplicate, retry.needs_a_person) == (2, False)
    assert totals(shop.close_on("04-02")) == ["5.00"]


def test_a_date_read_as_an_epoch(lite):
    times = [1749988800, "2025-06-15T12:00:00Z", "1749988800"]
    lite.record({**use(1, "01-01"), "occurred_at": instant} for instant in times)
    assert [event.occurred_at for event in lite.events.list()] == [time("2025-06-15T12:00")] * 3


def test_month_end_drift(shop):
    shop.terms(catalog(subscription='start = 2025-08-31\nalign = "start"'))
    ends = [f"{invoice.period_end:%d %b}" for invoice in shop.close_on("04-01").issued]
    assert ends == ["30 Sep", "31 Oct", "30 Nov", "31 Dec", "31 Jan", "28 Feb", "31 Mar"]


def test_the_billing_day_shifts_with_dst(lite):
    start = 'start = 2025-03-05T23:40:00\nalign = "start"'
    lite.terms(catalog(customer='timezone = "America/Chicago"', subscription=start))
    assert lite.invoice_on("2025-04-07").period_end == time("2025-04-05T23:40-05:00")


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


def test_lost_update(shop):
    shop.terms(catalog())
    shop.at("03-02")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda units: shop.record([use(units, "03-01")]), ["0.20", "0.30", "0.40"]))
    assert totals(shop.close("2026-04-01", dry_run=True)) == ["0.90"]


def test_zero_decimal_currency(shop):
    shop.terms(catalog("price = 450", currency="JPY"))
    shop.send(use(3, "03-10"))
    assert totals(shop.close_on("04-02")) == ["1350"]


def test_tax_rounded_by_line(lite):
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["kind"]'
    prices = ' }, { meter = "units", '.join(
        f'where = {{ kind = "{k}" }}, price = 0.05' for k in "abc"
    )
    lite.terms(catalog(prices, meter=meter, customer='tax = "10%"'))
    lite.send(*(use(1, "03-10", kind=kind) for kind in "abc"))
    assert lines(lite.invoice_on("04-02")) == [*[("usage", "0.05")] * 3, ("tax", "0.02")]


def test_floor_here_round_there(lite):
    lite.terms(catalog(meter=SIGNED))
    lite.send(use("-4.3499999999999996", "03-10"))
    note = lite.invoice_on("04-02")
    assert (note.kind, lines(note), str(note.total)) == (
        "credit_note",
        [("usage", "-4.35")],
        "-4.35",
    )


def test_a_bound_used_as_a_width(lite):
    tiers = "[{ up_to = 4, price = 3 }, { up_to = 10, price = 2 }, { price = 1 }]"
    lite.terms(catalog(f'model = "graduated", tiers = {tiers}'))
    lite.send(use(13, "03-10"))
    assert totals(lite.close_on("04-02")) == ["27.00"]


def test_flat_fee_skipped_at_zero(lite):
    lite.terms(catalog('model = "graduated", tiers = [{ up_to = 5, flat = 9 }, { price = 1 }]'))
    assert totals(lite.close_on("04-02")) == ["9.00"]


def test_unique_count_split_by_a_plan_change(shop):
    change = 'start = 2026-03-01\nchanges = [{ at = 2026-03-16, plan = "next" }]'
    shop.terms(
        catalog(
            "price = 4", meter=UNIQUE, subscription=change, more='[plans.next]\nextends = "basic"'
        )
    )
    seen = [("a", "03-02"), ("b", "03-03"), ("b", "03-20"), ("c", "03-21")]
    shop.send(*(use(None, at, user=user) for user, at in seen))
    assert lines(shop.invoice_on("04-02")) == [("usage", "8.00"), ("usage", "4.00")]


def test_a_dimension_ignored(lite):
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["tier"]'
    economy = 'where = { tier = "economy" }, price = 2, per = 1_000_000'
    lite.terms(catalog(economy + ' }, { meter = "units", price = 4, per = 1_000_000', meter=meter))
    lite.send(use(1_000_000, "03-10", tier="standard"), use(1_000_000, "03-10", tier="economy"))
    assert totals(lite.close_on("04-02")) == ["6.00"]


def test_more_usage_costs_less(shop):
    shop.terms(catalog('model = "volume", tiers = [{ up_to = 15, price = 10 }, { price = 5 }]'))
    shop.send(use(15, "03-10"))
    assert totals(shop.close_on("04-02")) == ["150.00"]
    shop.send(use(1, "03-11"))
    (review,) = shop.close().held
    assert str(review.amount) == "-70.00"
    shop.reviews.approve(review.id, reason="the cheaper tier")
    note = shop.invoice_on("05-02")
    assert (note.number, lines(note)[-1]) == ("CN-000001", ("usage", "-70.00", "Mar"))
