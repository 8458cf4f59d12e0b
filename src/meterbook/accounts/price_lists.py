"""A plan's prices and a rate card's rates as lists to read, with a subscription's overrides."""

from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.overrides import Override
from meterbook.catalog.model import Plan, Price
from meterbook.catalog.multipliers import covers
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.catalog.rate_cards.table import Rate
from meterbook.catalog.tiers import Tier
from meterbook.core import names
from meterbook.core.decimals import EXACT, ZERO, plain


class AgreedPlan(Struct, frozen=True):
    """What a subscription prices by now, or will when it starts."""

    payer: str
    chosen: str  # the plan that it names, which a dated price change may have replaced
    plan: Plan
    at: datetime
    discount: Decimal | None
    overrides: tuple[Override, ...]  # with their dates


class AgreedPrice(Struct, frozen=True):
    price: Price | None  # before multipliers; None if the usage has no price
    override: Override | None  # that takes all its usage but for the exceptions
    exceptions: Sequence[Override]  # that take some of it


def agreed_price(
    listed: Price, in_force: Sequence[Override], is_priced: bool = True
) -> AgreedPrice:
    """The overrides are in the order in which usage goes to them."""
    usage, exceptions = Override((listed.meter,), listed.where), list[Override]()
    for override in in_force:
        if usage.is_within(override):
            has_price = is_priced or override.discount is None
            price = _times(override.in_place_of(listed), override.factor) if has_price else None
            return AgreedPrice(price, override, exceptions)
        if usage.shares_usage_with(override):
            exceptions.append(override)
    return AgreedPrice(listed if is_priced else None, None, exceptions)


def agreed_rate(
    card: RateCard, meter: str, rate: Rate, in_force: Sequence[Override]
) -> AgreedPrice:
    named = zip(card.dimensions, rate.pattern, strict=True)
    where: dict[str, tuple[str, ...]] = {name: (value,) for name, value in named if value}
    listed = Price(meter, "unit", where, rate.price or ZERO, card.per[meter])
    return agreed_price(listed, in_force, rate.price is not None)


def _times(price: Price, factor: Decimal) -> Price:
    def scaled(amount: Decimal) -> Decimal:
        exact = EXACT.multiply(amount, factor)
        as_written = exact.quantize(amount, context=EXACT)
        return as_written if as_written == exact else Decimal(plain(exact.normalize(EXACT)))

    tiers = tuple(Tier(tier.up_to, scaled(tier.price), scaled(tier.flat)) for tier in price.tiers)
    return replace(price, price=scaled(price.price), tiers=tiers)


def rates_of(
    card: RateCard, words: str, meter: str | None, at: datetime | None, zone: tzinfo
) -> Iterator[tuple[str, Rate]]:
    """Each with its meter: those in force at a time, or all. A word also finds its prefixes."""
    wanted, texts = names.searchable(words).split(), dict[tuple[str, ...], str]()
    for row in card.table.rows:
        texts[row.pattern] = f"{texts.get(row.pattern, '')} {row.description or ''}"
    for pattern, described in texts.items():
        if wanted:
            text = names.searchable(" ".join([*pattern, described]))
            values = [value.casefold() for value in pattern if value]
            if not all(its in text or any(covers(own, its) for own in values) for its in wanted):
                continue
        for name in (name for name in card.per if meter in (None, name)):
            matching = card.table.matching(name, pattern)
            rates = next((rates for rates in matching if rates[0].pattern == pattern), [])
            yield from ((name, its) for its in rates if at is None or its.span(zone).holds(at))
