"""Random histories on both sides, against totals that are kept apart from the connector."""

import random
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest

from meterbook import Refused
from meterbook.core.decimals import EXACT
from scenario import catalog, long
from stripe_account import UNPAID, Rejected
from stripe_shop import (
    AUTOMATIC,
    LINKED,
    SYNC,
    cash,
    differences,
    reissued,
    still_open,
    sync,
    synced,
)


class History:
    """`is_tame` leaves out what makes the two sides differ until a person acts."""

    def __init__(self, books, stripe, seed, is_tame):
        self.books, self.stripe, self.random = books, stripe, random.Random(seed)
        self.outside, self.steps = 0, []
        self.acts = [self.charge, self.charge, self.sync, self.sync, self.pay, self.pay]
        self.acts += [self.credit, self.goodwill, self.reissue, self.void, self.transfer]
        self.acts += [self.decline, self.debit, self.revise, self.give_back, self.apply]
        wild = [self.refund, self.dispute, self.win, self.void_there, self.by_hand, self.write_off]
        self.acts += [] if is_tame else wild

    def step(self):
        act = self.random.choice(self.acts)
        with suppress(Refused, Rejected, IndexError):
            self.steps.append((act.__name__, act()))

    def cents(self, most=6000):
        return self.random.choice([min(30, most), most, self.random.randint(1, most)])

    def money(self, most=6000):
        return Decimal(f"{self.cents(most)}e-2")

    def ours(self):
        issued = [its.number for its in self.books.invoices.list()]
        return self.random.choice(issued)

    def theirs(self):
        unpaid = [its for its in self.stripe.every("invoice") if its["status"] in UNPAID]
        invoice = self.random.choice([its for its in unpaid if not self.stripe.is_pending(its)])
        return invoice["metadata"]["meterbook_number"], invoice["amount_remaining"]

    def paid(self):
        return self.random.choice(self.stripe.every("charge", status="succeeded"))

    def owed(self, sign):
        """A person looks at books that are up to date."""
        self.finish()
        left = still_open(self.books).items()
        number, amount = self.random.choice([its for its in left if its[1] * sign > 0])
        return number, self.money(abs(int(amount)))

    def sync(self):
        result = sync(self.books)
        assert (result.failed, result.problem) == ([], None), self.steps

    def finish(self):
        for charge in self.stripe.every("charge", status="pending"):
            self.random.choice([self.stripe.settle, self.stripe.decline])(charge)
        self.sync()

    def charge(self):
        return self.books.one_offs.charge("acme", self.money(), "work", now=True).amount

    def credit(self):
        note = self.books.one_offs.credit(None, self.money(2000), "less", invoice=self.ours())
        return note.invoice, note.amount

    def goodwill(self):
        return self.books.one_offs.credit("acme", self.money(2000), "sorry", now=True).amount

    def reissue(self):
        return reissued(self.books, self.ours()).cancellation.cancels

    def void(self):
        return self.books.void(self.ours(), "a mistake").cancellation.cancels

    def write_off(self):
        number, amount = self.owed(1)
        return number, self.books.write_off(number, "lost", amount=amount).total

    def transfer(self):
        number, amount = self.owed(1)
        self.books.payments.add(number, amount, f"transfer {len(self.steps)}")
        self.outside += int(amount.scaleb(2, EXACT))
        self.sync()
        return number, amount

    def give_back(self):
        number, amount = self.owed(-1)
        self.books.payments.refund(number, amount, f"transfer {len(self.steps)}")
        self.outside -= int(amount.scaleb(2, EXACT))
        return number, amount

    def apply(self):
        (number, _), (source, _) = self.owed(1), self.owed(-1)
        applied = self.books.payments.apply(source, number, reference=f"move {len(self.steps)}")
        self.sync()
        return source, number, applied.applied

    def pay(self):
        number, left = self.theirs()
        return number, self.stripe.pay(number, self.cents(left))["amount"]

    def debit(self):
        return self.stripe.debit(self.theirs()[0])["amount"]

    def decline(self):
        self.stripe.decline(self.stripe.debit(self.theirs()[0]))

    def revise(self):
        return self.stripe.revise(self.theirs()[0])["metadata"]["meterbook_number"]

    def void_there(self):
        return self.stripe.void(self.theirs()[0])["id"]

    def by_hand(self):
        number, left = self.theirs()
        return number, self.stripe.credit(number, self.cents(left))["total"]

    def refund(self):
        charge = self.paid()
        return self.stripe.refund(charge, self.cents(charge["amount"]))["amount"]

    def dispute(self):
        return self.stripe.dispute(self.paid())["amount"]

    def win(self):
        lost = [its for its in self.stripe.every("dispute") if len(its["balance_transactions"]) < 2]
        self.stripe.win(self.random.choice(lost))


@pytest.mark.parametrize("is_tame", [True, False])
@pytest.mark.parametrize("seed", [1, *map(long, range(2, 40))])
def test_any_history(lite, stripe, seed, is_tame):
    tax = '\ntax = "7.5%"' * (seed % 2)
    lite.terms(catalog(customer=LINKED + tax, more=AUTOMATIC if seed % 4 == 3 else SYNC))
    history = History(lite.at("03-02"), stripe, seed, is_tame)
    for _ in range(40):
        history.step()
    history.finish()
    synced(lite)
    steps, found = "\n".join(map(str, history.steps)), differences(lite)
    assert cash(lite) == stripe.cash() + history.outside, steps
    assert not [where for where, *_ in found if where.startswith("the ")], steps
    if is_tame:
        assert (stripe.asked(), found) == (sum(still_open(lite).values()), []), steps
    posts = stripe.posts
    lite.now += timedelta(days=40)  # so that every customer is visited again
    history.sync()
    assert (stripe.posts, differences(lite)) == (posts, found), steps
