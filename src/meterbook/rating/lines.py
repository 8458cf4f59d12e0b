"""A line of an invoice."""

from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from meterbook.catalog.price_models import PriceModelName
from meterbook.catalog.tiers import TierUse

LineKind = Literal["fee", "usage", "discount", "minimum", "manual", "prepaid", "tax"]

# In the last row of a breakdown that was too long, this is the value of every dimension.
OTHERS = "(all others)"


class DimensionUse(Struct, frozen=True, gc=False):
    dimensions: dict[str, str | None]
    quantity: Decimal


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
    tax_rate: Decimal | None = None  # percent
    plan: str | None = None
    # Which line of its period this is. An adjustment has the `ref` of the line that it corrects.
    ref: str

    @property
    def item(self) -> str:
        """The description, without the words that make it an adjustment or an advance."""
        if not (self.adjusted_period or self.advance_period):
            return self.description
        return self.description.partition(": ")[2]

    @property
    def has_whole_breakdown(self) -> bool:
        return not self.breakdown or {*self.breakdown[-1].dimensions.values()} != {OTHERS}

    @property
    def slice(self) -> int | None:
        """For a line that is of one slice: the place of that slice in the period."""
        what, *places = self.ref.split(".")
        return int(places[0]) if what in ("fee", "usage", "cap") else None

    @property
    def price_place(self) -> int | None:
        return int(self.ref.split(".")[2]) if self.kind == "usage" else None

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for one line in two ratings of a period, unless new terms changed its price."""
        return self.ref, self.meter, self.plan, self.model, self.unit_price, self.per, self.included
