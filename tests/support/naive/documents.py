"""From what periods are billed to what the customer pays: one grant, credits and tax."""

from collections import defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import product

from naive.arithmetic import percent, rounded, shared_out
from naive.terms import PLACES


@dataclass(frozen=True)
class Bill:
    """What a period has been billed in all."""

    amount: Fraction = Fraction(0)
    earned: dict = field(default_factory=dict)  # by each time inside it that a grant names
    period: object = None
    lines: list = field(default_factory=list)  # of usage
    fees: dict = field(default_factory=dict)  # by plan, the part that is its fee in advance
    priced: dict = field(default_factory=dict)  # the amount of each line

    def earned_by(self, time):
        if not self.period or time <= self.period.start:
            return 0
        return self.amount if time >= self.period.end else self.earned[time]

    def part(self, plan):
        """A plan's fee in advance or, with no plan, the rest."""
        if plan:
            return self.fees.get(plan, Bill())
        fees = self.fees.values()
        earned = {at: it - sum(fee.earned[at] for fee in fees) for at, it in self.earned.items()}
        return Bill(self.amount - sum(fee.amount for fee in fees), earned, self.period)


@dataclass
class Charge:
    """A plan's fee in advance, or the rest of a period. Its key is the period's, and the plan."""

    bill: Bill = field(default_factory=Bill)
    drawn: Fraction = Fraction(0)
    credited: Fraction = Fraction(0)


@dataclass
class Taxed:
    """What a charge has at one rate of tax. Its key is the charge's, and the rate."""

    left: Fraction = Fraction(0)
    credited: Fraction = Fraction(0)  # by a person, and not yet offset
    offset: Fraction = Fraction(0)
    tax: Fraction = Fraction(0)


@dataclass(eq=False)
class Document:
    purpose: str
    period: object
    amounts: dict  # by the start of the period that each is for, before grants
    charges: dict  # what it added to each at each rate, less the credit notes against it
    subtotal: Fraction
    tax: Fraction
    credited: Fraction = Fraction(0)


