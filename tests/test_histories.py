"""Random histories of late, repeated, voided and corrected events, judged by the naive model."""

import os
from collections import Counter, defaultdict
from datetime import timedelta
from fractions import Fraction
from itertools import count
from random import Random
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import histories
import naive
from histories import AGGREGATIONS, CHOICES, PRICES, Terms, as_record
from meterbook import Refused, verify_bundle
from scenario import Shop, first_on, long, outcomes, time


def one_of(*options):
    return st.sampled_from(options)


TERMS = st.builds(
    Terms,
    prices=st.lists(st.tuples(one_of(*AGGREGATIONS), one_of(*PRICES)), min_size=2, max_size=4),
    **{name: one_of(*options) for name, options in CHOICES.items()},
)
PAUSES = [24 * 31, 0, 3, 24 * 9]  # hours


class Histories(RuleBasedStateMachine):
    def __init__(self, new_location):
        super().__init__()
        self.new_location, self.seen = new_location, Counter()
        self.shop = Shop(new_location())
        self.sent, self.imports, self.backfills = [], [], 0

    @initialize(terms=TERMS, seed=st.integers(0, 2**32))
    def begin(self, terms, seed):
        self.model, self.chance = naive.Model(terms), Random(seed)
        self.open(self.shop)
        self.shop.at("01-31")
        self.grants = 1
        self.deliver()
        self.first_events = [one.versions[0][0] for one in self.model.records]
        self.shop.at("02-02")
        self.close(hours=0)
        self.first_invoices = [it for it in self.shop.invoices.list() if it.purpose == "period"]

    def open(self, shop):
        shop.terms((terms := self.model.terms).toml())
        if terms.grant:
            shop.prepaid.add("acme", terms.grant, "deal", expires=terms.expires, free=terms.free)

    def new_event(self):
        chance, number = self.chance, len(self.sent)
        hours = (self.shop.now - time("2025-12-30")) // timedelta(hours=1)
        at = time("2025-12-30") + timedelta(hours=chance.randint(0, min(hours, 24 * 120)))
        if self.sent and chance.random() < 0.15:
            at = chance.choice(self.sent).at
        self.sent.append(
            naive.Event(f"e{number}", chance.choice([None, f"r{number}"]), at, *self.content())
        )
        return self.sent[-1]

    def content(self):
        return Fraction(self.chance.choice([-6, 1, 2, 4, 9, 40, 160]), 4), self.chance.choice(
            "abcdefg"
        )

    def repeat(self):
        old = self.chance.choice(self.sent)
        new_id = f"{old.id}-{self.chance.randint(1, 2)}" if old.request_id else old.id
        return self.chance.choice(
            [
                old,
                naive.Event(new_id, old.request_id, old.at, old.units, old.user),
                self.revised(old),
            ]
        )

    def revised(self, old):
        return naive.Event(old.id, old.request_id, old.at, *self.content())

    def batch(self):
        events = [self.new_event() for _ in range(self.chance.randint(1, 4))]
        events += [self.repeat() for _ in range(self.chance.randint(0, 3))]
        self.chance.shuffle(events)
        return events

    def record(self, events, correct=False):
        source = self.chance.choice([None, "api"])
        how = {"correct": True, "reason": "recount"} if correct else {"source": source}
        result = self.shop.record(map(as_record, events), **how)
        expected = Counter(self.model.deliver(one, result.import_id, correct) for one in events)
        assert outcomes(result) == expected
        self.imports.append(result.import_id)

    @rule()
    def deliver(self):
        self.record(self.batch())

    @rule(hours=one_of(*PAUSES))
    def deliver_and_close(self, hours):
        self.deliver()
        self.close(hours)

    @rule()
    def correct(self):
        chosen = [self.chance.choice(self.sent) for _ in range(2)]
        self.record([self.chance.choice([one, self.revised(one)]) for one in chosen], correct=True)

    @rule()
    def void(self):
        if self.model.standing(record := self.chance.choice(self.model.records)):
            self.shop.events.void("acme", "use", record.versions[0][0].id, "wrong")
            self.model.void(record)

    @precondition(lambda self: self.imports)
    @rule()
    def void_import(self):
        chosen = self.imports.pop(self.chance.randrange(len(self.imports)))
        self.shop.events.void_import(chosen, "wrong file")
        self.model.voided_imports.add(chosen)

    @rule()
    def backfill(self):
        name = f"b{self.backfills}"
        if self.model.staged and self.chance.random() < 0.6:
            self.shop.backfills.approve(name, "found")
            for event, import_id in self.model.staged:
                self.model.deliver(event, import_id, backfill=True)
            self.model.staged, self.backfills = [], self.backfills + 1
        else:
            events = self.batch()
            import_id = self.shop.record(map(as_record, events), backfill=name).import_id
            self.model.staged += [(one, import_id) for one in events]

    @rule(hours=one_of(*PAUSES))
    def close(self, hours):
        self.shop.now += timedelta(hours=hours)
        self.shop.sources.heartbeat("api")
        issued = self.shop.close().issued
        found = [*map(histories.as_the_model_says, issued)]
        known = 4 if self.grants == 1 else 3  # the model has only the first grant
        assert [one[:known] for one in found] == [
            it[:known] for it in self.model.close(self.shop.now, self.shop.now)
        ]
        reviews = {one.period_start: Fraction(one.amount) for one in self.shop.reviews.list()}
        assert reviews == {one.start: one.review[0] for one in self.model.closed if one.review}
        self.seen.update(
            "amendment" if one[1] else "adjustment" for one in found if one[1] or len(one[2]) > 1
        )

    @precondition(lambda self: any(one.review for one in self.model.closed))
    @rule(decision=one_of("waive", "approve"), fresh=one_of(True, True, False))
    def decide(self, decision, fresh):
        if fresh:
            self.close(hours=0)
        for review in self.shop.reviews.list()[:2]:
            period = next(one for one in self.model.closed if one.start == review.period_start)
            try:
                getattr(self.shop.reviews, decision)(review.id, reason="decided")
            except Refused:
                assert not getattr(self.model, decision)(period)
            else:
                assert getattr(self.model, decision)(period)
                self.seen[decision] += 1

    @precondition(lambda self: self.model.terms.grant == 300)
    @rule(days=one_of(1, 45, 900), backdated=one_of(False, True))
    def another_grant(self, days, backdated):
        how = {"start": "2026-01-01"} if backdated else {}
        expires = self.shop.now + timedelta(days=days)
        self.shop.prepaid.add("acme", 40, "top-up", expires=expires, free=backdated, **how)
        self.grants += 1

    @precondition(lambda self: self.model.closed)
    @rule()
    def reissue(self):
        issued = self.shop.invoices.list()
        self.shop.customers.change("acme", name=f"Acme {len(issued)}")
        void = {one.cancels for one in issued}
        standing = [one for one in issued if not one.cancels and one.number not in void]
        self.shop.reissue(self.chance.choice(standing).number, "wrong name")

    @rule()
    def no_balance_is_below_zero(self):
        drawn, deferred = defaultdict(Fraction), Fraction(0)
        for invoice in self.shop.invoices.list():
            for line in invoice.lines if invoice.purpose != "prepaid" else ():
                drawn[line.grant] -= Fraction(line.amount)
        for one in self.shop.balances():
            assert Fraction(one.drawn) == drawn[one.id] >= 0
            assert min(one.left, one.available) >= 0
            deferred += 0 if one.free else Fraction(one.left)
            self.seen.update(["expired"] * bool(one.expired))
        journal = self.shop.ledger.journal()
        assert sum(Fraction(it.amount) for it in journal if it.account == "deferred") == -deferred

    def late_delivery_costs_what_punctual_delivery_would(self):
        """With one grant, and no bound reached."""
        if not (self.model.terms.grant and self.model.terms.max_age == 50 and self.grants == 1):
            return
        self.decide("approve", fresh=True)
        self.close(hours=24 * 32)
        if any(one.amount for one in self.shop.unbilled() if one.reason != "backfill"):
            return
        with Shop(self.new_location()) as punctual:
            self.open(punctual)
            punctual.now = self.shop.now
            punctual.record(map(as_record, self.model.every_standing()))
            punctual.close_on(self.shop.now.isoformat())
            paid = [
                sum(Fraction(it.subtotal) for it in one.invoices.list())
                for one in (punctual, self.shop)
            ]
        assert paid[0] == paid[1]
        self.seen["punctual"] += 1

    @rule()
    def compact(self):
        self.shop.compact()

    @rule(refresh=one_of(True, False))
    def rollups_agree_with_raw_events(self, refresh):
        if refresh:
            self.shop.refresh()
        events = self.model.every_standing()
        start = self.chance.choice([time("01-01"), self.chance.choice(self.sent).at])
        end = start + timedelta(hours=self.chance.choice([5, 24 * 20, 2_000]))
        span = naive.Period(start, end, naive.seconds(start, end))
        (found,) = self.shop.usage("acme", start=start, end=end)
        expected = [naive.quantity(one, events, span, end) for one, _ in self.model.terms.prices]
        assert [Fraction(one.quantity) for one in found.meters] == expected
        for one in self.shop.usage():
            whole = naive.seconds(*self.model.month_of(one.period_start))
            period = naive.Period(one.period_start, one.period_end, whole)
            assert Fraction(one.spend) == self.model.rate(period, events)

    @rule()
    def nothing_is_dropped_without_a_figure(self):
        unbilled = self.shop.unbilled()
        assert not any(
            histories.check_nothing_is_dropped(self.model, self.shop.invoices.list(), unbilled)
        )
        self.seen.update([one.reason for one in unbilled if one.amount] or ["all billed"])

    def order_and_repeats_change_no_invoice(self):
        """Invariant 1."""
        events = self.first_events * 2
        self.chance.shuffle(events)
        with Shop(self.new_location()) as other:
            self.open(other)
            for start in range(0, len(events), 3):
                other.at("01-31").record(map(as_record, events[start : start + 3]))
            again = other.close_on("02-02").issued
        assert [one.lines for one in again] == [one.lines for one in self.first_invoices]

    def teardown(self):
        with self.shop:
            if hasattr(self, "first_invoices"):
                self.nothing_is_dropped_without_a_figure()
                self.late_delivery_costs_what_punctual_delivery_would()
                self.no_balance_is_below_zero()
                self.order_and_repeats_change_no_invoice()
                histories.check_ledger(
                    self.model, self.shop.invoices.list(), self.shop.ledger.journal()
                )
                self.rollups_agree_with_raw_events(refresh=False)
                for invoice in self.shop.invoices.list()[-2:]:
                    with TemporaryDirectory() as folder:
                        bundle = self.shop.evidence(invoice.number, f"{folder}/bundle.zip")
                        assert verify_bundle(bundle.file).mismatches == []
                assert self.shop.reconcile().diffs == []  # with verify, for invariant 4


