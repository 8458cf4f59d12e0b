"""What the package says a model's tokens cost, by band and by date."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal

from genai_prices import Usage
from genai_prices.types import (
    ModelInfo,
    ModelPrice,
    Provider,
    StartDateConstraint,
    TieredPrices,
    TimeOfDateConstraint,
)

from meterbook.core import decimals
from meterbook.drafting.llm.bands import Bands, minute_of
from meterbook.drafting.llm.card import PER, START, Band, Prices, Schedule
from meterbook.drafting.llm.model_names import models_of, provider_spellings


def bands_needed(providers: list[Provider]) -> Bands:
    models = [model for provider in providers for model in provider.models]
    spellings = provider_spellings(providers)
    timed = [each.id for each in providers if any(map(_times, models_of(each, providers)))]
    return Bands(
        tuple(sorted({threshold for model in models for threshold in _thresholds(model)})),
        tuple(sorted({start for model in models for start in _times(model)} - {time()})),
        tuple(spelling for name in timed for spelling in (name, *spellings.get(name, ()))),
    )


class ListPrices:
    """One model's, at one provider."""

    def __init__(self, model: ModelInfo, provider: str, bands: Bands) -> None:
        self._model, self._contexts, self._hours = model, bands.contexts, bands.hours(provider)
        self._sizes = sorted({0, *(threshold + 1 for threshold in _thresholds(model))})
        self._minutes = sorted({0, *map(minute_of, _times(model))})
        dates = (rule.start_date for rule in _rules(model) if isinstance(rule, StartDateConstraint))
        days = {START, *(max(START, datetime.combine(date, time(), UTC)) for date in dates)}
        self._prices = {
            (size, minute): {day: self._at(size, day + timedelta(minutes=minute)) for day in days}
            for size in self._sizes
            for minute in self._minutes
        }
        self._days = days

    def schedule(self, band: Band) -> Schedule:
        """A blank part of a band stands for the first. A band that has two prices is unpriced."""
        found = self._within(band)
        return {day: prices.pop() if len(prices) == 1 else None for day, prices in found.items()}

    def bands(self) -> set[Band]:
        """Those that need rows, because their prices are not those of the first band."""
        first_context, first_hours = next(iter(self._contexts)), next(iter(self._hours))
        return {("", "")} | {
            own
            for context, hours in self._every_band()
            for own, first in [
                ((context, ""), (first_context, hours)),
                (("", hours), (context, first_hours)),
            ]
            if self.schedule((context, hours)) != self.schedule(first)
        }

    def is_priced(self) -> bool:
        return any(prices for by_day in self._prices.values() for prices in by_day.values())

    def lacks_a_band(self) -> bool:
        by_day = map(self._within, self._every_band())
        return any(len(prices) > 1 for found in by_day for prices in found.values())

    def _every_band(self) -> list[Band]:
        contexts = self._contexts if self._sizes[1:] else [""]
        hours = self._hours if self._minutes[1:] else [""]
        return [(context, label) for context in contexts for label in hours]

    def _within(self, band: Band) -> dict[datetime, set[Prices]]:
        sizes = _touching(self._sizes, self._contexts, band[0])
        minutes = _touching(self._minutes, self._hours, band[1])
        parts = [self._prices[size, minute] for size in sizes for minute in minutes]
        return {day: {part[day] for part in parts} for day in self._days}

    def _at(self, size: int, at: datetime) -> Prices:
        if not self._model.prices or not all(map(_is_known, _rules(self._model))):
            return None
        return _token_prices(self._model.get_prices(at), size)


def _touching(starts: list[int], bands: dict[str, range], label: str) -> list[int]:
    """The starts of the model's own tiers or hours that overlap a band."""
    band = bands[label or next(iter(bands))]
    return [max(n for n in starts if n <= band.start), *(n for n in starts if n in band)]


def _token_prices(listed: ModelPrice, size: int) -> Prices:
    """For a request with `size` input tokens, in the order of the card's meters."""

    def price(key: str, otherwise: Decimal) -> Decimal:
        found: Decimal | TieredPrices | None = getattr(listed, key)
        if isinstance(found, TieredPrices):
            return [found.base, *(tier.price for tier in found.tiers if size > tier.start)][-1]
        return otherwise if found is None else found

    # With no price at all a model is free, but with only other prices it is not sold by the token.
    if listed.input_mtok is None and listed.output_mtok is None and listed != ModelPrice():
        return None
    fresh = price("input_mtok", Decimal())
    cached = price("cache_read_mtok", fresh), price("cache_write_mtok", fresh)
    prices = (fresh, *cached, price("output_mtok", Decimal()))
    return prices if _agrees(listed, size, prices) else None


def _agrees(listed: ModelPrice, size: int, prices: tuple[Decimal, ...]) -> bool:
    """It does not if there is a price for each request, or a rule that is newer than this code."""
    total = max(size, 6)
    usage = Usage(input_tokens=total, cache_read_tokens=2, cache_write_tokens=3, output_tokens=7)
    cost = decimals.total(map(decimals.EXACT.multiply, (total - 5, 2, 3, 7), prices))
    return decimals.EXACT.multiply(listed.calc_price(usage)["total_price"], PER) == cost


def _rules(model: ModelInfo) -> list[object]:
    conditional = model.prices if isinstance(model.prices, list) else []
    return [prices.constraint for prices in conditional if prices.constraint]


def _is_known(rule: object) -> bool:
    if isinstance(rule, TimeOfDateConstraint):
        ends = rule.start_time, rule.end_time
        return not any(end.utcoffset() or end.second or end.microsecond for end in ends)
    return isinstance(rule, StartDateConstraint)


def _times(model: ModelInfo) -> set[time]:
    daily = (rule for rule in _rules(model) if isinstance(rule, TimeOfDateConstraint))
    return {
        time(end.hour, end.minute) for rule in daily for end in (rule.start_time, rule.end_time)
    }


def _thresholds(model: ModelInfo) -> Iterator[int]:
    every: Iterable[ModelPrice] = (
        [each.prices for each in model.prices] if isinstance(model.prices, list) else [model.prices]
    )
    for listed in every:
        for price in vars(listed).values():
            if isinstance(price, TieredPrices):
                yield from (tier.start for tier in price.tiers)
