"""What the server does by itself: the scheduler's tasks, and webhooks."""

import threading
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from email.utils import format_datetime
from types import SimpleNamespace

import httpx
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

import forked_workers
from meterbook import Unavailable
from meterbook.api.helpers import Whereabouts
from meterbook.core.instants import StoppedClock, system_clock
from meterbook.integrations.webhooks.dispatcher import WAITS, WebhookDispatcher
from meterbook.invoicing import closed_periods
from meterbook.monitoring import leases
from meterbook.monitoring.leases import LEASE, Leases
from meterbook.server.routine import LANES, Task
from meterbook.server.scheduler import Scheduler
from scenario import NEVER_CALLED, catalog, time, told, totals, use
from served import dying, eventually, refusing, stub

TASKS = {one.name: one for lane in LANES for one in lane}


def scheduled_close(shop, when):
    shop.at(when).sources.heartbeat("api")
    return int(TASKS["close"](shop))


def test_manual_issue_gets_previews_and_waits_for_a_person(shop):
    auto = """
        [plans.auto]
        extends = "basic"
        policy = { issue = "automatic" }
        [customers.other]
        subscriptions = [{ plan = "auto", start = 2026-03-01, end = 2026-04-01 }]"""
    shop.terms(catalog(policy='issue = "manual"\nadjustments = "amendment"', more=auto))
    shop.webhooks.add(NEVER_CALLED, ["invoice.ready", "review.opened"])
    shop.send(use(100, "03-10"))
    assert [scheduled_close(shop, "04-02") for _ in range(2)] == [1, 0]
    assert [invoice.customer for invoice in shop.invoices.list()] == ["other"]
    ((topic, preview),) = told(shop)
    assert (topic, preview["number"], preview["total"]) == ("invoice.ready", None, "100.00")
    assert totals(shop.close()) == ["100.00"]
    shop.send(use(5, "03-11"))
    assert scheduled_close(shop, "04-03") == 0  # nor does it issue an amendment
    shop.send(use(50, "03-11"))
    assert (scheduled_close(shop, "04-03"), told(shop)[-1][0]) == (0, "review.opened")


def test_each_of_two_subscriptions_is_announced_as_ready(shop):
    support = """
        [[customers.acme.subscriptions]]
        plan = "support"
        start = 2026-03-01
        [plans.support]
        currency = "USD"
        fee = 7"""
    shop.terms(catalog(policy='issue = "manual"', more=support))
    shop.webhooks.add(NEVER_CALLED, ["invoice.ready"])
    shop.send(use(100, "03-10"))
    assert [scheduled_close(shop, "04-02") for _ in range(2)] == [0, 0]
    assert sorted(preview["total"] for _, preview in told(shop)) == ["100.00", "7.00"]


def test_under_manual_issue_the_scheduler_lets_no_usage_grow_too_old(lite):
    ended = "start = 2026-03-01\nend = 2026-04-01"
    lite.terms(catalog(policy='issue = "manual"', subscription=ended))
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    scheduled_close(lite, "09-01")
    lite.send(use(5, "03-11"))
    assert totals(lite.close()) == ["5.00"]


def test_a_blocked_period_is_announced_once(lite):
    lite.terms(catalog(customer="hold = true"))
    lite.webhooks.add(NEVER_CALLED)
    assert [scheduled_close(lite, "04-02") for _ in range(2)] == [0, 0]
    assert [(topic, one["customer"]) for topic, one in told(lite)] == [("invoice.blocked", "acme")]


def test_a_notice_is_written_with_its_fact_or_not_at_all(shop, monkeypatch):
    def crash(*_):
        raise Unavailable("the disk is gone")

    shop.terms(catalog())
    shop.webhooks.add(NEVER_CALLED)
    with monkeypatch.context() as patch:
        patch.setattr(
            closed_periods, "save", crash
        )  # after the invoice and its notice, before the commit
        with pytest.raises(Unavailable):
            shop.close_on("04-02")
    assert told(shop) == []
    shop.close()
    assert [(topic, one["number"]) for topic, one in told(shop)] == [
        ("invoice.issued", "INV-000001")
    ]
    shop.at("05-03").alerts()
    shop.close_on("05-03")
    shop.alerts()
    assert [topic for topic, _ in told(shop)[1:]] == [
        "alert.fired",
        "invoice.issued",
        "alert.resolved",
    ]


