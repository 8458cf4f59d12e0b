"""Which prepaid grants pay for which periods."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import product

from msgspec import Struct
from msgspec.structs import astuple, replace

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.instants import EPOCH, FOREVER
from meterbook.core.periods import Span
from meterbook.rating.months import Billed, Earned, Months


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
    refunded: Decimal = ZERO  # by credits against its sale
    # Whether it pays for all of each period that begins while it is valid, and none of any other.
    # Only grants of format 0001 do, and they lack the field.
    whole_periods: bool = True

    @property
    def balance(self) -> Decimal:
        return minus(self.amount, total([self.drawn, self.expired, self.revoked, self.refunded]))

    @property
    def valid(self) -> Span:
        return Span(self.start or EPOCH, self.expires or FOREVER)

    @property
    def cuts(self) -> tuple[datetime, ...]:
        """Where it cuts a period."""
        return () if self.whole_periods else tuple(filter(None, [self.start, self.expires]))

    def window(self, period: Span) -> Span:
        """The part of a period that it pays for, which may be empty."""
        if self.whole_periods:
            return period if self.valid.holds(period.start) else Span(period.start, period.start)
        return Span(*(min(max(one, period.start), period.end) for one in astuple(self.valid)))

    def covers(self, period: Span) -> bool:
        return self.window(period).micros > 0


class Charge(Struct, frozen=True, omit_defaults=True):
    """What a period has been billed in all, before tax: until a document, and with it."""

    subscription_id: int
    period: Span
    label: str
    tax: Decimal | None
    before: Decimal
    after: Decimal
    months: Months = {}  # `after`, by the month that earned it; none until the period has closed
    earned_before: Earned = {}
    earned_after: Earned = {}
    plan: str | None = None  # if it is only this plan's fee in advance

    @classmethod
    def of(cls, subscription_id: int, terms: Terms, before: Billed, after: Billed) -> "Charge":
        about = subscription_id, terms.period, terms.label, terms.tax
        if (
            before.amount or before.earned
        ):  # fees in advance may have been billed for less time than it now has
            cuts = after.earned.keys() - before.earned.keys()
            before = replace(
                before, earned=dict.fromkeys(sorted(cuts), before.amount) | before.earned
            )
        return cls(*about, before.amount, after.amount, {}, before.earned, after.earned)

    @classmethod
    def parts(
        cls, subscription_id: int, terms: Terms, before: Billed, after: Billed
    ) -> list["Charge"]:
        """The rest of the period, and then each plan's fee in advance."""
        parts = [cls.of(subscription_id, terms, before.without_fees(), after.without_fees())]
        for plan in before.fees | after.fees:
            sides = (side.fees.get(plan, Billed()) for side in (before, after))
            parts.append(replace(cls.of(subscription_id, terms, *sides), plan=plan))
        return parts

    @property
    def period_key(self) -> tuple[datetime, int]:
        return self.period.start, self.subscription_id

    @property
    def key(self) -> tuple[datetime, int, str]:
        return *self.period_key, self.plan or ""

    def undone(self) -> "Charge":
        """As it stood before the document."""
        return replace(self, after=self.before, earned_after=self.earned_before)

    def earned_by(self, time: datetime) -> Decimal:
        if time <= self.period.start or not (self.after or self.earned_after):
            return ZERO
        return self.after if time >= self.period.end else self.earned_after[time]


class Share(Struct, frozen=True):
    """The part that grants have had in paying for a period. The tables are by grant."""

    charge: Charge  # the latest
    drawn: dict[int, Decimal] = {}
    # What the customer had been asked to pay, of the time that the grant covers, when the grant
    # came. It never pays that back.
    floors: dict[int, Decimal] = {}
    # The same, of the whole period. Where a grant covers all of that, `floors` says it already.
    whole_floors: dict[int, Decimal] = {}

    @property
    def unpaid(self) -> Decimal:
        return minus(self.charge.after, total(self.drawn.values()))

    def room(self, grant: int, funds: Mapping[int, Fund]) -> Decimal:
        """How much more a grant could pay; negative if it has paid too much.

        In any stretch of the period, the grants that are valid only inside it can together pay no
        more than the stretch has earned. The tightest stretch around this grant's window decides.
        """
        charge, period = self.charge, self.charge.period
        own = funds[grant].window(period)
        paid = [(funds[key].window(period), amount) for key, amount in self.drawn.items()]
        around = [own, *(window for window, _ in paid)]
        starts = {one.start for one in around if one.start <= own.start}
        ends = {one.end for one in around if one.end >= own.end}
        return min(
            minus(
                minus(charge.earned_by(end), charge.earned_by(start)),
                total(amount for one, amount in paid if start <= one.start and one.end <= end),
            )
            for start, end in [*product(starts, ends), (period.start, period.end)]
        )


