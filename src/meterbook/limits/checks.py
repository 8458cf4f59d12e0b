"""The rule of a check: whether a request may go ahead. It reads and writes nothing."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal, NamedTuple

from msgspec import Struct

from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.core.errors import quoted
from meterbook.core.money import Currency
from meterbook.events.reservations import Reservation
from meterbook.limits.standing import OwnLimits, Standing

Reason = Literal["no_subscription", "feature", "unpriced", "spend_limit", "balance", "quota"]
_Named = tuple[tuple[str, str], ...]
USUAL_TIMEOUT, LONGEST_TIMEOUT = timedelta(minutes=10), timedelta(hours=24)


class Question(Struct, frozen=True, gc=False):
    customer: str  # their own id, or an external one
    feature: str | None = None
    meter: str | None = None
    dimensions: Mapping[str, str] = {}
    reserve: Decimal = ZERO
    reserve_quantity: Decimal = ZERO
    request_id: str | None = None
    expires_in: timedelta = USUAL_TIMEOUT
    is_billable: bool = False  # whether the catalog means its meter to have a price
    lacks_price: bool = False  # for its dimensions, though the plan prices the meter

    @property
    def reserves(self) -> bool:
        return bool(self.reserve or self.reserve_quantity)


class Check(Struct, frozen=True, kw_only=True, gc=False):
    allowed: bool
    reason: Reason | None = None
    detail: str | None = None  # the reason, as a sentence
    remaining: Decimal | None = None  # under the tightest limit on money, if there is one
    currency: str | None = None
    remaining_quantity: Decimal | None = None  # of the quota on the meter that was asked about
    reserved_until: datetime | None = None
    as_of: datetime  # it counts all the events that had been acknowledged by then


class Position(Struct, frozen=True, gc=False):
    """One customer, as the books stood at a cut."""

    customer: str
    standing: Standing
    cut: int
    as_of: datetime


class _Room(NamedTuple):
    """What one limit leaves."""

    reason: Reason
    owner: str
    left: Decimal
    currency: Currency | None  # None for a quota
    meter: str | None = None


def decide(question: Question, position: Position, held: Sequence[Reservation]) -> Check:
    """`held` are the other reservations of the payer and their children."""
    standing, customer = position.standing, position.customer
    owners = dict.fromkeys([standing.payer, customer])
    limits = {name: standing.limits[name] for name in owners if name in standing.limits}
    rooms = list(_rooms(question, position, limits, held))
    refusal = _refusal(question, position, limits.values(), rooms)
    money = min((room for room in rooms if room.currency), key=_left, default=None)
    quotas = (room for room in rooms if room.reason == "quota" and question.meter)
    remaining = quantity = None
    if money and money.currency:
        left = minus(money.left, ZERO if refusal else question.reserve)
        remaining = total([trimmed(max(left, ZERO)), money.currency.round(ZERO)])
    if quota := min(quotas, key=_left, default=None):
        left = minus(quota.left, ZERO if refusal else question.reserve_quantity)
        quantity = trimmed(max(left, ZERO))
    return Check(
        allowed=not refusal,
        reason=refusal[0] if refusal else None,
        detail=refusal[1] if refusal else None,
        remaining=remaining,
        currency=money.currency.code if money and money.currency else None,
        remaining_quantity=quantity,
        as_of=position.as_of,
    )


def _left(room: _Room) -> Decimal:
    return room.left


def _refusal(
    question: Question, position: Position, limits: Collection[OwnLimits], rooms: Sequence[_Room]
) -> tuple[Reason, str] | None:
    standing, feature, meter = position.standing, question.feature, question.meter
    if not standing.is_subscribed:
        return "no_subscription", f"{standing.payer} has no subscription now"
    if feature and not any(feature in own.features for own in limits):
        return "feature", f"{position.customer} does not have the feature {quoted(feature)}"
    if any(own.can_refuse for own in limits):
        if standing.unpriced:
            return "unpriced", standing.unpriced
        has_quota = any(room.reason == "quota" for room in rooms)
        if question.is_billable and not (has_quota or meter in standing.priced):
            return "unpriced", f"the plan of {standing.payer} has no price for {meter}"
        if question.lacks_price:
            where = ", ".join(f"{name} {quoted(its)}" for name, its in question.dimensions.items())
            return "unpriced", f"the plan of {standing.payer} has no price for {meter} with {where}"
    for room in sorted(rooms, key=lambda room: (room.reason == "quota", room.left)):
        wanted = question.reserve if room.currency else question.reserve_quantity
        if room.left <= 0 or room.left < wanted:
            return room.reason, _in_words(room, standing)
    return None


def _in_words(room: _Room, standing: Standing) -> str:
    left = "nothing is left" if room.left <= 0 else "too little is left"
    if room.reason == "quota":
        return f"{left} of the quota of {room.owner} for {room.meter}"
    if room.reason == "spend_limit":
        return f"{left} of the spend limit of {room.owner}"
    is_limited = any(its.where or room.meter not in its.meters for its in standing.credit)
    hint = f" that pays for {room.meter}; limited credit counts if the check names its usage"
    return f"{left} of the credit of {room.owner}{hint * is_limited}"


def _rooms(
    question: Question,
    position: Position,
    limits: Mapping[str, OwnLimits],
    held: Sequence[Reservation],
) -> Iterator[_Room]:
    standing, meter = position.standing, question.meter
    # Money that is reserved beside a quota on a meter with no price may go on any usage.
    paid_for = None if question.reserve and meter not in standing.priced else meter
    for owner, own in limits.items():
        theirs = held if owner == standing.payer else [h for h in held if h.customer == owner]
        for cap in own.caps:
            if (named := paid_for if cap.currency else meter) and named not in cap.meters:
                continue
            left = minus(cap.limit, cap.used)
            if cap.currency:
                bearing = (
                    its
                    for its in theirs
                    if its.meter in cap.meters or its.meter not in standing.priced
                )
                left = minus(left, total(its.amount for its in bearing))
                yield _Room("spend_limit", owner, left, cap.currency)
            else:
                (name,) = cap.meters
                left = minus(left, total(its.quantity for its in theirs if its.meter == name))
                yield _Room("quota", owner, left, None, name)
        asked = [paid_for] if paid_for else standing.usual_meters
        prepaid = [name for name in asked if name in own.prepaid]
        # Most credit pays for every meter alike, and one of those then speaks for the others.
        for name in {standing.kinds[name]: name for name in prepaid}.values():
            left = _credit_left(question, position, name, held)
            yield _Room("balance", owner, left, standing.priced[name], name)


def _credit_left(
    question: Question, position: Position, meter: str, held: Sequence[Reservation]
) -> Decimal:
    """Each reservation comes first out of the credit that this request could not use anyway."""
    standing, credit = position.standing, position.standing.credit
    usable = set(standing.credit_for(position.customer, meter, question.dimensions))
    if not held:
        return total(credit[place].amount for place in usable)
    reserved, left = dict[tuple[str, str, _Named], Decimal](), dict[int, Decimal]()
    for its in held:
        name = its.meter if its.meter and its.meter in standing.priced else meter
        key = its.customer, name, tuple(its.dimensions.items())
        reserved[key] = total([its.amount], reserved.get(key, ZERO))

    def order(place: int) -> tuple[object, ...]:
        its = credit[place]
        return place in usable, not its.children, not its.where, len(its.meters)

    for (customer, name, named), amount in reserved.items():
        places = {*standing.credit_for(customer, name, dict(named))}
        if not named:  # it may turn out to be for the same usage as this request
            places |= usable.intersection(standing.credit_for(customer, name, question.dimensions))
        for place in sorted(places, key=order):
            taken = min(amount, before := left.get(place, credit[place].amount))
            left[place], amount = minus(before, taken), minus(amount, taken)
    return total(left.get(place, credit[place].amount) for place in usable)