def test_a_webhook_is_signed_and_retried_with_backoff_under_one_id(shop):
    heard, statuses = [], [500, 302, *[503] * (len(WAITS) - 1), 204]

    def listen(method, path, headers, body):
        heard.append((dict(headers), body))
        return statuses.pop(0), b"", ("Location", "/elsewhere")

    shop.terms(catalog())
    now = system_clock()
    dispatcher = WebhookDispatcher(shop.log.database, lambda: now)
    with stub(listen) as url, httpx.Client() as http:
        secret = shop.webhooks.add(f"{url}/hooks?token=private", ["invoice.issued"]).secret
        shop.close_on("04-02")
        for wait in WAITS:
            assert dispatcher.deliver_next(1, http)
            now += wait - timedelta(seconds=1)
            assert dispatcher.endpoints_owed() == []
            now += wait / 4 + timedelta(seconds=1)
        assert [dispatcher.deliver_next(1, http) for _ in range(2)] == [True, False]
        assert (shop.webhooks.list()[0].failed, shop.alerts()[0].kind) == (1, "webhook_failing")
        now = system_clock()
        assert (shop.webhooks.retry(1), dispatcher.deliver_next(1, http)) == (1, True)
    assert [(notice.state, notice.error) for notice in shop.webhooks.notices(1)] == [
        ("delivered", None)
    ]
    assert len({headers["webhook-id"] for headers, _ in heard}) == 1
    assert Webhook(secret).verify(heard[-1][1], heard[-1][0])["data"]["number"] == "INV-000001"
    assert "private" not in repr(shop.history())


@pytest.fixture
def hooks(shop):
    """Two notices for one endpoint, which gives `answers` in turn. Set `now` to move the clock."""
    shop.terms(catalog())
    hooks = SimpleNamespace(now=system_clock().replace(microsecond=0), answers=[], heard=[])

    def listen(method, path, headers, body):
        hooks.heard.append((body, dict(headers)))
        status, *headers = hooks.answers.pop(0) if hooks.answers else [204]
        return status, b"", *headers

    def deliver_all():
        before, dispatcher = (
            len(hooks.heard),
            WebhookDispatcher(shop.log.database, lambda: hooks.now),
        )
        while dispatcher.deliver_next(1, http):
            pass
        return len(hooks.heard) - before

    with stub(listen) as url, httpx.Client() as http:
        hooks.secret, hooks.deliver = shop.webhooks.add(url, ["invoice.issued"]).secret, deliver_all
        shop.close_on("05-02")
        yield hooks


def test_an_endpoint_that_answers_410_is_disabled_and_loses_nothing(shop, hooks):
    hooks.answers = [[410]]
    assert hooks.deliver() == 1
    hooks.now += timedelta(days=400)
    shop.close_on("06-02")
    assert hooks.deliver() == 0
    assert [(webhook.disabled, webhook.waiting) for webhook in shop.webhooks.list()] == [(True, 3)]
    assert ["410" in alert.message for alert in shop.alerts()] == [True]
    shop.webhooks.retry(1)
    assert (hooks.deliver(), shop.alerts()) == (3, [])


@pytest.mark.parametrize(
    ("asked", "seconds"), [("600", 600), ("a date", 600), ("9" * 30, 86_400), ("soon", None)]
)
def test_retry_after_pauses_the_whole_endpoint(shop, hooks, asked, seconds):
    if asked == "a date":
        asked = format_datetime(hooks.now + timedelta(seconds=600), usegmt=True)
    hooks.answers = [[429, ("Retry-After", asked)]]
    if seconds is None:
        assert hooks.deliver() == 2
        return
    assert hooks.deliver() == 1
    assert shop.webhooks.list()[0].paused_until == hooks.now + timedelta(seconds=seconds)
    hooks.now += timedelta(seconds=seconds - 1)
    assert hooks.deliver() == 0
    hooks.now += timedelta(seconds=1)
    assert hooks.deliver() == 2


@pytest.mark.parametrize(
    ("at_once", "hours_ago", "old_signs"), [(False, 23, True), (False, 25, False), (True, 0, False)]
)
def test_a_rotated_secret_signs_beside_the_new_for_a_day(
    shop, hooks, at_once, hours_ago, old_signs
):
    then = hooks.now - timedelta(hours=hours_ago)
    new = shop.webhooks.rotate(1, now=at_once, clock=lambda: then).secret
    hooks.deliver()
    assert Webhook(new).verify(*hooks.heard[0])["type"] == "invoice.issued"
    with nullcontext() if old_signs else pytest.raises(WebhookVerificationError):
        Webhook(hooks.secret).verify(*hooks.heard[0])
    assert "whsec_" not in repr(shop.history())


