"""Which prepaid grants pay for which periods."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.catalog.terms import Terms
from meterbook.decimals import ZERO, minus, total
from meterbook.instants import EPOCH, FOREVER
from meterbook.periods import Span
from meterbook.pricing.months import Months


class Fund(Struct, frozen=True, kw_only=True):
    """The money of a grant."""

    id: int
    free: bool
    start: datetime | None
    expires: datetime | None
    amount: Decimal
    drawn: Decimal
    expired: Decimal
    revoked: Decimal

    @property
    def balance(self) -> Decimal:
        return minus(self.amount, total([self.drawn, self.expired, self.revoked]))

    def covers(self, period_start: datetime) -> bool:
        return (self.start or EPOCH) <= period_start < (self.expires or FOREVER)


class Charge(Struct, frozen=True):
    """What a period has been billed in all, before tax: until a document, and with it."""

    subscription_id: int
    period: Span
    label: str
    tax: Decimal | None
    before: Decimal
    after: Decimal
    months: Months = {}  # `after`, by the month that earned it; none until the period has closed

    @classmethod
    def of(cls, subscription_id: int, terms: Terms, before: Decimal, after: Decimal) -> "Charge":
        return cls(subscription_id, terms.period, terms.label, terms.tax, before, after)

    @property
    def key(self) -> tuple[datetime, int]:
        return self.period.start, self.subscription_id


class Share(Struct, frozen=True):
    """The part that grants have had in paying for a period. Both tables are by grant."""

    charge: Charge  # the latest
    drawn: dict[int, Decimal] = {}
    # What the customer had been asked to pay when the grant came. It never pays that back.
    floors: dict[int, Decimal] = {}

    @property
    def unpaid(self) -> Decimal:
        return max(ZERO, minus(self.charge.after, total(self.drawn.values())))


class Purse(Struct, frozen=True):
    """A customer's grants in one currency."""

    funds: tuple[Fund, ...]
    shares: tuple[Share, ...]


class Draw(Struct, frozen=True):
    fund: Fund  # as the document leaves it
    charge: Charge
    amount: Decimal  # negative where it goes back


def pay(purse: Purse, charges: Sequence[Charge]) -> Purse:
    """The purse after a document.

    What goes back to a grant is offered again to the periods that it had run out on, so that the
    order in which usage was billed does not change what the customer pays.
    """
    funds = {one.id: one for one in sorted(purse.funds, key=_soonest_to_expire)}
    shares = {one.charge.key: one for one in purse.shares}

    def draw(share: Share, grant: int, amount: Decimal) -> Share:
        funds[grant] = replace(funds[grant], drawn=total([funds[grant].drawn, amount]))
        drawn = share.drawn | {grant: total([share.drawn.get(grant, ZERO), amount])}
        return replace(share, drawn={key: one for key, one in drawn.items() if one})

    for charge in charges:
        share = shares.get(charge.key) or Share(charge)
        asked = replace(share, charge=replace(charge, after=charge.before)).unpaid
        floors = {key: asked for key, one in funds.items() if one.covers(charge.period.start)}
        share, credit = replace(share, charge=charge), minus(charge.before, charge.after)
        for grant in reversed(funds):
            if funds[grant].revoked and not funds[grant].free:
                continue  # the customer has had the rest of their money back, and gets this too
            if (back := min(credit, share.drawn.get(grant, ZERO))) > 0:
                share, credit = draw(share, grant, minus(ZERO, back)), minus(credit, back)
        floors = {key: min(one, share.unpaid) for key, one in (floors | share.floors).items()}
        shares[charge.key] = replace(share, floors=floors)
    for key, share in sorted(shares.items()):
        for grant in (one for one in funds if one in shares[key].floors):
            if (amount := min(funds[grant].balance, minus(share.unpaid, share.floors[grant]))) > 0:
                share = draw(share, grant, amount)
        shares[key] = share
    return Purse(tuple(funds.values()), tuple(shares.values()))


def _soonest_to_expire(fund: Fund) -> tuple[datetime, bool, int]:
    # Between equals the free one goes first, since what was paid for can be refunded.
    return fund.expires or FOREVER, not fund.free, fund.id


def draws(before: Purse, after: Purse) -> list[Draw]:
    """What moved. If a period's tax rate has changed, its draws go back and are made again."""
    moved: dict[tuple[object, ...], list[Decimal]] = defaultdict(list)
    about = {}
    funds = {one.id: one for one in after.funds}
    for purse in (before, after):
        for share in purse.shares:
            for grant, amount in share.drawn.items():
                key = share.charge.key, share.charge.tax, grant
                moved[key].append(amount if purse is after else minus(ZERO, amount))
                about[key] = funds[grant], share.charge
    found = (Draw(*about[key], total(moved[key])) for key in about)
    return sorted(
        (one for one in found if one.amount),
        key=lambda one: (one.charge.key, _soonest_to_expire(one.fund)),
    )


def at_stake(before: Purse, after: Purse, charges: Sequence[Charge]) -> Purse:
    """As much of a purse as a document needs, for its draws to be worked out again."""
    moved = draws(before, after)
    keys = {one.key for one in (*charges, *(draw.charge for draw in moved))}
    shares = tuple(one for one in before.shares if one.charge.key in keys)
    used = {one.fund.id for one in moved}.union(*(one.drawn for one in shares))
    return Purse(tuple(one for one in before.funds if one.balance or one.id in used), shares)