class Documents:
    def __init__(self, contract):
        self.grant, self.places = contract.grant, PLACES[contract.currency]
        self.bills, self.charges = defaultdict(Bill), defaultdict(Charge)
        self.taxed, self.rates = defaultdict(Taxed), {}  # and the rate at which each last rose
        self.billed, self.seen = {}, set()  # the keys of `taxed`, in the order first billed

    def changes_a_line(self, bill):
        now, was = bill.priced, self.bills.get(bill.period.key, Bill()).priced
        return any(now.get(line, 0) != was.get(line) for line in now | was)

    def issue(self, purpose, period, bills):
        drawn = {key: charge.drawn for key, charge in self.charges.items()}
        amounts, added, has_lines = defaultdict(Fraction), defaultdict(Fraction), False
        rates = dict(self.rates)
        for now in bills:
            has_lines |= self.changes_a_line(now)
            was, self.bills[now.period.key] = self.bills[now.period.key], now
            amounts[now.period.start] += now.amount - was.amount
            has_lines |= now.lines != was.lines
            for plan in ["", *(was.fees | now.fees)]:
                key = now.period.key, plan
                added[*key, now.period.tax] += (more := self.change(key, now.part(plan)))
                if more > 0 or key not in rates:
                    rates[key] = now.period.tax
        self.draw()
        moved = {key: one.drawn - drawn.get(key, 0) for key, one in sorted(self.charges.items())}
        for key in filter(moved.get, moved):
            added[*key, (rates if moved[key] > 0 else self.rates)[key]] -= moved[key]
        amounts = {start: amount for start, amount in amounts.items() if amount}
        if purpose == "amendment" and not (
            any(added.values()) or any(moved.values()) or has_lines or amounts
        ):
            return None
        self.rates = rates
        charges = self.at_rates_billed({key: it for key, it in added.items() if it})
        self.billed |= dict.fromkeys(charges)
        offset = {key: amount + self.withheld(key, amount) for key, amount in charges.items()}
        return Document(purpose, period, amounts, charges, sum(offset.values()), self.book(offset))

    def change(self, key, bill):
        """Gives what that adds."""
        charge = self.charges[key]
        added, charge.bill = bill.amount - charge.bill.amount, bill
        return added

    # The grant

    def could_pay(self, bill):
        """What happened while it was valid, and no more than the charge."""
        start = bill.earned_by(self.grant.start) if self.grant.start else 0
        return max(min(bill.earned_by(self.grant.expires) - start, bill.amount), 0)

    def draw(self):
        """From the beginning, with the charges in the order in which they fell due."""

        def due(key):
            period = self.bills[key[0]].period
            return period.start if key[1] else period.end, bool(key[1]), key

        left = self.grant.amount if self.grant else 0
        for key in sorted(self.charges, key=due) if self.grant else ():
            one = self.charges[key]
            # It may go on paying what it paid, but pays nothing more of what has been credited.
            credited = min(one.credited, max(one.bill.amount - one.drawn, 0))
            one.credited = one.credited if key[1] else credited
            one.drawn = min(left, self.could_pay(one.bill), max(one.bill.amount - credited, 0))
            left -= one.drawn
            if 0 < one.drawn == self.could_pay(one.bill) < one.bill.amount:
                self.seen.add("grant for part of a period")

    # Credits and tax

    def at_rates_billed(self, amounts):
        """A credit comes off what its charge has left at any rate, then off what was refunded."""
        found, known = defaultdict(Fraction, amounts), self.billed | amounts

        def stands(key, with_refunded):
            taxed = self.taxed[key]
            return taxed.left + taxed.credited * with_refunded + found.get(key, 0)

        for with_refunded, key in product([False, True], amounts):
            for earlier in (it for it in known if it[:2] == key[:2] and it != key):
                if (moved := min(-stands(key, with_refunded), stands(earlier, with_refunded))) > 0:
                    found[key] += moved
                    found[earlier] -= moved
                    self.seen.add("credit at an earlier tax")
        return {key: amount for key, amount in found.items() if amount}

    def withheld(self, key, amount):
        """Of a credit, what a person has already given. A fee that rises again gets that back."""
        charge = self.taxed[key]
        withheld = max(min(-amount - charge.left, -amount, charge.credited), 0)
        if key[1] and amount > 0:
            withheld = -min(amount, charge.offset)
        charge.credited, charge.offset = charge.credited - withheld, charge.offset + withheld
        self.seen.update(["offset"] * bool(withheld))
        return withheld

    def tax_on(self, amount, rate):
        return rounded(percent(amount, rate), self.places)

    def book(self, amounts):
        """Gives the tax. Each charge has what it adds to that of those before it at its rate."""
        so_far, total = defaultdict(Fraction), 0
        for key, amount in amounts.items():
            charge, rate = self.taxed[key], key[2]
            charge.left += amount
            tax = self.tax_on(so_far[rate] + amount, rate) - self.tax_on(so_far[rate], rate)
            too_much = charge.tax + self.tax_on(amount, rate) < 0
            if amount < 0 and (charge.left == 0 or (charge.left > 0 and too_much)):
                self.seen.update(["the tax that is left"] * (tax != -charge.tax))
                tax = -charge.tax
            else:
                so_far[rate] += amount
            charge.tax, total = charge.tax + tax, total + tax
        self.seen.update(["two rates of tax"] * (len({key[2] for key in amounts}) > 1))
        return total

    def left_of(self, invoice):
        """By charge. What a later document credited may have paid for the period's others."""
        left = {}
        for period in dict.fromkeys(key[0] for key in invoice.charges):
            own = {key: invoice.charges.get(key, 0) for key in self.billed if key[0] == period}
            left |= {key: max(min(one, self.taxed[key].left), 0) for key, one in own.items()}
            for key in own:
                spare = sum(own[it] - left[it] for it in own)
                left[key] += max(min(spare, self.taxed[key].left - left[key]), 0)
        return {key: one for key, one in left.items() if one > 0}

    def credit(self, invoice, amount):
        """The credit note's subtotal and tax; None if it must be refused."""
        left = self.left_of(invoice)
        most = min(sum(left.values()), invoice.subtotal - invoice.credited)
        if not 0 < (amount := rounded(amount, self.places) if amount else most) <= most:
            return None
        equal = [key for key, one in left.items() if one == amount]
        parts = {equal[0]: amount} if len(equal) == 1 else shared_out(amount, left, self.places)
        for key, part in parts.items():
            invoice.charges[key] = invoice.charges.get(key, 0) - part
            self.taxed[key].credited += part
            self.charges[key[:2]].credited += part
        invoice.credited += amount
        return -amount, self.book({key: -part for key, part in parts.items() if part})