def test_a_second_rotation_does_not_cut_the_first_secrets_day_short(shop, hooks):
    secrets = [shop.webhooks.rotate(1, clock=lambda: hooks.now).secret for _ in range(2)]
    hooks.deliver()
    for secret in (hooks.secret, *secrets):
        assert Webhook(secret).verify(*hooks.heard[0])["type"] == "invoice.issued"


def test_webhook_commands(cli):
    cli("init")
    assert "use https" in cli("webhooks add http://hooks.invalid/a", 2).stderr
    assert "did you mean" in cli(f"webhooks add {NEVER_CALLED} --topic invoice.isued", 2).stderr
    assert cli.json(f"webhooks add {NEVER_CALLED}")["secret"].startswith("whsec_")
    assert cli.json("webhooks rotate 1")["secret"].startswith("whsec_")
    assert "whsec_" not in cli("webhooks list --json").stdout
    assert (cli.json("webhooks notices 1"), cli.json("webhooks retry 1")) == ([], {"notices": 0})
    cli("webhooks remove 1")
    assert cli.json("webhooks list") == []


def test_a_lease_keeps_other_servers_off_until_it_ends(shop):
    one, other = (Leases(shop.log.database, name) for name in ("one", "other"))
    now, minute = time("03-01"), timedelta(minutes=1)
    assert [each.claim(["close"], now) for each in (one, other)] == ["close", None]
    one.hold("close", now + 2 * LEASE)
    assert other.claim(["close"], now + LEASE) is None
    now += 2 * LEASE
    assert other.claim(["close"], now) == "close"  # the first has died
    other.succeeded("close", minute, now, now := now + minute, "{}")
    assert [one.claim(["close"], now + n * minute) for n in (4, 5)] == [None, "close"]


@contextmanager
def scheduling(shop, *tasks):
    where = Whereabouts(shop.location, StoppedClock(shop.now))
    with forked_workers.instead():
        scheduler = Scheduler(where, shop.log.database, [tasks] if tasks else [])
    scheduler.start()
    try:
        yield
    finally:
        scheduler.stop()


def test_a_task_that_fails_is_seen_and_stops_no_other(lite):
    def states():
        with lite.log.database.read() as tx:
            return leases.load(tx)

    lite.terms(catalog())
    lite.send(use(7, "03-10"))
    lite.at("04-02").sources.heartbeat("api")
    failing = [Task(one.__name__, timedelta(hours=1), one) for one in (refusing, dying)]
    with scheduling(lite, *failing, *TASKS.values()):
        eventually(
            lambda: sum(bool(state.succeeded_at) for state in states().values()) == len(TASKS)
        )
    assert [str(invoice.total) for invoice in lite.invoices.list()] == ["7.00"]
    assert [reconciliation.actor for reconciliation in lite.reconciliations()] == ["scheduler"]
    assert [alert.message for alert in lite.status().alerts] == [
        "the task dying fails: a helper process died; it may have run out of memory",
        "the task refusing fails: the printer is on fire",
    ]


def test_an_endpoint_that_hangs_delays_no_other(lite):
    released, heard = threading.Event(), []
    lite.terms(catalog())
    with (
        stub(lambda *_: released.wait(60) and (204, b"")) as slow,
        stub(lambda *request: heard.append(request) or (204, b"")) as quick,
    ):
        lite.webhooks.add(slow)
        lite.webhooks.add(quick)
        lite.close_on("05-02")
        with scheduling(lite):
            eventually(lambda: len(heard) == 2, seconds=10)
            released.set()
            eventually(lambda: not any(webhook.waiting for webhook in lite.webhooks.list()))


def test_manual_issue_holds_when_it_comes_with_a_dated_plan(lite):
    dated = """
        [plans.next]
        extends = "basic"
        replaces = "basic"
        from = 2026-03-01
        policy = { issue = "manual", adjustments = "amendment" }"""
    lite.terms(catalog(more=dated))
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    lite.send(use(5, "03-11"))
    assert (scheduled_close(lite, "04-03"), totals(lite.close())) == (0, ["5.00"])
