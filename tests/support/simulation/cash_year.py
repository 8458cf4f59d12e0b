"""A year from invoice to cash: taxes, corrections and payments, with late usage and faults."""

from collections import Counter, defaultdict
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import count
from random import Random

from meterbook import Refused
from meterbook.core.decimals import total
from meterbook.core.money import Currency
from meterbook.core.tax import rates_of
from scenario import use
from simulation.contract_terms import month
from simulation.faults import FaultyBooks

MONTHS = 7
CENT = Fraction(1, 100)
EUR = Currency.of("EUR")
TAXES = ["19%", "vat", "gst+pst", "reverse_charge", ""]
CREDITS = ["credit = { amount = 10 }", 'credit = { amount = 10, where = { model = "a" } }']
RATES = """
    [tax_rates.vat]
    rate = "19%"
    categories = { books = "7%", training = "exempt" }
    changes = [{ from = 2026-04-01, rate = "21%" }]
    [tax_rates.gst]
    rate = "5%"
    [tax_rates.pst]
    rate = "9.975%"
    categories = { books = "0%" }
"""


def _catalog(pick):
    def maybe(line):
        return pick([line, ""])

    def category():
        return pick(["", "", ', tax_category = "books"', ', tax_category = "training"'])

    return f"""
        [policy]
        review_above = "100000%"
        review_floor = 100000
        {maybe("skip_zero_invoices = true")}
        {pick(["", "", 'adjustments = "amendment"'])}
        [seller]
        {pick(["", "", 'round_totals_to = { EUR = "0.05" }'])}
        {RATES}
        [meters.units]
        event = "use"
        aggregation = "sum"
        value = "units"
        dimensions = ["model"]
        [plans.basic]
        currency = "EUR"
        prices = [
          {{ meter = "units", where = {{ model = "a" }}, price = "1.37"{category()} }},
          {{ meter = "units", price = "0.99", included = 3{category()} }},
        ]
        fee = "{pick(["0", "9.99", "49"])}"
        fee_timing = "{pick(["advance", "arrears"])}"
        interval = "{pick(["month", "month", "quarter"])}"
        {maybe("prices_include_tax = true")}
        {pick(["", "", 'tax_category = "books"'])}
        {pick(["", "", "minimum = 30"])}
        {pick(["", "", *CREDITS])}
        [customers.acme]
        tax_id = "FR40303265045"
        tax = "{pick(TAXES[:4])}"
        [[customers.acme.subscriptions]]
        plan = "basic"
        start = 2026-01-{pick(["01", "12"])}
        end = 2026-08-01
        align = "{pick(["calendar", "start"])}"
        {maybe('discount = "15%"')}
    """


