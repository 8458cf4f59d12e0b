"""The interface through which a tax service gives the rates.

A package offers one as an entry point in the group `meterbook.tax_services`, which names a class.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from importlib.metadata import entry_points
from typing import Protocol

from msgspec import Struct

from meterbook.accounts.account import Customer
from meterbook.catalog.model import Catalog, Seller
from meterbook.core.errors import MeterbookError, quoted
from meterbook.core.tax import TaxRate

_GROUP = "meterbook.tax_services"


class TaxQuery(Struct, frozen=True):
    seller: Seller
    customer: Customer
    category: str  # "standard", or a price's `tax_category`
    day: date  # of the supply


class TaxService(Protocol):
    def rates(self, query: TaxQuery) -> Sequence[TaxRate]:
        """Each tax that is due. If it cannot say, it raises, and no document is issued."""


class TaxServiceFailed(MeterbookError):
    pass


def missing(catalog: Catalog) -> Iterator[str]:
    for name, rate in catalog.tax_rates.items():
        if rate.service and rate.service not in entry_points(group=_GROUP).names:
            yield f"tax_rates.{name}.service: no package here offers {quoted(rate.service)}"


def load(name: str) -> TaxService:
    if name not in (offered := entry_points(group=_GROUP)).names:
        raise LookupError("it is not installed")
    service: TaxService = offered[name].load()()
    return service