class Purse(Struct, frozen=True):
    """A customer's grants in one currency."""

    funds: tuple[Fund, ...]
    shares: tuple[Share, ...]
    # Whether a credit goes back to a sold grant that has been revoked, to be refunded from there at
    # the grant's own tax rate. Documents of format 0001 lack the field, and paid it out directly.
    returns_to_revoked: bool = False
    keeps_tax: bool = False  # as on its document's basis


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
    had = {key: share.drawn for key, share in shares.items()}

    for charge in charges:
        share = replace(shares.get(charge.key) or Share(charge), charge=charge.undone())
        new = [key for key in funds if key not in share.floors and funds[key].covers(charge.period)]
        partial = (key for key in new if funds[key].window(charge.period) != charge.period)
        whole = dict.fromkeys(partial, share.unpaid) | share.whole_floors
        floors = {key: share.room(key, funds) for key in new} | share.floors
        share = _give_back(purse, funds, replace(share, charge=charge))
        floors |= {
            key: max(ZERO, min(floors[key], share.room(key, funds)))
            for key in funds
            if floors.get(key)
        }
        whole = {key: max(ZERO, min(one, share.unpaid)) for key, one in whole.items()}
        shares[charge.key] = replace(share, floors=floors, whole_floors=whole)

    for key, share in sorted(shares.items()):
        for grant in (one for one in funds if one in shares[key].floors and funds[one].balance > 0):
            amount = min(funds[grant].balance, minus(share.room(grant, funds), share.floors[grant]))
            amount = min(amount, minus(share.unpaid, share.whole_floors.get(grant, ZERO)))
            if funds[grant].revoked and purse.returns_to_revoked:  # it pays for nothing new
                gave_back = minus(had.get(key, {}).get(grant, ZERO), share.drawn.get(grant, ZERO))
                amount = min(amount, gave_back)
            if amount > 0:
                share = _draw(funds, share, grant, amount)
        shares[key] = share
    # A grant that was revoked stays so, whatever comes back to it.
    left = (
        replace(one, revoked=total([one.revoked, one.balance])) if one.revoked else one
        for one in funds.values()
    )
    return replace(purse, funds=tuple(left), shares=tuple(shares.values()))


def _draw(funds: dict[int, Fund], share: Share, grant: int, amount: Decimal) -> Share:
    funds[grant] = replace(funds[grant], drawn=total([funds[grant].drawn, amount]))
    drawn = share.drawn | {grant: total([share.drawn.get(grant, ZERO), amount])}
    return replace(share, drawn={key: one for key, one in drawn.items() if one})


def _give_back(purse: Purse, funds: dict[int, Fund], share: Share) -> Share:
    """A credit, and then whatever a grant has paid for usage that is no longer in its time."""
    paying = [
        one.id
        for one in reversed(funds.values())
        if one.id in share.drawn and (purse.returns_to_revoked or one.free or not one.revoked)
    ]
    credit = minus(share.charge.before, share.charge.after)
    for grant in paying:
        if (back := min(credit, share.drawn[grant])) > 0:
            share, credit = _draw(funds, share, grant, minus(ZERO, back)), minus(credit, back)
    # The narrowest first: once it has given back its excess, a wider one may have none.
    for grant in sorted(paying, key=lambda one: funds[one].window(share.charge.period).micros):
        if (back := min(share.drawn.get(grant, ZERO), minus(ZERO, share.room(grant, funds)))) > 0:
            share = _draw(funds, share, grant, minus(ZERO, back))
    return share


def _soonest_to_expire(fund: Fund) -> tuple[datetime, bool, int]:
    # Between equals the free one goes first, since what was paid for can be refunded.
    return fund.expires or FOREVER, not fund.free, fund.id


def draws(before: Purse, after: Purse) -> list[Draw]:
    """What moved. Where a fee is billed again at a new tax rate, so are its draws."""
    moved: dict[tuple[object, ...], list[Decimal]] = defaultdict(list)
    about = {}
    funds = {one.id: one for one in after.funds}
    for purse in (before, after):
        for share in purse.shares:
            for grant, amount in share.drawn.items():
                key = share.charge.key, None if before.keeps_tax else share.charge.tax, grant
                moved[key].append(amount if purse is after else minus(ZERO, amount))
                about[key] = funds[grant], share.charge
    found = (Draw(*about[key], total(moved[key])) for key in about)
    return sorted(
        (one for one in found if one.amount),
        key=lambda one: (one.charge.period_key, _soonest_to_expire(one.fund), one.charge.key),
    )


def at_stake(before: Purse, after: Purse, charges: Sequence[Charge]) -> Purse:
    """As much of a purse as a document needs, for its draws to be worked out again."""
    moved = draws(before, after)
    keys = {one.key for one in (*charges, *(draw.charge for draw in moved))}
    shares = tuple(one for one in before.shares if one.charge.key in keys)
    used = {one.fund.id for one in moved}.union(*(one.drawn for one in shares))
    funds = tuple(one for one in before.funds if one.balance or one.id in used)
    return replace(before, funds=funds, shares=shares)
