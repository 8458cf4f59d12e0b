"""What a price model must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import ClassVar

from msgspec import Struct

from meterbook.catalog.section import Section
from meterbook.catalog.tiers import Tier, TierUse
from meterbook.core.display import shown

# The keys that several models use. Each is a field of `Price`.
_SHARED_KEYS = ("price", "per", "size", "tiers")


class PriceKeys(Struct, frozen=True, gc=False):
    """The keys of a price that its model charges by."""

    price: Decimal
    per: Decimal
    size: Decimal
    tiers: tuple[Tier, ...]
    options: Mapping[str, Decimal]  # what the model's `read_options` gave


class PriceModel(ABC):
    """How a quantity becomes an amount. Its file's name is its name in the catalog.

    A subclass defines `description`, `required_keys` and `charge`, or Meterbook refuses to start.
    Rating does the rest: allowances, slices, rounding, discounts and adjustments.
    """

    # Those of `price`, `per`, `size` and `tiers` that a price may have, and need not.
    optional_keys: ClassVar[tuple[str, ...]] = ()
    # Whether more usage can change the price of earlier usage. If so, the slices of a period
    # share the charge for its whole quantity. If not, each pays what its usage added to the charge.
    reprices_earlier_usage: ClassVar[bool] = False
    # Whether every unit costs the same, so that parts of a quantity can be priced apart.
    is_proportional: ClassVar[bool] = False

    def __init__(self, keys: PriceKeys) -> None:
        self.keys = keys

    @property
    @abstractmethod
    def description(self) -> str:
        """What it charges, for the reference of catalog keys."""

    @property
    @abstractmethod
    def required_keys(self) -> tuple[str, ...]:
        """The keys that a price must have: shared ones, or those of `read_options`."""

    @abstractmethod
    def charge(self, quantity: Decimal) -> Fraction:
        """What a period's quantity costs, before rounding. Any allowance has been taken off it.

        The quantity may be 0, or negative.
        """

    @classmethod
    def read_options(cls, section: Section) -> dict[str, Decimal]:
        """Reads any keys of its own from the price's table. They become `self.keys.options`."""
        return {}

    def check_keys(self, section: Section, name: str) -> None:
        """Notes the keys that it lacks, and the shared ones that it has no use for."""
        unused = [key for key in _SHARED_KEYS if not self._uses(key)]
        section.forbid(unused, f"the {name} model does not use it; is model right?")
        for key in self.required_keys:
            if key not in section or (key == "tiers" and not self.keys.tiers):
                section.complain(key, f"is required by the {name} model")

    def _uses(self, key: str) -> bool:
        return key in self.required_keys or key in self.optional_keys

    def tiers_used(self, quantity: Decimal) -> list[TierUse]:
        """The tiers that a line shows for a quantity."""
        return []

    @property
    def unit_price(self) -> Decimal | None:
        """The price that a line shows."""
        return self.keys.price if self._uses("price") else None

    @property
    def per(self) -> Decimal:
        """The number of units that a line's price is for."""
        return self.keys.per

    @classmethod
    def price_words(cls, price: str, per: Decimal | None) -> str:
        """A line's price as an invoice words it."""
        return price if per in (None, 1) else f"{price} per {shown(per)}"
