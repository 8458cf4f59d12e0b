"""The lateness report, alerts, simulate grace and policy."""

from datetime import timedelta
from random import Random

import pytest

from meterbook import Refused
from scenario import catalog, long, time, use


def deliver(shop, seconds_late, source="api", customer="acme"):
    """Events that all arrive now, each so many seconds after it happened."""
    times = (shop.now - timedelta(seconds=one) for one in seconds_late)
    shop.record([use(1, at.isoformat(), customer=customer) for at in times], source=source)


def figures(spread):
    return (
        spread.events,
        spread.p50_seconds,
        spread.p95_seconds,
        spread.p99_seconds,
        spread.max_seconds,
    )


def test_percentiles_with_backfills_and_files_apart(shop):
    shop.terms(catalog())
    deliver(shop.at("03-10"), range(1, 101))
    deliver(shop, [9_000], source=None)
    shop.send(use(1, "01-01"), backfill="old", source="api")
    shop.backfills.approve("old", "found")

    report = shop.lateness()

    assert (
        figures(report)
        == figures(report.by_source[0])
        == figures(report.by_period[0])
        == (100, 50, 95, 99, 100)
    )
    assert [(one.name, one.max_seconds) for one in report.apart] == [
        ("backfills", 68 * 86_400),
        ("files", 9_000),
    ]
    assert [(one.label, one.events) for one in report.histogram] == [
        ("up to 1s", 1),
        ("up to 10s", 9),
        ("up to 1m", 50),
        ("up to 10m", 40),
    ]
    assert report.recommended_grace == "5m"
    assert "needlessly long" in report.warnings[0]
    with pytest.raises(Refused, match="no customer"):
        shop.lateness("other")


def test_a_grace_below_p95_and_an_event_past_the_age_bound_are_warned_of(lite):
    lite.terms(catalog(more='[plans.unused]\ncurrency = "USD"\npolicy = { grace = "9h" }'))
    deliver(lite.at("06-10"), [1] * 180 + [8 * 3_600] * 19 + [90 * 86_400])
    report = lite.lateness()
    assert report.recommended_grace == "1d"
    assert ["below p95" in report.warnings[0], "past the age bound" in report.warnings[1]] == [
        True,
        True,
    ]


def test_what_lateness_cost_each_period(lite):
    lite.terms(catalog(policy="max_age_periods = 1"))
    lite.send(use(80, "03-10"))
    lite.close_on("04-02")
    lite.send(use(15, "03-11"))
    lite.close_on("05-02")
    lite.send(use(2, "03-12"), use(3, "03-12"))
    march = lite.lateness().periods[0]
    assert (march.period, march.adjustments, march.too_old_events, march.too_old_quantities) == (
        "March 2026",
        1,
        2,
        {"units": 5},
    )
    assert [
        str(one) for one in (march.adjusted, march.too_old, march.final, march.captured_percent)
    ] == ["15.00", "5.00", "100.00", "80.00"]


def days(shop, count, lateness, **how):
    """Four deliveries a day, with alerts checked at the end of each day."""
    for step in range(1, 4 * count + 1):
        shop.now += timedelta(hours=6)
        deliver(shop, lateness(), **how)
        if step % 4 == 0:
            shop.alerts()


def usual():
    return [1] * 97 + [120] * 3


def fired(shop):
    return [(alert.kind, alert.subject, bool(alert.resolved_at)) for alert in shop.alerts(all=True)]


def test_a_shift_of_p99_from_two_minutes_to_two_hours_alerts_once_and_resolves(shop):
    days(shop.at("03-01"), 3, usual)
    assert fired(shop) == []
    days(shop, 4, lambda: [1] * 97 + [7_200] * 3)
    assert fired(shop) == [("source_shift", "api", False), ("customer_shift", "acme", False)]
    assert (
        "p99 lateness of the source api has gone from 2m to 2h" in shop.status().alerts[0].message
    )
    days(shop, 1, usual)
    assert fired(shop) == [("source_shift", "api", True), ("customer_shift", "acme", True)]


def test_a_single_late_event_does_not_alert(lite):
    days(lite.at("03-01"), 3, lambda: [1] * 10)
    deliver(lite, [5 * 86_400])
    assert fired(lite) == []


@pytest.mark.parametrize("seed", [0, long(1), long(2)])
def test_a_steady_noisy_stream_does_not_alert(lite, seed):
    chance = Random(seed)
    days(
        lite.at("03-01"),
        12,
        lambda: [min(20 * chance.paretovariate(0.9), 10**6) for _ in range(chance.randint(20, 80))],
    )
    assert fired(lite) == []


def test_a_customer_who_is_always_hours_late(lite):
    deliver(lite.at("03-10"), [5] * 30)
    deliver(lite, [3 * 3_600] * 30, customer="slow")
    assert ("always_late", "slow", False) in fired(lite)
    assert ("always_late", "acme", False) not in fired(lite)


