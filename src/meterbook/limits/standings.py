"""What a tracker has found, kept where checks are answered."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TypeVar
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from meterbook.catalog.model import Catalog
from meterbook.core.errors import Refused, did_you_mean, quoted
from meterbook.core.instants import EPOCH, to_micros
from meterbook.events.reservations import Reservation
from meterbook.limits.checks import Check, Position, Question, decide
from meterbook.limits.dimensions import dimensions_of, lacks_price
from meterbook.limits.loading import Route
from meterbook.limits.standing import Standing
from meterbook.limits.tracker import Update

T = TypeVar("T")


class Standings:
    def __init__(self) -> None:
        self._routes: dict[str, Route] = {}
        self._by_payer: dict[str, Standing] = {}
        self._reserved: Mapping[str, Sequence[Reservation]] = {}
        self._catalog = Catalog()
        self._cut, self._as_of = 0, EPOCH

    def apply(self, update: Update) -> None:
        """Give it each of a tracker's updates, in order."""
        if update.catalog:
            self._routes, self._by_payer, self._catalog = {}, {}, update.catalog
        _merge(self._routes, update.routes)
        _merge(self._by_payer, update.standings)
        self._reserved, self._cut, self._as_of = update.reserved, update.cut, update.as_of

    def position_of(self, name: str) -> Position | None:
        if (route := self._routes.get(name)) and (standing := self._by_payer.get(route.payer)):
            return Position(route.customer, standing, self._cut, self._as_of)
        return None

    def understood(self, question: Question, position: Position) -> Question:
        """With what only the catalog can say of it."""
        if (name := question.meter) is None:
            return question
        if not (meter := (meters := self._catalog.meters).get(name)):
            raise Refused(f"there is no meter {quoted(name)}{did_you_mean(name, meters)}")
        question = replace(question, is_billable=meter.billable)
        if not question.dimensions:
            return question
        given, plans = dimensions_of(name, meter, question.dimensions), self._catalog.plans
        prices = next((p for p in position.standing.prices if name in plans[p.plan].meters), None)
        if not (prices and position.standing.is_limited(position.customer)):
            return replace(question, dimensions=given)
        terms = plans[prices.plan], prices.overrides, position.as_of, ZoneInfo(prices.timezone)
        is_unpriced = lacks_price(name, meter, given, *terms)
        return replace(question, dimensions=given, lacks_price=is_unpriced)

    def answer(self, question: Question, position: Position, now: datetime) -> Check:
        """It reserves nothing."""
        if held := self._reserved.get(position.standing.payer, ()):
            micros = to_micros(now)
            held = [reservation for reservation in held if reservation.expires_at > micros]
        return decide(question, position, held)


def _merge(known: dict[str, T], changed: Mapping[str, T | None]) -> None:
    for name, value in changed.items():
        if value is None:
            known.pop(name, None)
        else:
            known[name] = value