@first_on("sqlite", "new_location")
@pytest.mark.parametrize("examples", [2, long(int(os.environ.get("METERBOOK_TEST_HISTORIES", 15)))])
def test_the_engine_agrees_with_the_naive_model(new_location, examples):
    chosen = settings(max_examples=examples, stateful_step_count=30)
    run_state_machine_as_test(lambda: Histories(new_location), settings=chosen)


def test_fixed_histories_reach_every_case_that_matters(tmp_path):
    """Hypothesis may draw dull histories. These are the same on every run."""
    seen, names = Counter(), count()
    for seed in (1, 2, 6):
        chance = Random(seed)
        history = Histories(lambda: str(tmp_path / f"{next(names)}.db"))
        prices = [(chance.choice(AGGREGATIONS), model) for model in PRICES]
        history.begin(
            Terms(prices=prices, **{k: chance.choice(v) for k, v in CHOICES.items()}), seed
        )
        for _ in range(8):
            chance.choice([history.correct, history.void, history.backfill, history.void_import])()
            history.deliver_and_close(chance.choice(PAUSES))
            history.rollups_agree_with_raw_events(refresh=chance.random() < 0.5)
            history.decide(chance.choice(["waive", "approve"]), fresh=False)
        history.teardown()
        seen += history.seen
    assert seen.keys() >= {
        "adjustment",
        "amendment",
        "approve",
        "waive",
        "too_old",
        "waived",
        "backfill",
        "all billed",
        "expired",
        "punctual",
    }
