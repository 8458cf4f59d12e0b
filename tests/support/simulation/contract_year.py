"""A contract's life, with late usage, voids, corrections and faults; and what must then hold."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from fractions import Fraction
from random import Random

from meterbook import Refused
from meterbook.core.decimals import total
from naive.contracts import Use, punctual_amount
from naive.terms import PLACES
from scenario import Shop, use
from simulation.contract_terms import MONTHS, ContractTerms
from simulation.faults import FaultyBooks

LATEST = MONTHS + 3  # months, by when all usage has come


class ContractYear:
    def __init__(self, seed, new_location):
        self.chance, self.new_location = Random(seed), new_location
        self.terms, self.books = (
            ContractTerms(self.chance),
            FaultyBooks(new_location(), self.chance),
        )
        self.shop, self.seen = self.books.shop, self.books.seen
        self.standing, self.grant_ids = {}, {}

    def run(self):
        """Gives what was paid, and how far the naive model's amount is from it, by currency."""
        with self.shop:
            self._live(self.shop, self._with_faults, self._rough_deliveries())
            paid = _subtotals(self.shop)
            self._check_books(sum(paid.values()))
        with Shop(self.new_location()) as twin:
            self._live(twin, lambda work: work(twin), self._punctual_deliveries)
            assert paid == _subtotals(twin)
        off = sum(abs(paid[name] - amount) for name, amount in self._modelled().items())
        assert off <= self._rounding(), (float(off), {k: float(v) for k, v in paid.items()})
        currency = self.terms.currency
        return {("paid", currency): sum(paid.values()), ("rounding", currency): off}

    def _with_faults(self, work):
        while not self.books.attempt(work)[1]:
            pass

    def _live(self, shop, do, deliver):
        shop.terms(self.terms.toml())
        for number in [*range(LATEST + 1), 30, 60, 61]:
            shop.now = self.terms.month(number, days=1)
            deliver(number, do)
            do(lambda shop: shop.close_on(shop.now.isoformat()))
            while number >= LATEST or self.chance.random() < 0.5:
                if not (held := [review.id for review in shop.reviews.list()]):
                    break
                shop.reviews.approve(*held, reason="it was used")
                self.seen["approved"] += 1
                do(lambda shop: shop.close())
            self._add_and_revoke_grants(shop, self.terms.month(number))
            if shop is self.shop and self.standing and number < LATEST:
                shop.now += timedelta(days=14)  # when only this can make a close look at them
                self._void_or_correct()
                do(lambda shop: shop.close())

    def _add_and_revoke_grants(self, shop, now):
        for credit, options in self.terms.grants:
            if credit.added == now:
                self.grant_ids[credit] = shop.prepaid.add("acme", reason="sold", **options).id
            elif credit.revoked == now and shop is not self.shop:
                with suppress(Refused):  # punctual usage has spent it
                    shop.prepaid.revoke(self.grant_ids[credit], "taken back")
            elif credit.revoked == now:
                try:
                    shop.prepaid.revoke(self.grant_ids[credit], "taken back")
                    self.seen["revoked"] += 1
                except Refused:
                    credit.revoked = None

    def _new_use(self):
        pick, terms = self.chance.choice, self.terms
        hours = (terms.month(MONTHS) - terms.month(0)) // timedelta(hours=1)
        at = terms.month(0) + timedelta(hours=self.chance.randrange(hours))
        event = Use(pick(["acme", *terms.children]), "use", pick("ab"), at, pick([1, 4, 9, 20, 45]))
        is_a_ticket = terms.has_support and terms.payer_of(event) == "acme" and pick([0, 0, 0, 1])
        return replace(event, type="ticket", units=pick([1, 5])) if is_a_ticket else event

    def _rough_deliveries(self):
        chance, due = self.chance, defaultdict(list)
        for number in range(chance.choice([12, 30, 50])):
            event = self._new_use()
            arrival = min(self.terms.month_of(event) + chance.choice([0, 0, 0, 1, 3, 8]), LATEST)
            due[arrival].append((f"e{number}", event))

        def deliver(number, do):
            if new := dict(due[number]):
                self.standing |= new
                do(lambda shop: shop.record(_records(new)))

        return deliver

    def _void_or_correct(self):
        name, fate = self.chance.choice(sorted(self.standing)), self.chance.random()
        if fate < 0.3:
            event = self.standing.pop(name)
            self.shop.events.void(event.customer, event.type, name, "a mistake")
        elif fate < 0.7:
            old = self.standing[name]
            at = max(self.terms.month(0), old.at - timedelta(days=self.chance.choice([0, 12, 40])))
            self.standing[name] = new = replace(old, at=at, units=self.chance.choice([0, 2, 30]))
            records = _records({name: new})
            self._with_faults(lambda shop: shop.record(records, correct=True, reason="recount"))

    def _punctual_deliveries(self, number, do):
        standing = self.standing.items()
        if events := {name: its for name, its in standing if self.terms.month_of(its) == number}:
            do(lambda shop: shop.record(_records(events)))

    def _modelled(self):
        terms, amounts = self.terms, {}
        for contract in terms.contracts():
            usage = [its for its in self.standing.values() if terms.payer_of(its) == contract.payer]
            amounts[contract.payer] = punctual_amount(contract, usage)
        sold = (credit for credit, _ in terms.grants if not credit.is_free)
        amounts["acme"] += terms.sold + sum(
            its.drawn if its.revoked else its.amount for its in sold
        )
        return amounts

    def _rounding(self):
        """The model never rounds. Where no part of a line needs rounding, it is exact."""
        terms = self.terms
        is_even = terms.price.bound is None and not terms.price.included
        has_overage = any(credit.overage for credit in terms.credits)
        is_by_time = terms.is_cut and (terms.fee or terms.minimum)
        is_exact = is_even and not (is_by_time or has_overage or terms.currency == "JPY")
        self.seen["exact"] += is_exact
        return 0 if is_exact else Fraction(MONTHS, 10 ** PLACES[terms.currency])

    def _check_books(self, paid):
        shop, drawn, credited = self.shop, defaultdict(Fraction), defaultdict(Fraction)
        assert [entry for entry in shop.unbilled() if entry.amount] == []
        in_credits = {grant.id for grant in shop.balances() if grant.in_credits}
        for invoice in shop.invoices.list(statements=True):
            if invoice.shares:
                assert total(share.total for share in invoice.shares) == invoice.total
            for line in (line for line in invoice.lines if line.reference.kind == "draw"):
                moved = (line.credits or 0) if line.grant in in_credits else line.amount
                drawn[line.grant] -= Fraction(moved)
            self.seen.update(_cases(invoice))
        for grant in shop.balances():
            gone = total([grant.drawn, grant.expired, grant.revoked, grant.rolled_over])
            assert (gone, grant.left) == (grant.amount, 0) or grant.valid.end > shop.now
            assert drawn[grant.id] == (0 if grant.is_postpaid else grant.drawn)
            if grant.subscription_id is None:
                statement = shop.prepaid.statement(grant.id)
                assert statement.closing == 0
                assert "change" not in {movement.kind for movement in statement.movements}
            self.seen.update(name for name in ("rolled_over", "in_credits") if getattr(grant, name))
        for posting in shop.ledger.journal():
            credited[posting.account] -= Fraction(posting.amount)
        assert (credited["deferred"], credited["revenue"]) == (0, paid)
        assert shop.reconcile().diffs == []


def _records(events):
    return [
        use(its.units, its.at.isoformat(), name, its.customer, its.type, model=its.model)
        for name, its in events.items()
    ]


def _subtotals(shop):
    paid = Counter()
    for invoice in shop.invoices.list():
        paid[invoice.customer] += Fraction(invoice.subtotal)
    return paid


def _cases(invoice):
    for line in invoice.lines:
        if line.kind in ("true_up", "overage", "minimum"):
            yield line.kind + " lowered" * (line.amount < 0)
        yield from ["combined"] * bool(line.subscription)
        yield from ["share adjusted"] * bool(line.shares and line.adjustment_for_period)
