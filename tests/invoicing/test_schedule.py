"""A close looks only at the accounts that may have something due, and misses none of them."""

import pytest
from sqlalchemy import text

from meterbook.invoicing.close import planning, schedule
from scenario import catalog, lines, time, totals, use

OTHERS = "".join(
    f'[customers.{name}]\nsubscriptions = [{{ plan = "basic", start = 2026-03-01 }}]\n'
    for name in ("bolt", "crux")
)
EVERYONE = '[default_subscription]\nplan = "basic"\nstart = 2026-03-01'


@pytest.fixture
def looked_at(monkeypatch):
    """Closes at a time, and gives the accounts that the close loaded."""
    seen, plan = set(), planning.plan

    def watched(snapshot, *rest):
        seen.update(snapshot.stored_accounts if snapshot.customers is None else snapshot.customers)
        return plan(snapshot, *rest)

    def close(shop, when):
        seen.clear()
        shop.close_on(when)
        return sorted(seen)

    monkeypatch.setattr(planning, "plan", watched)
    return close


def test_only_due_edited_and_late_accounts_are_loaded(shop, looked_at):
    shop.terms(catalog(more=OTHERS))
    assert looked_at(shop, "03-05") == ["acme", "bolt", "crux"]
    shop.send(use(10, "03-10"), use(20, "03-10", customer="bolt"), use(1, "03-10", customer="?"))
    assert looked_at(shop, "03-20") == []
    closing = shop.at("04-02").close()
    assert (closing.waiting_for, closing.next_close) == (["api"], time("04-01T06:00"))
    shop.customers.change("crux", name="Crux")
    assert looked_at(shop.at("03-21"), "03-21") == ["crux"]
    assert looked_at(shop, "04-02") == ["acme", "bolt", "crux"]
    shop.send(use(1, "03-31", customer="bolt"), use(5, "04-02"))
    assert looked_at(shop, "04-03") == ["bolt"]
    assert looked_at(shop, "04-04") == []  # its adjustment waits for the next invoice
    assert totals(shop.close_on("05-02")) == ["5.00", "1.00", "0.00"]


def test_a_default_subscription_is_looked_at_only_when_its_start_may_move(lite, looked_at):
    lite.terms(catalog(more=EVERYONE, subscription="start = 2027-01-01"))
    lite.at("04-10").sources.heartbeat("slow", time("03-15"))
    lite.send(use(1, "04-10", "april", "new"))
    assert looked_at(lite, "04-11") == ["acme"]
    lite.send(use(2, "04-11", customer="new"), use(4, "04-11", customer="newer"))
    assert looked_at(lite, "04-12") == ["newer"]
    assert lite.close().next_period == "April 2026"
    lite.send(use(8, "03-20", "march", "new"))
    assert (looked_at(lite, "04-13"), lite.close().next_period) == (["new"], "March 2026")
    lite.events.void("new", "use", "march", "wrong")
    assert (looked_at(lite, "04-14"), lite.close().next_period) == (["new"], "April 2026")


def test_a_yearly_fee_and_a_lapsed_grant_keep_no_account_awake(lite, looked_at):
    lite.terms(catalog(plan='interval = "year"\nfee = 365\nfee_timing = "advance"'))
    lite.at("03-01").prepaid.add("acme", 5, "welcome", free=True, expires="2026-03-10")
    visits = [looked_at(lite, day) for day in ("03-02", "03-20", "04-01", "04-02", "05-01")]
    assert visits == [["acme"], [], ["acme"], [], ["acme"]]  # each month's part becomes revenue


def test_late_usage_is_not_missed_when_another_close_reads_the_log_meanwhile(shop, monkeypatch):
    shop.terms(catalog(policy='adjustments = "amendment"'))
    shop.send(use(100, "03-10"))
    shop.close_on("03-20")
    plan = planning.plan

    def plan_and_be_passed(*given):
        monkeypatch.undo()
        planned = plan(*given)
        shop.send(use(3, "03-31"))
        shop.close("2026-03-25")  # March is open for this one, so the event is not late
        return planned

    monkeypatch.setattr(planning, "plan", plan_and_be_passed)
    assert totals(shop.close_on("04-02")) == ["100.00"]
    assert lines(shop.invoice_on("04-03")) == [("usage", "3.00", "Mar")]


def test_late_usage_is_not_missed_when_a_period_closes_while_the_log_is_read(shop, monkeypatch):
    shop.terms(catalog(policy='adjustments = "amendment"'))
    shop.send(use(100, "03-10"))
    shop.close_on("03-20")
    shop.at("04-02").sources.heartbeat("api")
    plan, read = planning.plan, []

    def plan_and_be_read(snapshot, cutoff, *rest):
        planned = plan(snapshot, cutoff, *rest)
        shop.send(use(3, "03-31"))
        read.append(schedule.due(shop.log, cutoff, shop.now))
        return planned

    with monkeypatch.context() as patch:
        patch.setattr(planning, "plan", plan_and_be_read)
        assert totals(shop.close()) == ["100.00"]
    with shop.log.database.write() as tx:
        schedule.record(tx, *read)
    assert lines(shop.invoice_on("04-03")) == [("usage", "3.00", "Mar")]


def test_a_reconciliation_mends_a_schedule_that_has_lost_an_account(lite):
    lite.terms(catalog())
    lite.send(use(7, "03-10"))
    lite.close_on("03-20")
    with lite.log.database.write() as tx:
        tx.execute(text("DELETE FROM close_schedule"))
    assert lite.close_on("04-02").issued == []
    lite.reconcile()
    assert totals(lite.close()) == ["7.00"]
