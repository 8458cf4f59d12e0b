"""From what periods are billed to what the customer pays: one grant, credits and tax."""

from collections import defaultdict
from dataclasses import dataclass, field
from fractions import Fraction

from naive.arithmetic import percent, rounded, shared_out


@dataclass(frozen=True)
class Bill:
    """What a period has been billed in all."""

    amount: Fraction = Fraction(0)
    lines: list = field(default_factory=list)  # of usage
    fees: dict = field(default_factory=dict)  # by plan, the part that is its fee in advance
    earned: dict = field(default_factory=dict)  # by each time inside it that a grant names
    period: object = None

    def earned_by(self, time):
        if not self.period or time <= self.period.start:
            return 0
        return self.amount if time >= self.period.end else self.earned[time]


@dataclass
class Charge:
    left: Fraction = Fraction(0)
    credited: Fraction = Fraction(0)  # by a person, and not yet offset
    tax: Fraction = Fraction(0)


@dataclass(eq=False)
class Document:
    purpose: str
    period: object
    amounts: dict  # by the start of the period that each is for, before grants
    charges: dict  # what it added to each, less the credit notes against it
    subtotal: Fraction
    tax: Fraction
    credited: Fraction = Fraction(0)


class Documents:
    def __init__(self, contract):
        self.rate, self.grant = contract.tax, contract.grant
        self.granted = self.grant.amount if self.grant else 0  # less what has expired
        self.bills, self.drawn = defaultdict(Bill), defaultdict(Fraction)  # by the period's key
        self.charges, self.seen = defaultdict(Charge), set()

    def issue(self, purpose, period, bills):
        before, drawn = (
            {one.period.key: self.bills[one.period.key] for one in bills},
            {**self.drawn},
        )
        self.bills |= {one.period.key: one for one in bills}
        self.draw(before)
        amounts, charges = defaultdict(Fraction), {}
        for key in dict.fromkeys([*before, *sorted(self.drawn)]):
            now = self.bills[key]
            was = before.get(key, now)
            amounts[key[0]] += now.amount - was.amount
            owed = now.amount - was.amount - (self.drawn[key] - drawn.get(key, 0))
            charges |= self.divided(owed, was, now)
        charges = {key: amount for key, amount in charges.items() if amount}
        offset = {key: amount + self.withheld(key, amount) for key, amount in charges.items()}
        amounts = {start: amount for start, amount in amounts.items() if amount}
        has_lines = any(one.lines != before[one.period.key].lines for one in bills)
        moved = any(amount != drawn.get(key, 0) for key, amount in self.drawn.items())
        if purpose == "amendment" and not (amounts or moved or has_lines):
            return None
        return Document(purpose, period, amounts, charges, sum(offset.values()), self.book(offset))

    def divided(self, owed, was, now):
        """Between a period's charges: each plan's fee in advance, and the rest.

        What a grant paid is no part of a charge, and it pays for the rest before a fee.
        """
        key, fees = now.period.key, {}
        changes = {it: now.fees.get(it, 0) - was.fees.get(it, 0) for it in was.fees | now.fees}
        for plan in sorted(changes, key=lambda plan: changes[plan] > 0):
            charge = self.charges[plan, key]
            paid = max(charge.left + charge.credited, 0)
            fees[plan, key] = min(max(changes[plan], -paid), max(owed, 0))
            owed -= fees[plan, key]
        if now.period.is_closed:
            return {("rest", key): owed} | fees
        first = next(iter(fees))  # until it closes, it has only its fees
        return fees | {first: fees[first] + owed}

    # The grant

    def could_pay(self, key):
        """What happened while it was valid, and no more than the period costs."""
        bill = self.bills[key]
        start = bill.earned_by(self.grant.start) if self.grant.start else 0
        return max(min(bill.earned_by(self.grant.expires) - start, bill.amount), 0)

    def draw(self, before):
        if not self.grant:
            return
        for key, was in before.items():
            credit = max(was.amount - self.bills[key].amount, 0)
            self.drawn[key] = min(max(self.drawn[key] - credit, 0), self.could_pay(key))
        for key in sorted(self.bills):
            balance = self.granted - sum(self.drawn.values())
            self.drawn[key] = min(self.drawn[key] + balance, self.could_pay(key))
            if 0 < self.drawn[key] == self.could_pay(key) < self.bills[key].amount:
                self.seen.add("grant for part of a period")

    def expire(self):
        self.granted = sum(self.drawn.values())

    # Credits and tax

    def withheld(self, key, amount):
        """Of a credit, what a person has already given."""
        charge = self.charges[key]
        withheld = max(min(-amount - charge.left, -amount, charge.credited), 0)
        charge.credited -= withheld
        self.seen.update(["offset"] * bool(withheld))
        return withheld

    def book(self, amounts):
        """Gives the tax. Each charge has what it adds to that of those before it."""
        taxed, total = 0, 0
        for key, amount in amounts.items():
            charge = self.charges[key]
            charge.left += amount
            tax = rounded(percent(taxed + amount, self.rate)) - rounded(percent(taxed, self.rate))
            too_much = charge.tax + rounded(percent(amount, self.rate)) < 0
            if amount < 0 and (charge.left == 0 or (charge.left > 0 and too_much)):
                tax = -charge.tax
            else:
                taxed += amount
            charge.tax, total = charge.tax + tax, total + tax
        if total != rounded(percent(sum(amounts.values()), self.rate)):
            self.seen.add("the tax that is left")
        return total

    def credit(self, invoice, amount):
        """The credit note's subtotal and tax; None if it must be refused."""
        left = {key: min(one, self.charges[key].left) for key, one in invoice.charges.items()}
        left = {key: one for key, one in left.items() if one > 0}
        most = min(sum(left.values()), invoice.subtotal - invoice.credited)
        if not 0 < (amount := amount or most) <= most:
            return None
        equal = [key for key, one in left.items() if one == amount]
        parts = {equal[0]: amount} if len(equal) == 1 else shared_out(amount, left)
        for key, part in parts.items():
            invoice.charges[key] -= part
            self.charges[key].credited += part
        invoice.credited += amount
        return -amount, self.book({key: -part for key, part in parts.items() if part})
