"""What is left of each charge to a customer, worked out from their documents."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from msgspec import Struct

from meterbook.core.decimals import ZERO, minus, negated, summed, total
from meterbook.core.money import Currency
from meterbook.core.tax import ByRate, Tax, apportioned
from meterbook.credits.wallet import Charge
from meterbook.invoicing.documents.inputs import ChargeKey, InvoiceInputs, Item, Part


class Taxed(Struct, frozen=True):
    """An amount as its line has it, and the tax on that."""

    amount: Decimal = ZERO
    tax: ByRate = {}

    @property
    def gross(self) -> Decimal:
        return total((tax for rate, tax in self.tax.items() if not rate.is_included), self.amount)

    def __add__(self, other: "Taxed") -> "Taxed":
        return Taxed(total([self.amount, other.amount]), summed(self.tax, other.tax))

    def __neg__(self) -> "Taxed":
        return Taxed(minus(ZERO, self.amount), negated(self.tax))

    def __sub__(self, other: "Taxed") -> "Taxed":
        return self + -other

    def share(self, gross: Decimal, currency: Currency) -> "Taxed":
        ratio = Fraction(gross) / Fraction(self.gross)
        tax = {rate: currency.round(Fraction(whole) * ratio) for rate, whole in self.tax.items()}
        return Taxed(minus(gross, Taxed(ZERO, tax).gross), tax)


class ChargeBalance(Struct):
    """Before any tax that is added, and without what grants paid."""

    charged: Decimal = ZERO  # less the credits that the rules gave
    credited: Decimal = ZERO  # by a person, less what that has since offset
    withheld: Decimal = ZERO  # by those offsets
    tax: ByRate = {}
    written_off: Taxed = Taxed()  # a part of what is left, for the charge still stands

    @property
    def left(self) -> Decimal:
        return minus(self.charged, self.credited)

    @property
    def not_written_off(self) -> Taxed:
        return Taxed(self.left, self.tax) - self.written_off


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
        if inputs.purpose == "write_off":
            amounts = _against(inputs.items)
            for part, tax in tax_by_part(inputs, amounts).items():
                self.balances[part].written_off -= Taxed(amounts[part], tax)
            return
        billed, credited = billed_by(inputs), credited_by(inputs)
        for part, amount in billed.items():
            self.balances[part].charged = total([amount], self.balances[part].charged)
            self._parts[whole_of(part[0])][part] = None
        for part, amount in credited.items():
            self.balances[part].credited = minus(self.balances[part].credited, amount)
        for item in inputs.items:
            if item.kind == "offset" and item.against:
                balance = self.balances[item.against, item.tax or ZERO]
                balance.withheld = total([balance.withheld, item.amount])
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
        amounts[item.charge_key, item.tax or ZERO].append(item.amount)
    return {part: amount for part, its in amounts.items() if (amount := total(its))}


def credited_by(inputs: InvoiceInputs) -> dict[Part, Decimal]:
    """A credit against an invoice is negative, and an offset positive."""
    return _against(item for item in inputs.items if item.is_credit)


def _against(items: Iterable[Item]) -> dict[Part, Decimal]:
    return summed(
        *({(item.against, item.tax or ZERO): item.amount} for item in items if item.against)
    )


def tax_by_part(inputs: InvoiceInputs, amounts: Mapping[Part, Decimal]) -> dict[Part, ByRate]:
    """The document's tax, divided among `amounts`, which are all that it bills and credits."""
    fixed = inputs.all_fixed_tax
    others = summed(amounts, negated({part: its.amount for part, its in fixed.items()}))
    taxed = {part: (amount, part[1]) for part, amount in others.items()}
    return {
        part: summed(tax, fixed[part].by_rate) if part in fixed else tax
        for part, tax in apportioned(inputs.heading.currency, taxed).items()
    }
