"""A rate card, as terms hold it: by the checksum of its rows."""

from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property

from msgspec import Struct

from meterbook.catalog.rate_cards.table import Pattern, RateTable, Row
from meterbook.core import codec
from meterbook.core.errors import Damaged


class RateCard(Struct, frozen=True, dict=True, omit_defaults=True):
    """Its rows are stored once, however many invoices use it. `store.attach` brings them."""

    name: str
    checksum: str
    dimensions: tuple[str, ...]
    per: dict[str, Decimal]  # for each meter that it prices, the units that a price is for
    prefixes: tuple[str, ...] = ()  # the dimensions whose every value is a prefix
    # In an evidence bundle, which has no books to bring them from: the rows that its events need.
    excerpt: tuple[Row, ...] | None = None

    @cached_property
    def table(self) -> RateTable:
        if self.excerpt is None:
            raise Damaged(f"the rows of the rate card {self.name} have not been read")
        return RateTable(codec.encode(self.excerpt))

    def values_in(self, dimensions: Mapping[str, str | None]) -> Pattern:
        return tuple(dimensions.get(name) or "" for name in self.dimensions)

    def attach(self, table: RateTable) -> "RateCard":
        vars(self)["table"] = table
        return self
