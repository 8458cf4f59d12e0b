"""What is left of each charge to a customer, worked out from their documents."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal

from msgspec import Struct

from meterbook.billing.basis import Basis, ChargeKey
from meterbook.decimals import ZERO, minus, total
from meterbook.money import percent_of
from meterbook.pricing.advance import amount_of, fees_ahead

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
        self._fees: dict[ChargeKey, Decimal] = {}  # in advance, of each period that has closed
        for basis in documents:
            self.add(basis)

    def has_closed(self, fee: ChargeKey) -> bool:
        return fee in self._fees

    def add(self, basis: Basis) -> None:
        billed, credited = self.billed_by(basis), credited_by(basis)
        for part, amount in billed.items():
            self.balances[part].charged = total([amount], self.balances[part].charged)
        for part, amount in credited.items():
            self.balances[part].credited = minus(self.balances[part].credited, amount)
        for part, tax in _tax_by_part(basis, added(billed, credited)).items():
            self.balances[part].tax = total([tax], self.balances[part].tax)
        for posting in basis.postings:
            key = ChargeKey("advance", basis.subscription_id, posting.terms.period.start)
            self._fees[key] = amount_of(fees_ahead(posting.terms))

    def billed_by(self, basis: Basis) -> dict[Part, Decimal]:
        """What the next document adds to each charge, apart from credits against an invoice."""
        fees, billed = self._fees_of(basis), {}
        posted = {(basis.subscription_id, one.terms.period.start) for one in basis.postings}
        for (key, rate), amount in to_pay_by_period(basis).items():
            fee = amount  # until a period closes, all that it has been billed is its fee
            if self.has_closed(key) or (key.id, key.period_start) in posted:
                # Grants may have paid some of the fee, and only the rest is a charge.
                most_back = minus(ZERO, max(ZERO, self.balances[key, rate].charged))
                fee = min(max(fees.get((key, rate), ZERO), most_back), max(ZERO, amount))
            billed[ChargeKey("period", key.id, key.period_start), rate] = minus(amount, fee)
            billed[key, rate] = fee
        for item in (one for one in basis.items if not one.against):
            key = ChargeKey("grant" if item.kind == "prepaid" else "one_off", item.id)
            billed = added(billed, {(key, item.tax or ZERO): item.amount})
        return {part: amount for part, amount in billed.items() if amount}

    def _fees_of(self, basis: Basis) -> dict[Part, Decimal]:
        """The change that its postings make to fees in advance."""
        fees: dict[Part, Decimal] = {}
        for posting in basis.postings:
            terms = posting.terms
            key = ChargeKey("advance", basis.subscription_id, terms.period.start)
            change = minus(amount_of(fees_ahead(terms)), self._fees.get(key, ZERO))
            fees[key, terms.tax or ZERO] = change
            if posting.billed is None and (ahead := basis.advanced):
                fees = added(fees, {(key, ahead.tax or ZERO): minus(ZERO, amount_of(ahead))})
        return fees


def to_pay_by_period(basis: Basis) -> dict[Part, Decimal]:
    """A document's lines for each period, under the key of that period's fee in advance."""
    amounts: dict[Part, list[Decimal]] = defaultdict(list)
    for place, charge in enumerate(basis.charges()):
        key = ChargeKey("advance", charge.subscription_id, charge.period.start)
        # What was billed ahead comes off at the rate that it bore.
        tax_before = basis.advanced.tax if basis.advanced and not place else charge.tax
        amounts[key, charge.tax or ZERO].append(charge.after)
        amounts[key, tax_before or ZERO].append(minus(ZERO, charge.before))
    for draw in basis.draws():
        key = ChargeKey("advance", draw.charge.subscription_id, draw.charge.period.start)
        amounts[key, draw.charge.tax or ZERO].append(minus(ZERO, draw.amount))
    return {part: total(its) for part, its in amounts.items()}


def credited_by(basis: Basis) -> dict[Part, Decimal]:
    """A credit against an invoice is negative, and an offset positive."""
    return added(
        *({(one.against, one.tax or ZERO): one.amount} for one in basis.items if one.against)
    )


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
