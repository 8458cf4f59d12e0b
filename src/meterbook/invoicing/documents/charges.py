"""What is left of each charge to a customer, worked out from their documents."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.core.decimals import ZERO, minus, negated, summed, total
from meterbook.core.tax import ByRate, Tax, apportioned
from meterbook.credits.wallet import Charge
from meterbook.invoicing.documents.inputs import ChargeKey, InvoiceInputs, Item, Part


class ChargeBalance(Struct):
    """Before any tax that is added, and without what grants paid."""

    charged: Decimal = ZERO  # less the credits that the rules gave
    credited: Decimal = ZERO  # by a person, less what that has since offset
    withheld: Decimal = ZERO  # by those offsets
    # The parts of those two that are of write-offs.
    written_off: Decimal = ZERO
    written_off_withheld: Decimal = ZERO
    tax: ByRate = {}

    @property
    def left(self) -> Decimal:
        return minus(self.charged, self.credited)

    def note(self, item: Item) -> None:
        """An offset, or a write-off."""
        if item.kind == "offset":
            self.withheld = total([self.withheld, item.amount])
        if item.is_bad_debt:
            self.written_off_withheld = total([self.written_off_withheld, item.amount])
        if item.is_bad_debt or item.kind == "write_off":
            self.written_off = minus(self.written_off, item.amount)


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
            if item.kind in ("offset", "write_off") and item.against:
                self.balances[item.against, item.tax or ZERO].note(item)
        for part, tax in tax_by_part(inputs, summed(billed, credited)).items():
            self.balances[part].tax = summed(self.balances[part].tax, tax)


def whole_of(key: ChargeKey) -> ChargeKey:
    """For a fee in advance, its period."""
    return ChargeKey("period", key.id, key.period_start) if key.kind == "advance" else key


def key_of(charge: Charge) -> ChargeKey:
    kind: Any = "advance" if charge.plan else "period"
    return ChargeKey(kind, charge.subscription_id, charge.period.start, charge.plan)


def billed_by(inputs: InvoiceInputs, before_draws: bool = False) -> dict[Part, Decimal]:
    """What a document adds to each charge, apart from credits against an invoice."""
    amounts: dict[Part, list[Decimal]] = defaultdict(list)

    def add(charge: Charge, tax: Tax, amount: Decimal) -> None:
        amounts[key_of(charge), tax or ZERO].append(amount)

    for section in inputs.sections:
        ahead = section.taken_off
        for charge in section.parts:
            was_ahead = ahead and ahead.period.start == charge.period.start
            for category, its in charge.by_category.items():
                add(charge, its.tax, its.after)
                earlier = ahead.tax if ahead and was_ahead and not category else its.tax
                add(charge, earlier, minus(ZERO, its.before))
        for draw in () if before_draws else section.draws:
            add(draw.charge, draw.tax, minus(ZERO, draw.amount))
    for item in (item for item in inputs.items if not (item.is_credit or item.kind == "write_off")):
        own = ChargeKey("grant" if item.is_for_a_grant else "one_off", item.id)
        amounts[item.against or own, item.tax or ZERO].append(item.amount)
    return {part: amount for part, its in amounts.items() if (amount := total(its))}


def credited_by(inputs: InvoiceInputs) -> dict[Part, Decimal]:
    """A credit against an invoice is negative, and an offset positive."""
    items = (item for item in inputs.items if item.is_credit)
    return summed(
        *({(item.against, item.tax or ZERO): item.amount} for item in items if item.against)
    )


def tax_by_part(inputs: InvoiceInputs, amounts: Mapping[Part, Decimal]) -> dict[Part, ByRate]:
    """The document's tax, divided among `amounts`, which are all that it bills and credits."""
    fixed = {(its.charge, its.tax): its for its in inputs.fixed_tax}
    others = summed(amounts, negated({part: its.amount for part, its in fixed.items()}))
    taxed = {part: (amount, part[1]) for part, amount in others.items()}
    return {
        part: summed(tax, fixed[part].by_rate) if part in fixed else tax
        for part, tax in apportioned(inputs.heading.currency, taxed).items()
    }
