"""What is left of each charge to a customer, worked out from their documents."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.money import percent_of
from meterbook.credits.wallet import Charge
from meterbook.invoicing.documents.inputs import ChargeKey, InvoiceInputs

# A charge, and a tax rate that it was billed at.
Part = tuple[ChargeKey, Decimal]


class ChargeBalance(Struct):
    """Before tax, and without what grants paid."""

    charged: Decimal = ZERO  # less the credits that the rules gave
    credited: Decimal = ZERO  # by a person, less what that has since offset
    withheld: Decimal = ZERO  # by those offsets
    tax: Decimal = ZERO

    @property
    def left(self) -> Decimal:
        return minus(self.charged, self.credited)


class Charges:
    """Of one customer in one currency. Add their documents in order, without a reissue's copies."""

    def __init__(self, documents: Iterable[InvoiceInputs] = ()) -> None:
        self.balances: dict[Part, ChargeBalance] = defaultdict(ChargeBalance)
        self._parts: dict[ChargeKey, dict[Part, None]] = defaultdict(dict)
        for inputs in documents:
            self.add(inputs)

    def of_same_period(self, key: ChargeKey) -> list[Part]:
        """All that has been billed for a charge's period, this charge included, at each rate."""
        return list(self._parts[whole_of(key)])

    def add(self, inputs: InvoiceInputs) -> None:
        billed, credited = billed_by(inputs), credited_by(inputs)
        for part, amount in billed.items():
            self.balances[part].charged = total([amount], self.balances[part].charged)
            self._parts[whole_of(part[0])][part] = None
        for part, amount in credited.items():
            self.balances[part].credited = minus(self.balances[part].credited, amount)
        for item in inputs.items:
            if item.kind == "offset" and item.against:
                balance = self.balances[item.against, item.tax or ZERO]
                balance.withheld = total([item.amount], balance.withheld)
        for part, tax in _tax_by_part(inputs, added(billed, credited)).items():
            self.balances[part].tax = total([tax], self.balances[part].tax)


def whole_of(key: ChargeKey) -> ChargeKey:
    """For a fee in advance, its period."""
    return ChargeKey("period", key.id, key.period_start) if key.kind == "advance" else key


def billed_by(inputs: InvoiceInputs) -> dict[Part, Decimal]:
    """What a document adds to each charge, apart from credits against an invoice."""
    amounts: dict[Part, list[Decimal]] = defaultdict(list)

    def add(charge: Charge, tax: Decimal | None, amount: Decimal) -> None:
        kind: Any = "advance" if charge.plan else "period"
        key = ChargeKey(kind, charge.subscription_id, charge.period.start, charge.plan)
        amounts[key, tax or ZERO].append(amount)

    for section in inputs.sections:
        ahead = section.taken_off
        for charge in section.parts:
            was_ahead = ahead and ahead.period.start == charge.period.start
            add(charge, charge.tax, charge.after)
            add(
                charge, ahead.tax if ahead and was_ahead else charge.tax, minus(ZERO, charge.before)
            )
        for draw in section.draws:
            add(draw.charge, draw.charge.tax, minus(ZERO, draw.amount))
    for item in (item for item in inputs.items if not item.is_credit):
        own = ChargeKey("grant" if item.is_for_a_grant else "one_off", item.id)
        amounts[item.against or own, item.tax or ZERO].append(item.amount)
    return {part: amount for part, its in amounts.items() if (amount := total(its))}


def credited_by(inputs: InvoiceInputs) -> dict[Part, Decimal]:
    """A credit against an invoice is negative, and an offset positive."""
    items = (item for item in inputs.items if item.is_credit)
    return added(
        *({(item.against, item.tax or ZERO): item.amount} for item in items if item.against)
    )


def added(*tables: Mapping[Part, Decimal]) -> dict[Part, Decimal]:
    sums: dict[Part, Decimal] = {}
    for table in tables:
        for part, amount in table.items():
            sums[part] = total([amount], sums.get(part, ZERO))
    return sums


def _tax_by_part(inputs: InvoiceInputs, amounts: Mapping[Part, Decimal]) -> dict[Part, Decimal]:
    """Tax is rounded once for each rate, so each charge has what it added to those before it."""
    returned = {(its.charge, its.rate): its for its in inputs.returned_tax}
    others = added(amounts, {part: minus(ZERO, its.amount) for part, its in returned.items()})
    so_far, taxes = dict[Decimal, Decimal](), dict[Part, Decimal]()
    for part, amount in others.items():
        before = so_far.get(rate := part[1], ZERO)
        so_far[rate] = after = total([amount], before)
        with_it, without = (percent_of(amount, rate) for amount in (after, before))
        taxes[part] = minus(*map(inputs.heading.currency.round, (with_it, without)))
    return added(taxes, {part: its.tax for part, its in returned.items()})
