"""A line of an invoice."""

from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.catalog.price_models import PriceModelName
from meterbook.catalog.tiers import TierUse
from meterbook.core.decimals import summed, total
from meterbook.core.tax import Tax, TaxTreatment, percent_in_all

LineKind = Literal[
    "fee",
    "usage",
    "discount",
    "minimum",
    "manual",
    "prepaid",
    "overage",
    "true_up",
    "interim",
    "tax",
    "rounding",
]

# In the last row of a breakdown that was too long, this is the value of every dimension.
OTHERS = "(all others)"


class DimensionUse(Struct, frozen=True, gc=False):
    dimensions: dict[str, str | None]
    quantity: Decimal


class Transactions(Struct, frozen=True, gc=False):
    """What a fee for each transaction was charged on."""

    count: int
    volume: Decimal


class ChildShare(Struct, frozen=True, gc=False):
    """A child's part of a line."""

    customer: str
    quantity: Decimal | None
    amount: Decimal


class LineRef(Struct, frozen=True, gc=False):
    """Which line of its period a line is. A line stores it as text, such as "usage.0.2"."""

    kind: str
    slice: int | None = None  # for a fee, usage or a cap: the place of its slice in the period
    price_place: int | None = None  # for usage: the place of its price in the slice's plan
    # Tells apart other lines of one kind: the id of a grant or a one-off, a place among them, or
    # a hash of the rate card's row, the multipliers and the override that usage was priced by.
    number: int | None = None

    @classmethod
    def of_discount(cls, first_slice: int) -> "LineRef":
        """For the rate of discount that first applies in a slice."""
        return cls("discount", number=first_slice or None)

    @staticmethod
    @lru_cache(maxsize=1_000)
    def from_text(text: str) -> "LineRef":
        kind, *numbers = text.split(".")
        if kind == "rate":
            return LineRef(kind, int(numbers[0]), number=int(numbers[1]))
        if kind in ("fee", "usage", "cap"):
            return LineRef(kind, *map(int, numbers))
        return LineRef(kind, number=int(numbers[0]) if numbers else None)

    @property
    def text(self) -> str:
        parts = self.kind, self.slice, self.price_place, self.number
        return ".".join(str(part) for part in parts if part is not None)


class Line(Struct, frozen=True, kw_only=True, gc=False):
    kind: LineKind
    description: str
    meter: str | None = None
    quantity: Decimal | None = None
    amount: Decimal
    adjustment_for_period: datetime | None = None
    adjusted_period: str | None = None  # that period's name
    advance_for_period: datetime | None = None
    advance_period: str | None = None
    grant: int | None = None
    model: PriceModelName | None = None
    unit_price: Decimal | None = None  # None where there are tiers
    per: Decimal | None = None  # for a package, its size
    included: Decimal | None = None
    tiers: tuple[TierUse, ...] = ()
    breakdown: tuple[DimensionUse, ...] = ()
    tax_rate: Decimal | None = None  # in percent, of all its taxes together
    tax_treatment: TaxTreatment | None = None  # where there is more to say than that percentage
    tax_category: str | None = None  # None is the standard one
    plan: str | None = None
    group: str | None = None  # the heading that it goes under, with its meter's other lines
    transactions: Transactions | None = None
    credits: Decimal | None = None  # what the usage comes to, where its prices are in credits
    # On an invoice for several subscriptions: whose it is, and its period if that is another.
    subscription: int | None = None
    period: str | None = None
    shares: tuple[ChildShare, ...] = ()  # whatever they leave is the parent's own
    # The text of a `LineRef`. An adjustment has the `ref` of the line that it corrects.
    ref: str

    @property
    def item(self) -> str:
        """The description, without the words that make it an adjustment or an advance."""
        if not (self.adjusted_period or self.advance_period):
            return self.description
        return self.description.partition(": ")[2]

    @property
    def tax(self) -> Tax:
        return self.tax_treatment or self.tax_rate

    def with_tax(self, tax: Tax) -> "Line":
        treatment = tax if isinstance(tax, TaxTreatment) else None
        return replace(self, tax_rate=percent_in_all(tax), tax_treatment=treatment)

    @property
    def is_a_charge(self) -> bool:
        """Or a credit. The other lines are worked out from all such lines of the document."""
        return self.kind not in ("tax", "rounding")

    @property
    def has_whole_breakdown(self) -> bool:
        return not self.breakdown or {*self.breakdown[-1].dimensions.values()} != {OTHERS}

    @property
    def reference(self) -> LineRef:
        return LineRef.from_text(self.ref)

    @property
    def slice(self) -> int | None:
        return self.reference.slice

    @property
    def price_place(self) -> int | None:
        return self.reference.price_place

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for one line in two ratings of a period, unless new terms changed its price."""
        price = self.model, self.unit_price, self.per, self.included
        return self.ref, self.meter, self.plan, *price, self.tax_category


def total_of(lines: Iterable[Line]) -> Decimal:
    return total(line.amount for line in lines)


def top_up_in(lines: Iterable[Line]) -> Decimal:
    return total_of(line for line in lines if line.kind == "minimum")


def in_categories(lines: Iterable[Line]) -> dict[str, Decimal]:
    """What they come to in each tax category but the standard one."""
    return summed(*({line.tax_category: line.amount} for line in lines if line.tax_category))
