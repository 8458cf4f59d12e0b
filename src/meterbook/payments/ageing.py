"""What is open, added up by how long it is overdue. Currencies are never added together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

from msgspec import Struct

from meterbook.core.money import Currency
from meterbook.payments.receivables import Receivable

# The last day overdue of each band. What is owed to a customer is never overdue.
BANDS = {"not due": 0, "1 to 30": 30, "31 to 60": 60, "61 to 90": 90, "over 90 days": None}


class Ageing(Struct, frozen=True):
    currency: str
    customer: str | None  # None for all of them
    bands: Sequence[Decimal]  # in the order of `BANDS`
    open: Decimal
    documents: int


def band_of(owed: Receivable) -> str:
    return next(name for name, last in BANDS.items() if last is None or owed.days_overdue <= last)


def by_currency(found: Iterable[Receivable]) -> list[Ageing]:
    return _added(found, by_customer=False)


def by_customer(found: Iterable[Receivable]) -> list[Ageing]:
    """In each currency, those who owe most come first."""
    return _added(found, by_customer=True)


def _added(found: Iterable[Receivable], by_customer: bool) -> list[Ageing]:
    groups = defaultdict[tuple[str, str | None], list[Receivable]](list)
    for owed in found:
        groups[owed.currency, owed.customer if by_customer else None].append(owed)
    ageings = []
    for (code, customer), group in groups.items():
        add = Currency.of(code).total
        bands = [add(owed.open for owed in group if band_of(owed) == band) for band in BANDS]
        ageings.append(Ageing(code, customer, bands, add(bands), len(group)))
    return sorted(ageings, key=lambda its: (its.currency, its.open.copy_negate(), its.customer))
