"""What is kept in memory, event by event, is what a fresh reading and the invoice would give."""

from datetime import timedelta
from fractions import Fraction
from random import Random

import pytest

from meterbook.limits import tracker
from meterbook.limits.operations import Checks
from scenario import long, time, use

CATALOG = """
    [policy]
    review_above = "1000000%"
    review_floor = 1_000_000
    [meters]
    units = { event = "use", aggregation = "sum", value = "units", dimensions = ["model"] }
    users = { event = "use", aggregation = "unique_count", value = "user" }
    peak = { event = "use", aggregation = "max", value = "units" }
    seats = { event = "seats", aggregation = "time_weighted", value = "units" }
    [plans.basic]
    currency = "USD"
    fee = 7
    prices = [
      { meter = "units", where = { model = "a" }, price = "0.333", included = 10 },
      { meter = "units", model = "volume", tiers = [{ up_to = 40, price = 2 }, { price = 1 }] },
      { meter = "users", price = 3 },
      { meter = "peak", price = "0.5" },
      { meter = "seats", price = 4 },
    ]
    [plans.pro]
    extends = "basic"
    credit = { amount = 25, rollover = 1 }
    [customers.capped]
    timezone = "Asia/Kolkata"
    spend_limit = 100_000
    subscriptions = [{ plan = "basic", start = 2026-03-01 }]
    [customers.prepaid]
    prepaid_only = true
    subscriptions = [{ plan = "pro", start = 2026-03-01 }]
    [customers.child]
    parent = "capped"
    parent_changes = [{ at = 2026-04-05T07:00:00, parent = "prepaid" }]
"""
NAMES = ["capped", "prepaid", "child"]


@pytest.mark.parametrize("seed", [1, 2, *map(long, range(3, 12))])
def test_a_running_check_agrees_with_a_fresh_one_and_with_the_reports(lite, seed):
    random, sent = Random(seed), []
    lite.terms(CATALOG)
    lite.at("03-25").prepaid.add("prepaid", 50_000, "top-up")
    for step in range(30):
        lite.now += timedelta(hours=random.randrange(24), minutes=1)
        for _ in range(random.randrange(4)):
            ago = timedelta(hours=random.choice([0, 0, 5, 200]))
            data = {"model": random.choice("ab"), "user": random.choice("uvwxyz")}
            about = random.choice(NAMES), random.choice(["use"] * 6 + ["seats"])
            at = (lite.now - ago).isoformat()
            sent.append(use(random.randrange(20), at, f"{step}-{len(sent)}", *about, **data))
            lite.send(sent[-1])
        if (roll := random.random()) < 0.1 and sent:
            event = sent.pop(random.randrange(len(sent)))
            lite.events.void(event["customer"], event["type"], event["id"], "a test")
        elif roll < 0.3:
            lite.close_on(lite.now.isoformat())
        elif roll < 0.4:
            lite.refresh()
        fresh = Checks(lite.log)
        running = [lite.checks.check(name) for name in NAMES]
        assert running == [fresh.check(name) for name in NAMES]
        spend = lite.usage("capped")[-1].spend
        assert Fraction(running[0].remaining) == 100_000 - Fraction(spend)
        valid = (its for its in lite.balances("prepaid") if its.state == "valid")
        assert Fraction(running[1].remaining) == sum(Fraction(its.available) for its in valid)
    assert lite.now > time("04-05")


def test_rollups_that_are_ahead_of_a_step_count_nothing_twice(lite):
    lite.terms(CATALOG)
    following = tracker.Tracker(lite.at("03-02").log, lambda _: True)
    update = following.step()
    lite.send(use(10, "03-02", customer="capped", model="b", user="u"))
    lite.refresh()
    following.load(update, ["capped"])
    spends = [update, following.step()]
    assert [str(its.standings["capped"].limits["capped"].caps[0].used) for its in spends] == [
        "7.00",
        "35.00",
    ]


def test_those_who_make_room_are_read_again(lite, monkeypatch):
    monkeypatch.setattr(tracker, "MOST_KEPT", 1)
    lite.terms(CATALOG)
    for turn in range(1, 4):
        lite.send(use(turn, "03-02", customer="child", model="a", user=turn))
        assert lite.checks.check("prepaid").allowed
        assert Fraction(lite.checks.check("child").remaining) == 99_993 - Fraction(7, 2) * turn
