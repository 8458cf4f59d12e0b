"""Which prepaid grants pay for which periods."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import product

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.instants import EPOCH, FOREVER
from meterbook.core.periods import Span
from meterbook.rating.months import Billed, Earned, Months


class CreditGrant(Struct, frozen=True, kw_only=True):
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
    def boundaries(self) -> tuple[datetime, ...]:
        """Where it starts and expires, if that can divide a period."""
        return () if self.whole_periods else tuple(filter(None, [self.start, self.expires]))

    def window(self, period: Span) -> Span:
        """The part of a period that it pays for, which may be empty."""
        if self.whole_periods:
            return period if self.valid.holds(period.start) else Span(period.start, period.start)
        return Span(*(min(max(end, period.start), period.end) for end in astuple(self.valid)))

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
            boundaries = after.earned.keys() - before.earned.keys()
            before = replace(
                before, earned=dict.fromkeys(sorted(boundaries), before.amount) | before.earned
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


class Allocation(Struct, frozen=True):
    """The part that grants have had in paying for a period. The tables are by grant."""

    charge: Charge  # the latest
    drawn: dict[int, Decimal] = {}
    # What was billed to the customer before the grant was added, of the time that it covers. The
    # grant never pays that. If March was invoiced at 100, a grant then comes, and late usage adds
    # 20, the floor is 100 and the grant pays 20. A grant that came before the invoice has 0.
    floors: dict[int, Decimal] = {}
    # The same, of the whole period, for a grant that covers only part of it.
    whole_floors: dict[int, Decimal] = {}

    @property
    def unpaid(self) -> Decimal:
        return minus(self.charge.after, total(self.drawn.values()))

    def room(self, grant: int, grants: Mapping[int, CreditGrant]) -> Decimal:
        """How much more a grant could pay; negative if it has paid too much.

        In any span of the period, the grants that are valid only inside it can together pay no
        more than the span has earned. The tightest span around this grant's window decides.
        """
        charge, period = self.charge, self.charge.period
        own = grants[grant].window(period)
        paid = [(grants[key].window(period), amount) for key, amount in self.drawn.items()]
        around = [own, *(window for window, _ in paid)]
        starts = {span.start for span in around if span.start <= own.start}
        ends = {span.end for span in around if span.end >= own.end}
        return min(
            minus(
                minus(charge.earned_by(end), charge.earned_by(start)),
                total(amount for span, amount in paid if start <= span.start and span.end <= end),
            )
            for start, end in [*product(starts, ends), (period.start, period.end)]
        )


class Wallet(Struct, frozen=True):
    """A customer's grants in one currency."""

    grants: tuple[CreditGrant, ...] = field(name="funds")
    allocations: tuple[Allocation, ...] = field(name="shares")
    # Whether a credit goes back to a sold grant that has been revoked, to be refunded from there at
    # the grant's own tax rate. Documents of format 0001 lack the field, and paid it out directly.
    returns_to_revoked: bool = False
    keeps_tax: bool = False  # as on its document's inputs


class Draw(Struct, frozen=True):
    grant: CreditGrant  # as the document leaves it
    charge: Charge
    amount: Decimal  # negative where it goes back


def pay(wallet: Wallet, charges: Sequence[Charge]) -> Wallet:
    """The wallet after a document.

    What goes back to a grant is offered again to the periods that it had run out on, so that the
    order in which usage was billed does not change what the customer pays.
    """
    grants = {grant.id: grant for grant in sorted(wallet.grants, key=_soonest_to_expire)}
    allocations = {allocation.charge.key: allocation for allocation in wallet.allocations}
    drawn_before = {key: allocation.drawn for key, allocation in allocations.items()}
    for charge in charges:
        earlier = allocations.get(charge.key) or Allocation(charge)
        allocations[charge.key] = _with_charge(wallet, grants, earlier, charge)
    for key, allocation in sorted(allocations.items()):  # the oldest period first
        allocations[key] = _draw_all(wallet, grants, allocation, drawn_before.get(key, {}))
    # A grant that was revoked stays so, whatever comes back to it.
    left = (
        replace(grant, revoked=total([grant.revoked, grant.balance])) if grant.revoked else grant
        for grant in grants.values()
    )
    return replace(wallet, grants=tuple(left), allocations=tuple(allocations.values()))