class CashYear:
    def __init__(self, seed, new_location):
        self.chance, self.locking = Random(seed), Random(f"locks {seed}")
        self.books = FaultyBooks(new_location(), Random(f"faults {seed}"))
        self.shop, self.seen, self.names = self.books.shop, self.books.seen, count()
        self.events, self.locked = [], {}
        self.cash = defaultdict(Fraction)  # by a document's first number, as a clerk would keep it
        self.applied = defaultdict(Fraction)
        self.ending = self.chance.choice(
            [None, None, self._void_everything, self._retax_everything]
        )

    def run(self):
        with self.shop:
            self.shop.terms(_catalog(self.chance.choice))
            for number in range(MONTHS + 2):
                self._month(number)
            self._close(month(MONTHS + 3))
            if self.ending:
                self.ending()
            for number in (30, 60, 61):
                self._close(month(number))
            self._check()
            return {"cash": sum(self.cash.values())}

    def _month(self, number):
        chance = self.chance
        self.shop.now = max(self.shop.now, month(number))
        self._maybe_lock()
        self._close(month(number) + timedelta(days=1))
        chores = [self._pay, self._pay, self._fail, self._refund, self._apply]
        chores += [self._grant, self._charge, self._void_event, self._change_tax, self._retax]
        chores += [] if self.ending == self._retax_everything else [self._void, self._void]
        chores += [] if self.ending == self._void_everything else [self._credit]
        chores += [] if self.ending else [self._reverse]
        chores += [] if self.ending == self._retax_everything else [self._write_off] * 2
        chores += [self._end] * (number == 5)
        for _ in range(6):
            self._maybe_lock()
            self.shop.now += timedelta(days=4)
            at = max(
                month(0) + timedelta(days=12), self.shop.now - timedelta(chance.choice([1, 1, 35]))
            )
            if at < min(self.shop.now, month(MONTHS)):
                event = use(chance.choice([1, 4, 9, 20]), at.isoformat(), model=chance.choice("ab"))
                self.events.append(event["id"])
                self.shop.record([event])
            with suppress(Refused):
                (chore := chance.choice(chores))()
                self.seen[chore.__name__.strip("_").replace("_", " ")] += 1

    def _close(self, now):
        self.shop.now = max(self.shop.now, now)
        self._insist(lambda shop: shop.close_on(shop.now.isoformat()))
        assert not self.shop.close().blocked

    def _insist(self, work):
        """As a program would, which repeats whatever it has not heard back from."""
        while not self.books.attempt(work)[1]:
            pass

    def _once(self, work):
        while not self.books.attempt(work)[0]:
            pass

    def _pick(self, among):
        if not among:
            raise Refused("there is none")
        return self.chance.choice(among)

    def _invoices(self):
        """Those that stand, apart from what is left over from a void."""
        every = self.shop.invoices.list(statements=True)
        gone = {its.cancels for its in every}
        return [
            its
            for its in every
            if its.kind != "credit_note"
            and its.number not in gone
            and not (its.cancels or its.purpose == "write_off")
            and (its.amends or its.purpose != "amendment")
        ]

    def _first_numbers(self):
        first, totals = {}, {}
        for its in self.shop.invoices.list(statements=True):
            is_credit = its.amends and (
                its.total < 0 < totals[its.amends] or its.purpose == "write_off"
            )
            named = its.cancels or its.replaces or (is_credit and its.amends)
            first[its.number], totals[its.number] = first[named] if named else its.number, its.total
        return first

    def _part_of(self, amount):
        cents = int(abs(Fraction(amount)) * 100 * self.chance.choice([1, 1, Fraction(2, 5)]))
        return Decimal(f"{max(cents, 1)}e-2")

    # Payments

    def _pay(self):
        invoice, reference = self._pick(self._invoices()[-5:]), f"tx{next(self.names)}"
        amount = self._part_of(invoice.total)
        self._insist(lambda shop: shop.payments.add(invoice.number, amount, reference))
        self.cash[self._first_numbers()[invoice.number]] += Fraction(amount)

    def _standing_payments(self):
        every = self.shop.payments.list()
        return [
            its
            for its in every
            if its.kind == "payment" and its.id not in {n.reverses for n in every}
        ]

    def _fail(self):
        payment = self._pick(self._standing_payments())
        reference = self.chance.choice([payment.reference, f"declined {next(self.names)}"])
        self._insist(lambda shop: shop.payments.fail(payment.invoice, reference))
        self.cash[payment.applies_to] -= Fraction(payment.amount) * (reference == payment.reference)

    def _reverse(self):
        payment = self._pick(self._standing_payments())
        self._insist(lambda shop: shop.payments.reverse(payment.id, "a slip"))
        self.cash[payment.applies_to] -= Fraction(payment.amount)

    def _refund(self):
        owed = self._pick([its for its in self.shop.receivables() if its.open < 0])
        amount, reference = self._part_of(owed.open), f"back{next(self.names)}"
        self._insist(lambda shop: shop.payments.refund(owed.number, amount, reference))
        self.cash[owed.first_number] -= Fraction(amount)

    def _apply(self):
        found, reference = self.shop.receivables(), f"credit {next(self.names)}"
        credit, debt = (self._pick([its for its in found if (its.open < 0) == n]) for n in (1, 0))
        self._insist(
            lambda shop: shop.payments.apply(credit.number, debt.number, reference=reference)
        )
        amount = min(Fraction(debt.open) + Fraction(debt.written_off), -Fraction(credit.open))
        self.applied[debt.first_number] += amount
        self.applied[credit.first_number] -= amount

    # Charges and corrections

    def _grant(self):
        how = self.chance.choice([{}, {"free": True}, {"when_paid": True}, {"usage_only": True}])
        amount = self.chance.choice(["9.99", "40", "120"])
        self._once(
            lambda shop: shop.prepaid.add("acme", amount, "deal", expires="2026-12-01", **how)
        )

    def _charge(self):
        now = self.chance.random() < 0.5
        self._once(lambda shop: shop.one_offs.charge("acme", "12.34", "workshop", now=now))

    def _void_event(self):
        self.events.remove(event := self._pick(self.events[-8:]))
        self.shop.events.void("acme", "use", event, "a mistake")

    def _credit(self):
        number, amount = (
            self._pick(self._invoices()[-5:]).number,
            self.chance.choice([None, "3.33"]),
        )
        self._once(lambda shop: shop.one_offs.credit(None, amount, "goodwill", invoice=number))

    def _end(self):
        self.shop.subscriptions.end("acme")

    def _maybe_lock(self):
        if self.locking.random() > 0.07:
            return
        last = f"{self.shop.now.replace(day=1) - timedelta(days=1):%Y-%m}"
        before, is_settled = self._earned(), not self.shop.unbilled()
        with suppress(Refused):
            self.shop.ledger.lock(last, "reported", force=True)
            self.seen["lock"] += 1
        assert self._earned() == before or not is_settled
        self._check_locked_months()

    def _change_tax(self):
        self.shop.customers.change("acme", tax=self.chance.choice(TAXES))

    def _retax(self):
        number = self._pick(self._invoices()[-4:]).number
        self._once(lambda shop: shop.reissue(number, "wrong tax", retax=True))

    def _write_off(self):
        owed = self._pick([its for its in self.shop.receivables() if its.open > 0])
        how = {"amount": self._part_of(owed.open), "keep_tax": self.chance.random() < 0.3}
        self._once(lambda shop: shop.write_off(owed.number, "insolvent", **how))
        assert self.shop.invoices.list()[-1].total == how["amount"].copy_negate()

    def _void(self, number=None):
        number = number or self._pick(self._invoices()[-4:]).number
        self._once(lambda shop: shop.void(number, "a mistake"))
        first = self._first_numbers()
        own = (its for its in self.shop.invoices.list() if first[its.number] == first[number])
        refunds = [
            n for n in self.shop.invoices.list() for n in n.lines if n.reference.kind == "prepaid"
        ]
        assert sum(Fraction(its.total) for its in own) == 0 or any(n.amount < 0 for n in refunds)

    def _void_everything(self):
        """In any order, and twice: an invoice of zero may have nothing to void until others go."""
        invoices = self._invoices()
        for invoice in self.chance.sample(invoices, len(invoices)) * 2:
            with suppress(Refused):
                self._void(invoice.number)
        self.seen["all void"] += 1

    def _retax_everything(self):
        self.shop.customers.change("acme", tax="reverse_charge")
        every = self.shop.invoices.list()
        for document in every:
            with suppress(Refused):
                self.shop.reissue(document.number, "they are a business abroad", retax=True)
        stand = {its.number for its in self.shop.invoices.list()} - {
            its.cancels for its in self.shop.invoices.list()
        }
        for its in (
            its for its in self.shop.invoices.list() if its.number in stand and not its.cancels
        ):
            grants = [n for n in its.lines if n.reference.kind == "prepaid"]
            assert its.tax == 0 or grants, its.number
        self.seen["all retaxed"] += 1

    # The invariants

    def _check(self):
        shop, first, owed = self.shop, self._first_numbers(), defaultdict(Fraction)
        documents = shop.invoices.list(statements=True)
        for document in documents:
            owed[first[document.number]] += Fraction(document.total)
            _check_its_tax(document)
        for moved in shop.payments.list():  # by the books, after a void or a write-off
            if moved.reference.startswith("credit from"):
                assert moved.applied > 0 == moved.amount
                self.applied[moved.applies_to] += Fraction(moved.applied)
                self.applied[moved.source] -= Fraction(moved.applied)
        owed = {key: left - self.cash[key] - self.applied[key] for key, left in owed.items()}
        listed = {its.first_number: Fraction(its.open) for its in shop.receivables()}
        assert listed == {key: left for key, left in owed.items() if left}
        debit, tax = Counter(), Counter()
        for posting in shop.ledger.journal():
            debit[posting.account] += Fraction(posting.amount)
            tax[f"{posting.booked_at:%Y-%m}"] -= Fraction(posting.amount) * (
                posting.account == "tax"
            )
        assert debit["receivable"] == sum(listed.values())
        assert debit["cash"] == sum(self.cash.values())
        lost = [its for its in documents if its.purpose == "write_off"]
        assert (debit["bad_debt"] > 0) == (sum(Fraction(its.total) for its in lost) < 0)
        assert debit["bad_debt"] >= 0
        for row in shop.ledger.tax_report():
            tax[row.month] -= Fraction(row.tax)
        assert not any(tax.values())
        unpaid = (its for its in shop.balances() if its.state == "unpaid")
        assert -debit["deferred"] == sum(
            Fraction(its.worth(its.left, EUR, total([its.drawn, its.refunded]))) for its in unpaid
        )
        rows = shop.revenue()
        assert sum(Fraction(row.recognized) for row in rows) == -debit["revenue"]
        assert not any(row.accrued for row in rows)
        assert shop.reconcile().diffs == []
        self._check_locked_months()
        if self.ending == self._void_everything:
            self._check_nothing_was_earned(documents)

    def _earned(self, only_locked=False):
        rows = (row for row in self.shop.revenue() if row.locked or not only_locked)
        sums = {row.month: Fraction(row.recognized) + Fraction(row.accrued) for row in rows}
        return {name: amount for name, amount in sums.items() if amount or only_locked}

    def _check_locked_months(self):
        now = self._earned(only_locked=True)
        assert self.locked.items() <= now.items()
        self.locked = now

    def _check_nothing_was_earned(self, documents):
        """But for the sale of grants, which expire unused."""
        own = (its for its in documents if its.kind == "credit_note" and not its.cancels)
        if any(map(_charges_something, own)):
            return  # charges on a credit note, which cannot be voided
        assert not any(its.drawn for its in self.shop.balances())
        documents = [its for its in documents if its.purpose != "write_off"]
        lines = (line for its in documents for line in its.lines if line.is_a_charge)
        assert sum(Fraction(n.amount) for n in lines if n.reference.kind != "prepaid") == 0


def _charges_something(credit_note):
    """A discount is rounded as a whole, so a cent of it may move to another tax category."""
    by_category = Counter()
    kinds = "fee", "usage", "minimum", "discount"
    for line in (line for line in credit_note.lines if line.kind in kinds):
        by_category[line.tax_category] += Fraction(line.amount)
        if line.amount > 0 and line.kind != "discount":
            return True
    return any(amount > 0 for amount in by_category.values())


def _check_its_tax(document):
    """Against its own lines. The last credit of a charge returns what rounding had left of it."""
    assert sum(Fraction(line.amount) for line in document.lines) == document.total
    exact = Counter()
    for line in (line for line in document.lines if line.is_a_charge):
        rates = rates_of(line.tax)
        whole = 100 + sum(Fraction(rate.percent) for rate in rates if rate.is_included)
        for rate in rates:
            exact[rate] += Fraction(line.amount) * Fraction(rate.percent) / whole
    is_plain = all(line.amount >= 0 for line in document.lines) and document.purpose == "period"
    for tax in document.taxes:
        assert abs(Fraction(tax.amount) - exact.pop(tax.rate)) <= (
            CENT / 2 if is_plain else 4 * CENT
        )
    assert not exact
