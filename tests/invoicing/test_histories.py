"""Random histories of late, repeated, voided and corrected events, judged by the naive model."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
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
from histories import CHOICES, CREDITS, PRICE_CHOICES, Deal, Terms, as_record
from meterbook import Refused, verify_bundle
from meterbook.events.store import batch_groups
from model_stream import ModelStream, as_relayed, streaming
from naive.arithmetic import seconds
from naive.quantities import quantity
from scenario import Shop, first_on, long, outcomes, time


def one_of(*options):
    return st.sampled_from(options)


TERMS = st.builds(
    Terms,
    prices=st.lists(st.tuples(*map(st.sampled_from, PRICE_CHOICES)), min_size=1, max_size=3),
    price_lists=st.integers(0, 2**32) | st.none(),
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
        self.deal, self.chance = Deal(terms), Random(seed)
        self.model, self.grants, self.documents = self.deal.model, 1, {}
        self.shop.terms(self.deal.toml())
        self.deal.add_grant(self.shop)
        self.close(hours=24 * 11)
        self.wait(hours=24 * 19)
        self.deliver()
        self.first_events = [record.versions[0][0] for record in self.model.records]
        self.first_invoices = self.close(hours=48)

    def wait(self, hours):
        for command in self.deal.commands_until(until := self.shop.now + timedelta(hours=hours)):
            command(self.shop)
        self.shop.now = until

    def twin(self):
        """Other books with the same terms, whose first fees were billed at the same time."""
        shop, deal = Shop(self.new_location()), Deal(self.deal.terms)
        shop.terms(deal.toml())
        deal.add_grant(shop)
        for until in (time("01-12"), time("01-31")):
            for command in deal.commands_until(until):
                command(shop)
            if until < time("01-31"):
                shop.close_on(until.isoformat())
        return shop.at("01-31"), deal

    def new_event(self):
        chance, number = self.chance, len(self.sent)
        hours = (self.shop.now - time("2025-12-30")) // timedelta(hours=1)
        at = time("2025-12-30") + timedelta(hours=chance.randint(0, min(hours, 24 * 120)))
        if self.sent and chance.random() < 0.15:
            at = chance.choice(self.sent).at
        elif self.deal.terms.price_lists is not None and chance.random() < 0.1:
            at = min(chance.choice(self.deal.dates), self.shop.now)
        self.sent.append(histories.new_event(chance, f"e{number}", at))
        return self.sent[-1]

    def repeat(self):
        old = self.chance.choice(self.sent)
        new_id = f"{old.id}-{self.chance.randint(1, 2)}" if old.request_id else old.id
        return self.chance.choice([old, replace(old, id=new_id), self.revised(old)])

    def revised(self, old):
        return replace(old, **histories.content(self.chance))

    def batch(self):
        events = [self.new_event() for _ in range(self.chance.randint(1, 4))]
        events += [self.repeat() for _ in range(self.chance.randint(0, 3))]
        self.chance.shuffle(events)
        return events

    def record(self, events, correct=False):
        source = self.chance.choice([None, "api"])
        how = {"correct": True, "reason": "recount"} if correct else {"source": source}
        result = self.shop.record(map(as_record, events), **how)
        expected = Counter(self.model.deliver(event, result.import_id, correct) for event in events)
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
            histories.void(self.shop, record)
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
            self.model.staged += [(event, import_id) for event in events]

    @rule(hours=one_of(*PAUSES))
    def just_close(self, hours):
        self.close(hours)

    def void_what_is_left_out(self, periods):
        for record in histories.left_out(self.model, periods):
            histories.void(self.shop, record)
            self.model.void(record)

    def close(self, hours):
        model = self.model
        if self.chance.random() < 0.7:
            self.void_what_is_left_out(model.blocked)
        self.wait(hours)
        self.shop.sources.heartbeat("api")
        closing, expected = self.shop.close(), model.close(self.shop.now, self.shop.now)
        known = None if self.grants == 1 else -2  # the model has only the first grant
        assert [histories.as_issued(model, invoice)[:known] for invoice in closing.issued] == [
            histories.as_modelled(model, one)[:known] for one in expected
        ]
        assert sorted(blocked.period_start for blocked in closing.blocked) == sorted(
            blocked.start for blocked in model.blocked
        )
        histories.check_reviews(model, self.shop.reviews.list())
        self.documents |= zip((invoice.number for invoice in closing.issued), expected, strict=True)
        self.seen.update(histories.cases(model, expected))
        return closing.issued

    @precondition(lambda self: any(one.review for one in self.model.closed))
    @rule(decision=one_of("waive", "approve"), fresh=one_of(True, True, False))
    def decide(self, decision, fresh):
        if fresh:
            self.close(hours=0)
        for review in self.shop.reviews.list()[:2]:
            period = histories.period_of(self.model, review, self.shop.subscriptions.list())
            expected = getattr(self.model, decision)(period)
            try:
                (decided,) = getattr(self.shop.reviews, decision)(review.id, reason="decided")
            except Refused:
                assert expected is None
            else:
                assert decided.amount == expected
                self.seen[decision] += 1

    @precondition(lambda self: self.documents and self.grants == 1)
    @rule(amounts=one_of(*CREDITS))
    def credit(self, amounts):
        number = self.chance.choice([*self.documents][-3:])
        for amount in amounts:
            expected = self.model.documents.credit(self.documents[number], amount)
            assert histories.credit(self.shop, number, amount) == expected
            self.seen["credit" if expected else "credit refused"] += 1

    @precondition(lambda self: self.deal.terms.grant == 300)
    @rule(days=one_of(1, 45, 900), backdated=one_of(False, True))
    def another_grant(self, days, backdated):
        start = time("2025-12-01") if backdated else self.shop.now
        expires = self.shop.now + timedelta(days=days)
        self.shop.prepaid.add("acme", 40, "top-up", start=start, expires=expires, free=backdated)
        self.model.add_cuts(start, expires)
        self.grants += 1

    @precondition(lambda self: self.model.closed)
    @rule()
    def reissue(self):
        issued = self.shop.invoices.list()
        self.shop.customers.change("acme", name=f"Acme {len(issued)}")
        void = {invoice.cancels for invoice in issued}
        standing = [
            invoice for invoice in issued if not invoice.cancels and invoice.number not in void
        ]
        self.shop.reissue(number := self.chance.choice(standing).number, "wrong name")
        if number in self.documents:
            (new,) = (
                invoice.number
                for invoice in self.shop.invoices.list()
                if invoice.replaces == number
            )
            self.documents[new] = self.documents.pop(number)

    @rule()
    def no_balance_is_below_zero(self):
        drawn, deferred = defaultdict(Fraction), Fraction(0)
        for invoice in self.shop.invoices.list():
            for line in invoice.lines if invoice.purpose != "prepaid" else ():
                drawn[line.grant] -= Fraction(line.amount)
        for balance in self.shop.balances():
            assert Fraction(balance.drawn) == drawn[balance.id] >= 0
            assert min(balance.left, balance.available) >= 0
            deferred += 0 if balance.free else Fraction(balance.left)
            self.seen.update(["expired"] * bool(balance.expired))
        journal = [
            entry for entry in self.shop.ledger.journal() if entry.origin in ("grant", "expiry")
        ]
        assert (
            sum(Fraction(entry.amount) for entry in journal if entry.account == "deferred")
            == -deferred
        )

    def late_delivery_costs_what_punctual_delivery_would(self):
        """With one grant and no bound reached. The first invoice fixes a default's start."""
        terms = self.deal.terms
        if not (terms.grant and terms.max_age == 50 and self.grants == 1) or terms.default:
            return
        self.void_what_is_left_out(self.model.closed + self.model.every_open(self.shop.now))
        self.decide("approve", fresh=True)
        self.close(hours=24 * 32)
        for entry in self.shop.unbilled():
            if entry.reason in ("unpriced", "unreadable") or (
                entry.amount and entry.reason != "backfill"
            ):
                return
        punctual, deal = self.twin()
        with punctual:
            for command in deal.commands_until(self.shop.now):
                command(punctual)
            punctual.now = self.shop.now
            punctual.record(map(as_record, self.model.every_standing()))
            punctual.close_on(self.shop.now.isoformat())
            paid = [
                sum(Fraction(invoice.subtotal) for invoice in one.invoices.list())
                for one in (punctual, self.shop)
            ]
        credited = sum(charge.credited for charge in self.model.documents.taxed.values())
        assert paid[0] == paid[1] + credited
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
        (found,) = self.shop.usage("acme", start=start, end=end)
        assert {meter.meter: Fraction(meter.quantity) for meter in found.meters} == {
            meter.name: quantity(meter, events, start, end, seconds(start, end))
            for meter in self.model.contract.meters
        }
        spent = [
            (period_use.period_start, period_use.period_end, Fraction(period_use.spend))
            for period_use in self.shop.usage()
        ]
        assert sorted(spent) == sorted(
            (one.start, one.end, one.rate(events).amount)
            for one in self.model.every_open(self.shop.now)
        )

    @rule()
    def nothing_is_dropped_without_a_figure(self):
        model, unbilled = self.model, self.shop.unbilled()
        assert not any(
            histories.check_nothing_is_dropped(model, self.shop.invoices.list(), unbilled)
        )
        self.seen.update(
            histories.check_every_event_is_rated_or_listed(model, unbilled, self.shop.now)
        )
        self.seen.update([entry.reason for entry in unbilled if entry.amount] or ["all billed"])

    def order_and_repeats_change_no_invoice(self):
        """Invariant 1."""
        events = self.first_events * 2
        self.chance.shuffle(events)
        other, deal = self.twin()
        with other:
            for start in range(0, len(events), 3):
                other.record(map(as_record, events[start : start + 3]))
            for command in deal.commands_until(time("02-02")):
                command(other)
            again = other.close_on("02-02").issued
        assert [one.lines for one in again] == [invoice.lines for invoice in self.first_invoices]

    def teardown(self):
        with self.shop:
            if hasattr(self, "first_invoices"):
                self.nothing_is_dropped_without_a_figure()
                self.late_delivery_costs_what_punctual_delivery_would()
                self.no_balance_is_below_zero()
                self.order_and_repeats_change_no_invoice()
                invoices, journal = self.shop.invoices.list(), self.shop.ledger.journal()
                self.seen.update(histories.check_ledger(self.model, invoices, journal))
                self.rollups_agree_with_raw_events(refresh=False)
                ahead = [invoice for invoice in invoices[:-2] if invoice.purpose == "advance"]
                for invoice in invoices[-2:] + ahead[-1:] * bool(self.deal.plans[0].seats):
                    with TemporaryDirectory() as folder:
                        bundle = self.shop.evidence(invoice.number, f"{folder}/bundle.zip")
                        assert verify_bundle(bundle.file).mismatches == []
                assert self.shop.reconcile().diffs == []  # with verify, for invariant 4