def _with_charge(
    wallet: Wallet, grants: dict[int, CreditGrant], allocation: Allocation, charge: Charge
) -> Allocation:
    """Bring in a period's new amount: give new grants their floors, and return any excess."""
    before = replace(allocation, charge=charge.undone())
    period = charge.period
    new = [
        grant for grant in grants.values() if grant.id not in before.floors and grant.covers(period)
    ]
    floors = {grant.id: before.room(grant.id, grants) for grant in new} | before.floors
    whole_floors = {grant.id: before.unpaid for grant in new if grant.window(period) != period}
    whole_floors |= before.whole_floors

    after = _give_back(wallet, grants, replace(allocation, charge=charge))
    # A credit may have given the customer back some of what they paid, and floors sink with it.
    floors |= {
        grant_id: max(ZERO, min(floors[grant_id], after.room(grant_id, grants)))
        for grant_id in grants
        if floors.get(grant_id)
    }
    whole_floors = {
        grant_id: max(ZERO, min(floor, after.unpaid)) for grant_id, floor in whole_floors.items()
    }
    return replace(after, floors=floors, whole_floors=whole_floors)


def _draw_all(
    wallet: Wallet,
    grants: dict[int, CreditGrant],
    allocation: Allocation,
    drawn_before: Mapping[int, Decimal],
) -> Allocation:
    """Have each grant in turn pay all that it can of a period."""
    for grant_id in grants:
        if grant_id not in allocation.floors or (grant := grants[grant_id]).balance <= 0:
            continue
        amount = min(
            grant.balance,
            minus(allocation.room(grant_id, grants), allocation.floors[grant_id]),
            minus(allocation.unpaid, allocation.whole_floors.get(grant_id, ZERO)),
        )
        if grant.revoked and wallet.returns_to_revoked:  # it pays for nothing new
            drawn = allocation.drawn.get(grant_id, ZERO)
            amount = min(amount, minus(drawn_before.get(grant_id, ZERO), drawn))
        if amount > 0:
            allocation = _draw(grants, allocation, grant_id, amount)
    return allocation


def _draw(
    grants: dict[int, CreditGrant], allocation: Allocation, grant_id: int, amount: Decimal
) -> Allocation:
    grants[grant_id] = replace(grants[grant_id], drawn=total([grants[grant_id].drawn, amount]))
    drawn = allocation.drawn | {grant_id: total([allocation.drawn.get(grant_id, ZERO), amount])}
    return replace(allocation, drawn={key: amount for key, amount in drawn.items() if amount})


def _give_back(
    wallet: Wallet, grants: dict[int, CreditGrant], allocation: Allocation
) -> Allocation:
    """A credit, and then whatever a grant has paid for usage that is no longer in its time."""
    paying = [
        grant.id
        for grant in reversed(grants.values())
        if grant.id in allocation.drawn
        and (wallet.returns_to_revoked or grant.free or not grant.revoked)
    ]
    credit = minus(allocation.charge.before, allocation.charge.after)
    for grant_id in paying:
        if (back := min(credit, allocation.drawn[grant_id])) > 0:
            allocation = _draw(grants, allocation, grant_id, minus(ZERO, back))
            credit = minus(credit, back)
    # The narrowest first: once it has given back its excess, a wider one may have none.
    period = allocation.charge.period
    for grant_id in sorted(paying, key=lambda grant_id: grants[grant_id].window(period).micros):
        excess = minus(ZERO, allocation.room(grant_id, grants))
        if (back := min(allocation.drawn.get(grant_id, ZERO), excess)) > 0:
            allocation = _draw(grants, allocation, grant_id, minus(ZERO, back))
    return allocation


def _soonest_to_expire(grant: CreditGrant) -> tuple[datetime, bool, int]:
    # Between equals the free one goes first, since what was paid for can be refunded.
    return grant.expires or FOREVER, not grant.free, grant.id


def draws(before: Wallet, after: Wallet) -> list[Draw]:
    """What moved. Where a fee is billed again at a new tax rate, so are its draws."""
    moved: dict[tuple[object, ...], list[Decimal]] = defaultdict(list)
    about = {}
    grants = {grant.id: grant for grant in after.grants}
    for wallet in (before, after):
        for allocation in wallet.allocations:
            for grant, amount in allocation.drawn.items():
                key = (
                    allocation.charge.key,
                    None if before.keeps_tax else allocation.charge.tax,
                    grant,
                )
                moved[key].append(amount if wallet is after else minus(ZERO, amount))
                about[key] = grants[grant], allocation.charge
    found = (Draw(*about[key], total(moved[key])) for key in about)
    return sorted(
        (draw for draw in found if draw.amount),
        key=lambda draw: (draw.charge.period_key, _soonest_to_expire(draw.grant), draw.charge.key),
    )


def at_stake(before: Wallet, after: Wallet, charges: Sequence[Charge]) -> Wallet:
    """As much of a wallet as a document needs, for its draws to be worked out again."""
    moved = draws(before, after)
    keys = {charge.key for charge in (*charges, *(draw.charge for draw in moved))}
    allocations = tuple(
        allocation for allocation in before.allocations if allocation.charge.key in keys
    )
    used = {draw.grant.id for draw in moved}.union(
        *(allocation.drawn for allocation in allocations)
    )
    grants = tuple(grant for grant in before.grants if grant.balance or grant.id in used)
    return replace(before, grants=grants, allocations=allocations)
