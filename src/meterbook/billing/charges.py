"""What is left of each charge to a customer, worked out from their documents."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from meterbook.billing.basis import Basis, ChargeKey, Posting
from meterbook.catalog.terms import Terms
from meterbook.decimals import ZERO, minus, total
from meterbook.money import percent_of
from meterbook.pricing.advance import by_plan, fees_ahead

# A charge, and a tax rate that it was billed at.
Part = tuple[ChargeKey, Decimal]


class Balance(Struct):
    """Before tax, and without what grants paid."""

    charged: Decimal = ZERO  # less the credits that the rules gave
    credited: Decimal = ZERO  # by a person, less what that has since offset
    tax: Decimal = ZERO

    @property
    def left(self) -> Decimal:
        return minus(self.charged, self.credited)


class Charges:
    """Of one customer in one currency. Add their documents in order, without a reissue's copies."""

    def __init__(self, documents: Iterable[Basis] = ()) -> None:
        self.balances: dict[Part, Balance] = defaultdict(Balance)
        self._closed: dict[ChargeKey, dict[str, Decimal]] = {}  # each period's fees, by plan
        self._fee_parts: dict[ChargeKey, set[Part]] = defaultdict(set)  # by period
        for basis in documents:
            self.add(basis)

    def parts_of(self, key: ChargeKey) -> list[Part]:
        """A fee in advance, at each rate that it has been billed at."""
        period = ChargeKey("period", key.id, key.period_start)
        return sorted((one for one in self._fee_parts[period] if one[0] == key), key=itemgetter(1))

    def add(self, basis: Basis) -> None:
        billed, credited = self.billed_by(basis), credited_by(basis)
        for part, amount in billed.items():
            self.balances[part].charged = total([amount], self.balances[part].charged)
            if (key := part[0]).kind == "advance":
                self._fee_parts[ChargeKey("period", key.id, key.period_start)].add(part)
        for part, amount in credited.items():
            self.balances[part].credited = minus(self.balances[part].credited, amount)
        for part, tax in _tax_by_part(basis, added(billed, credited)).items():
            self.balances[part].tax = total([tax], self.balances[part].tax)
        for posting in basis.postings:
            self._closed[_period(basis, posting.terms)] = _fees_of(posting)

    def billed_by(self, basis: Basis) -> dict[Part, Decimal]:
        """What the next document adds to each charge, apart from credits against an invoice."""
        billed: dict[Part, Decimal] = {}
        posted = {_period(basis, one.terms) for one in basis.postings}
        for (period, rate), rest in to_pay_by_period(basis).items():
            fees = {}
            # Grants may have paid some of a fee, and only what the customer paid is a charge.
            changes = self._fee_changes(basis, period, rate)
            for plan, change in sorted(changes.items(), key=lambda one: one[1] > 0):
                key = replace(period, kind="advance", plan=plan)
                paid = total(self.balances[part].charged for part in self.parts_of(key))
                fee = (
                    min(change, max(ZERO, rest))
                    if change > 0
                    else max(change, min(ZERO, minus(ZERO, paid)))
                )
                fees[key, rate], rest = fee, minus(rest, fee)
            owner = period
            if period not in self._closed and period not in posted:
                # Until it closes, all that a period has been billed is its fees.
                earlier = sorted(self._fee_parts[period], key=lambda one: (one[0].plan, one[1]))
                owner = next((key for key, _ in [*fees, *earlier]), period)
            billed = added(billed, {(owner, rate): rest}, fees)
        for item in basis.items:
            if item.kind == "retax" or not item.against:
                key = ChargeKey("grant" if item.kind == "prepaid" else "one_off", item.id)
                billed = added(billed, {(item.against or key, item.tax or ZERO): item.amount})
        return {part: amount for part, amount in billed.items() if amount}

    def _fee_changes(self, basis: Basis, period: ChargeKey, rate: Decimal) -> dict[str, Decimal]:
        """By plan, what a document changes of one period's fees in advance, at one tax rate."""
        sides = [(basis.advance, by_plan(basis.advance), dict[str, Decimal]())]
        sides.append((basis.taken_off, {}, by_plan(basis.taken_off)))
        sides += ((it.terms, _fees_of(it), self._closed.get(period, {})) for it in basis.postings)
        changes: dict[str, Decimal] = {}
        for terms, now, was in sides:
            if terms and (_period(basis, terms), terms.tax or ZERO) == (period, rate):
                for plan in now | was:
                    change = minus(now.get(plan, ZERO), was.get(plan, ZERO))
                    changes[plan] = total([change], changes.get(plan, ZERO))
        return changes


def _period(basis: Basis, terms: Terms) -> ChargeKey:
    return ChargeKey("period", basis.subscription_id, terms.period.start)


def _fees_of(posting: Posting) -> dict[str, Decimal]:
    """Usage that the whole fee would have included stands in for the fee that was not charged."""
    fees = by_plan(fees_ahead(posting.terms))
    return {plan: total([fee, posting.prorated.get(plan, ZERO)]) for plan, fee in fees.items()}


def to_pay_by_period(basis: Basis) -> dict[Part, Decimal]:
    """What a document's lines for each period come to, with the period's fees in advance."""
    amounts: dict[Part, list[Decimal]] = defaultdict(list)
    for place, charge in enumerate(basis.charges()):
        key = ChargeKey("period", charge.subscription_id, charge.period.start)
        tax_before = ahead.tax if (ahead := basis.taken_off) and not place else charge.tax
        amounts[key, charge.tax or ZERO].append(charge.after)
        amounts[key, tax_before or ZERO].append(minus(ZERO, charge.before))
    for draw in basis.draws():
        key = ChargeKey("period", draw.charge.subscription_id, draw.charge.period.start)
        amounts[key, draw.charge.tax or ZERO].append(minus(ZERO, draw.amount))
    return {part: total(its) for part, its in amounts.items()}


def credited_by(basis: Basis) -> dict[Part, Decimal]:
    """A credit against an invoice is negative, and an offset positive."""
    items = (one for one in basis.items if one.kind != "retax")
    return added(*({(it.against, it.tax or ZERO): it.amount} for it in items if it.against))


def added(*tables: Mapping[Part, Decimal]) -> dict[Part, Decimal]:
    sums: dict[Part, Decimal] = {}
    for table in tables:
        for part, amount in table.items():
            sums[part] = total([amount], sums.get(part, ZERO))
    return sums


def _tax_by_part(basis: Basis, amounts: Mapping[Part, Decimal]) -> dict[Part, Decimal]:
    """Tax is rounded once for each rate, so each charge has what it added to those before it."""
    taxes = {(one.charge, one.rate): one.tax for one in basis.returned_tax}
    so_far: dict[Decimal, Decimal] = {}
    for part, amount in amounts.items():
        if part not in taxes:
            before = so_far.get(rate := part[1], ZERO)
            so_far[rate] = after = total([amount], before)
            with_it, without = (percent_of(one, rate) for one in (after, before))
            taxes[part] = minus(*map(basis.heading.currency.round, (with_it, without)))
    return taxes