@first_on("sqlite", "new_location")
@pytest.mark.parametrize("examples", [2, long(int(os.environ.get("METERBOOK_TEST_HISTORIES", 15)))])
def test_the_engine_agrees_with_the_naive_model(new_location, examples):
    chosen = settings(max_examples=examples, stateful_step_count=30)
    run_state_machine_as_test(lambda: Histories(new_location), settings=chosen)


def play(seed, new_location, history=None):
    """Gives the cases that came up."""
    chance, history = Random(seed), history or Histories(new_location)
    terms = Terms.drawn(chance, meters=3)
    history.begin(replace(terms, price_lists=seed), seed)
    for _ in range(8):
        chance.choice([history.correct, history.void, history.backfill, history.void_import])()
        if history.documents and chance.random() < 0.2:
            history.credit(chance.choice(CREDITS))
        history.deliver_and_close(chance.choice(PAUSES))
        history.rollups_agree_with_raw_events(refresh=chance.random() < 0.5)
        history.decide(chance.choice(["waive", "approve"]), fresh=False)
    history.teardown()
    return history.seen


@first_on("sqlite", "new_location")
def test_fixed_histories_reach_every_case_that_matters(new_location):
    """Hypothesis may draw dull histories. These are the same on every run."""
    seen = sum((play(seed, new_location) for seed in (46, 60, 63, 69, 79, 80, 92, 110)), Counter())
    documents = {
        "advance",
        "change of a fee in advance",
        "adjustment",
        "amendment",
        "release reversed",
    }
    terms = {"two discounts", "two allowances", "cap", "unmatched flat", "default"}
    money = {"grant for part of a period", "expired", "punctual", "offset", "the tax that is left"}
    decisions = {"approve", "waive", "credit", "credit refused", "blocked"}
    priced = {"pending", "held", "too_old", "waived", "backfill", "all billed"}
    unrated = {"unreadable", "unpriced", "not_in_plan", "filtered", "unmetered", "no_subscription"}
    expected = {*documents, *terms, *money, *decisions, *priced, *unrated, "ended beside a fee"}
    expected |= {"percentile", "running_level", "formula", "derived size"}
    expected |= {"dated row", "two multipliers", "shared tiers", "shared level"}
    expected |= {"price override", "tiers override", "discount override", "override of a card"}
    expected |= {"seats added", "seats credited", "seats settled"}
    assert expected - seen.keys() == set()