def test_a_source_that_stalls_the_close(lite):
    lite.terms(catalog(more="[sources.slow]"))
    lite.close_on("04-01T11:00")
    assert fired(lite) == []
    lite.close_on("04-01T12:00")
    assert fired(lite) == [("stalled", "slow", False)]
    lite.sources.heartbeat("slow")
    assert fired(lite) == [("stalled", "slow", True)]


@pytest.mark.parametrize("left", [long(0), 2])
def test_a_sudden_drop_in_volume(lite, left):
    days(lite.at("03-01"), 5, lambda: [1] * 25)
    days(lite, 6, lambda: [1] * left)
    assert fired(lite) == [("volume_drop", "api", False)]
    days(lite, 1, lambda: [1] * 25)
    assert fired(lite) == [("volume_drop", "api", True)]


def test_simulate_grace_tabulates_delay_corrections_holds_and_loss(shop):
    shop.terms(catalog(policy="max_age_periods = 1"))
    arrivals = [
        ("03-10", 100, "03-10"),
        ("04-01T01:30", 8, "03-31"),  # the stream is behind, so only the clock has closed March
        ("04-01T02:00", 50, "04-01T02:00"),
        ("04-01T03:00", 4, "03-31"),
        ("04-02T00:00", 0, "04-02T00:00"),
        ("04-10", 30, "03-20"),
        ("05-02", 0, "05-02"),
        ("05-10", 1, "03-21"),
    ]
    for arrival, units, at in arrivals:
        shop.at(arrival).send(use(units, at), source="api")

    table = [
        (
            one.grace,
            one.strategy,
            int(one.mean_delay_seconds) // 3_600,
            one.corrections,
            one.holds,
            str(one.lost["USD"]),
        )
        for one in shop.simulate_grace("1h", "24h")
    ]

    assert table == [
        ("1h", "next_invoice", 13, 1, 1, "1.00"),
        ("1h", "amendment", 13, 2, 1, "1.00"),
        ("1h", "discard", 13, 0, 0, "35.00"),
        ("1h", "clock", 1, 0, 0, "43.00"),
        ("1d", "next_invoice", 24, 1, 1, "1.00"),
        ("1d", "amendment", 24, 1, 1, "1.00"),
        ("1d", "discard", 24, 0, 0, "31.00"),
        ("1d", "clock", 24, 0, 0, "31.00"),
        (None, "wait", 39 * 12, 0, 0, "0.00"),
    ]
    assert shop.invoices.list() == []


def test_simulate_grace_follows_heartbeats_and_needs_a_source(lite):
    lite.terms(catalog(more='[sources.fleet]\nposition = "heartbeats"'))
    lite.send(use(5, "03-10"))
    with pytest.raises(Refused, match="no event came by a source"):
        lite.simulate_grace("1h")
    lite.send(use(1, "04-02"), source="fleet")
    lite.at("04-03").sources.heartbeat("fleet")
    assert (
        lite.simulate_grace("1h")[0].max_delay_seconds
        == (time("04-03") - time("04-01")).total_seconds()
    )


def test_the_policy_in_words(lite):
    strict = '[plans.strict]\nextends = "basic"\npolicy = { max_age_periods = 0, grace = "1d1h" }'
    lite.terms(catalog(more=strict))
    basic, other = (" ".join(one.rules) for one in lite.policy())
    assert all(
        words in basic
        for words in ("6 hours after", "until 2 later months", "20%", "USD 1.00", "next invoice")
    )
    assert all(words in other for words in ("1 day and 1 hour", "has been invoiced is not billed"))
    assert [one.plans for one in lite.policy(customer="acme")] == [["basic"]]


@pytest.mark.long
def test_a_weekend_is_no_drop_but_a_silent_weekday_is(lite):
    def office_hours():
        return (
            [1]
            * 10
            * (lite.now - timedelta(hours=1) < time("03-12"))
            * ((lite.now - timedelta(hours=1)).weekday() < 5)
        )

    days(lite.at("02-23"), 17, office_hours)
    days(lite, 1, office_hours)
    assert [alert.fired_at for alert in lite.alerts()] == [time("03-13")]
    assert [
        alert.fired_at for alert in lite.alerts(all=True) if alert.fired_at > time("03-03")
    ] == [time("03-13")]


def test_a_quiet_source_alerts_too(lite):
    days(lite.at("03-01"), 6, lambda: [120] * 4)
    days(lite, 1, lambda: [7_200] * 4)
    assert ("source_shift", "api", False) in fired(lite)


def test_simulate_grace_sees_early_corrections_and_the_age_bound_after_an_end(lite):
    lite.terms(catalog(subscription="start = 2026-03-01\nend = 2026-04-01"))
    lite.send(use(1_000, "03-10", "a"), source="api")
    lite.at("03-12").send(use(100, "03-10", "a"), correct=True, reason="recount")
    for month in range(4, 8):
        lite.close_on(f"0{month}-02")
    lite.at("08-01").send(use(7, "03-11"), source="api")
    found = [(one.corrections, str(one.lost["USD"])) for one in lite.simulate_grace("6h")]
    assert found == [(0, "7.00")] * 4 + [(0, "0.00")]
