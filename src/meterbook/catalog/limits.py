"""What a plan or a customer may use, and what is done as they spend. None of it changes a price."""

from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.catalog import values
from meterbook.catalog.section import Section, key_path
from meterbook.core.errors import did_you_mean, quoted
from meterbook.core.money import Currency


class Limits(Struct, frozen=True, omit_defaults=True):
    spend_limit: Decimal | None = None  # for each period, before tax
    prepaid_only: bool | None = None
    quotas: dict[str, Decimal] = {}  # by meter, for each period
    features: tuple[str, ...] = ()
    invoice_threshold: Decimal | None = None

    @property
    def can_refuse(self) -> bool:
        """Whether a check needs the usage so far."""
        return self.spend_limit is not None or bool(self.prepaid_only or self.quotas)


class TopUp(Struct, frozen=True, omit_defaults=True):
    """Credit that is sold by itself when the balance is low."""

    below: Decimal
    amount: Decimal
    cap: Decimal  # the most that is sold in one period
    currency: str | None = None  # for a customer who is billed in several
    when_paid: bool = False  # whether each pays for nothing until it has been paid for


def read_limits(section: Section) -> dict[str, Any]:
    """Those of the fields of `Limits` that a plan's or a customer's table gives."""
    return section.given(
        spend_limit=values.amount,
        prepaid_only=values.flag,
        quotas=_quotas,
        features=lambda value: tuple(dict.fromkeys(values.names_listed(value))),
        invoice_threshold=values.positive,
    )


def _quotas(value: object) -> dict[str, Decimal]:
    if not isinstance(value, Mapping):
        raise ValueError("must be a table of quantities by meter, as in { tokens = 1_000_000 }")
    return {values.name(meter): values.amount(quantity) for meter, quantity in value.items()}


def unknown_meters(quotas: Collection[str], meters: Collection[str]) -> Iterator[str]:
    for name in (name for name in quotas if name not in meters):
        hint = did_you_mean(name, meters)
        yield f"{key_path('quotas', name)}: there is no meter {quoted(name)}{hint}"


def read_top_up(section: Section) -> TopUp | None:
    below, amount, cap = (section.need(key, values.positive) for key in ("below", "amount", "cap"))
    currency = section.get("currency", lambda code: Currency.of(values.name(code)).code)
    when_paid = section.get("when_paid", values.flag)
    section.finish()
    if not (below and amount and cap):
        return None
    if cap < amount:
        section.complain("cap", "is less than one top-up")
    return TopUp(below, amount, cap, currency, bool(when_paid))