@pytest.mark.long
@pytest.mark.parametrize("new_location", ["sqlite"], indirect=True)
@pytest.mark.parametrize("seed", range(30))
def test_more_fixed_histories(new_location, seed):
    play(seed, new_location)


class StreamedHistories(Histories):
    """Most deliveries come through the stream, and the rest as files."""

    def __init__(self, new_location, folder):
        super().__init__(new_location)
        self.folder, self.stream, self.senders = folder, None, count()

    def record(self, events, correct=False):
        if correct or self.chance.random() < 0.25:
            return super().record(events, correct)
        stream, sender = self.streaming(), f"sender{next(self.senders)}"
        stream.send(as_relayed(map(as_record, events), self.shop.now, sender=sender))
        stream.settle() if self.chance.random() < 0.5 else stream.step()
        (record,) = (its for its in self.shop.events.imports() if its.actor == sender)
        expected = Counter(self.model.deliver(event, record.id, False) for event in events)
        assert outcomes(record.counts) == expected
        self.imports.append(record.id)
        return None

    def streaming(self):
        if not self.stream:
            table = streaming(self.folder, "acme.use", "acme.noise", topic="")
            self.shop.terms(self.shop.export_catalog() + table)
            self.stream = ModelStream(self.shop, self.folder)
        return self.stream


@first_on("sqlite", "new_location")
@pytest.mark.parametrize("seed", [46, 63, *map(long, range(100, 108))])
def test_histories_through_the_stream(new_location, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_groups, "MEMBERS", 2)
    play(seed, new_location, StreamedHistories(new_location, tmp_path / "archive"))
