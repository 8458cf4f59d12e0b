"""Where a payer stands against their limits: all that a check needs, and small enough to send."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from msgspec import Struct

from meterbook.accounts.overrides import Override
from meterbook.catalog.multipliers import matches
from meterbook.catalog.values import Filter
from meterbook.core.decimals import ZERO, total
from meterbook.core.money import Currency
from meterbook.core.periods import Span


class Cap(Struct, frozen=True, gc=False):
    """A spend limit, or a quota."""

    limit: Decimal
    used: Decimal
    period: Span
    currency: Currency | None  # None for a quota
    meters: tuple[str, ...]  # that it is about


class Credit(Struct, frozen=True, gc=False):
    """What is left of a grant that can pay now, in money."""

    amount: Decimal
    meters: tuple[str, ...]
    where: Filter
    children: tuple[str, ...]  # if it is for them alone
    is_pooled: bool  # whether any child may use it

    def is_for(self, customer: str, payer: str) -> bool:
        return customer in self.children if self.children else self.is_pooled or customer == payer


class Prices(Struct, frozen=True, gc=False):
    """What one subscription prices by now."""

    plan: str
    overrides: tuple[Override, ...]
    timezone: str


class OwnLimits(Struct, frozen=True, gc=False):
    """A payer's, which hold for their children too; or one child's."""

    features: tuple[str, ...] = ()
    can_refuse: bool = False  # for any reason but a feature
    caps: Sequence[Cap] = ()
    prepaid: tuple[str, ...] = ()  # the meters whose usage credit must cover


class Standing(Struct, frozen=True, gc=False):
    payer: str
    is_subscribed: bool
    limits: Mapping[str, OwnLimits]  # by customer
    # The rest is known only under a limit.
    priced: Mapping[str, Currency] = {}  # by meter
    usual_meters: tuple[str, ...] = ()  # those of them that any request may add to
    credit: Sequence[Credit] = ()
    unpriced: str | None = None  # why some usage cannot be priced
    kinds: Mapping[str, int] = {}  # by meter; equal where the currency and the credit are
    prices: Sequence[Prices] = ()

    def is_limited(self, customer: str) -> bool:
        owners = (self.limits.get(name) for name in (self.payer, customer))
        return any(own and own.can_refuse for own in owners)

    def least_balance(self, customer: str, currency: Currency) -> Decimal:
        """The credit that they have, whatever they use next."""
        meters = (meter for meter in self.usual_meters if self.priced[meter] == currency)
        usable = (self.credit_for(customer, meter, {}) for meter in meters)
        return min((total(self.credit[n].amount for n in its) for its in usable), default=ZERO)

    def credit_for(self, customer: str, meter: str, dimensions: Mapping[str, str]) -> list[int]:
        """The places of the credit that is sure to pay for some usage."""
        return [
            place
            for place, its in enumerate(self.credit)
            if meter in its.meters
            and its.is_for(customer, self.payer)
            and matches(its.where, dimensions)
        ]
