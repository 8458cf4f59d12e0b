"""A customer's grants, the charges that they may pay, and what each has paid."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.credit_terms import USUAL_PRIORITY, CreditScope
from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.core.instants import EPOCH, FOREVER, to_micros
from meterbook.core.money import Currency
from meterbook.core.periods import Span
from meterbook.core.tax import Tax
from meterbook.rating.months import Billed, Earned, Months, ScopedUsage

# A period's start, its subscription, and the plan of a fee in advance or else "".
AllocationKey = tuple[datetime, int, str]

ALL_OF_IT = Decimal("Infinity")


class CategoryCharge(Struct, frozen=True):
    """The part of a charge that is in a tax category of its own."""

    tax: Tax
    before: Decimal
    after: Decimal


class Charge(Struct, frozen=True, omit_defaults=True):
    """What a period has been billed in all, before tax: until a document, and with it."""

    subscription_id: int
    period: Span
    label: str
    tax: Tax  # of all that is not in `categories`
    before: Decimal
    after: Decimal
    months: Months = {}  # `after`, by the month that earned it; none until the period has closed
    earned: Earned = {}  # of `after`
    plan: str | None = None  # if it is only this plan's fee in advance
    scoped: tuple[ScopedUsage, ...] = ()
    top_up: Decimal = ZERO  # to a minimum
    categories: dict[str, CategoryCharge] = {}

    @classmethod
    def of(cls, subscription_id: int, terms: Terms, before: Billed, after: Billed) -> "Charge":
        about = subscription_id, terms.period, terms.label, terms.tax
        return cls(
            *about,
            before.amount,
            after.amount,
            earned=after.earned,
            scoped=after.scoped,
            top_up=after.top_up,
            categories={
                name: CategoryCharge(
                    terms.tax_of(name),
                    *(side.categories.get(name, ZERO) for side in (before, after)),
                )
                for name in before.categories | after.categories
            },
        )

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
    def by_category(self) -> dict[str | None, CategoryCharge]:
        """All of it. None is the standard category."""
        own = self.categories.values()
        before, after = total(its.before for its in own), total(its.after for its in own)
        standard = CategoryCharge(self.tax, minus(self.before, before), minus(self.after, after))
        return dict([(None, standard), *self.categories.items()])

    def with_taxes(self, taxes: Mapping[str | None, Tax]) -> "Charge":
        """By category. One that is left out keeps its tax."""
        own = self.categories.items()
        categories = {name: replace(its, tax=taxes.get(name, its.tax)) for name, its in own}
        return replace(self, tax=taxes.get(None, self.tax), categories=categories)

    def following(self, earlier: "Charge") -> "Charge":
        """What does not rise keeps the tax that it was billed with, whatever the rate is now."""
        now, was = self.by_category, earlier.by_category
        kept = (name for name, its in now.items() if name in was and its.after <= its.before)
        return self.with_taxes({name: was[name].tax for name in kept})

    @property
    def period_key(self) -> tuple[datetime, int]:
        return self.period.start, self.subscription_id

    @property
    def key(self) -> AllocationKey:
        return *self.period_key, self.plan or ""

    @property
    def order(self) -> tuple[datetime, bool, AllocationKey]:
        """Charges are paid as they fall due: a period's usage, and then the next one's fee."""
        return self.period.start if self.plan else self.period.end, bool(self.plan), self.key


def earned_by(time: datetime, period: Span, amount: Decimal, earned: Earned) -> Fraction:
    """Between the instants that are known, an amount is earned evenly."""
    known = [(period.start, ZERO), *sorted(earned.items()), (period.end, amount)]
    for (start, low), (end, high) in pairwise(known):
        if time < end:
            part = Fraction(Span(start, max(start, time)).micros, Span(start, end).micros)
            return Fraction(low) + part * Fraction(minus(high, low))
    return Fraction(amount)


class BilledSoFar(Struct, frozen=True, omit_defaults=True):
    """How far a customer had been billed at some moment."""

    closed: dict[int, datetime] = {}  # by subscription: the end of its last closed period
    amounts: dict[str, Decimal] = {}  # of other charges, by their `name`

    def __hash__(self) -> int:
        return hash((*self.closed, *self.amounts))

    @staticmethod
    def name(charge: Charge) -> str:
        return f"{charge.subscription_id} {to_micros(charge.period.start)} {charge.plan or ''}"

    def of(self, charge: Charge) -> Decimal:
        """A closed period counts with all its usage, however late, as if that had been on time."""
        if charge.period.start < self.closed.get(charge.subscription_id, EPOCH):
            return ALL_OF_IT
        return self.amounts.get(self.name(charge), ZERO) if self.amounts else ZERO


class CommitmentStep(Struct, frozen=True, omit_defaults=True):
    """What sets a commitment's grant apart."""

    name: str
    number: int
    is_postpaid: bool = False  # it pays for nothing, and only counts what the customer does
    is_rollover: bool = False  # its amount is what another grant leaves
    overage: Decimal | None = None  # in percent of the usual price
    rolls_into: int | None = None  # the id of a rollover
    most_rolled: Decimal = ZERO
    # Once its periods have all closed, what is left of it is trued up, or rolls over.
    is_settled: bool = False


class CreditGrant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A grant, as documents know it. Its amounts are in credits, if its scope is."""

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
    # A plan's credit does. So do grants of format 0001, which lack the field.
    whole_periods: bool = True
    # It pays for what was billed after the one moment, and before the other.
    added_after: BilledSoFar = BilledSoFar()
    revoked_after: BilledSoFar | None = None
    scope: CreditScope | None = None  # None pays for fees too
    priority: int = USUAL_PRIORITY
    title: str | None = None  # what invoices call it, where it has a name of its own
    subscription_id: int | None = None  # whose plan brought it; it pays for no other
    cost: Decimal | None = None  # what it was sold for, where that is not its amount
    step: CommitmentStep | None = None
    rolled_over: Decimal = ZERO
    # While it waits for its own invoice to be paid, it pays for nothing billed after this moment.
    unpaid_after: BilledSoFar | None = None

    @property
    def awaits_payment(self) -> bool:
        return self.unpaid_after is not None

    @property
    def is_postpaid(self) -> bool:
        """If so, what has `expired` is the shortfall that has been trued up."""
        return bool(self.step and self.step.is_postpaid)

    @property
    def is_spend(self) -> bool:
        """Whether what it pays counts toward a postpaid commitment, as a top-up's does."""
        return not (self.free or self.step)

    @property
    def shown_title(self) -> str:
        return self.title or ("free credit" if self.free else "prepaid credit")

    @property
    def in_credits(self) -> bool:
        return bool(self.scope and self.scope.in_credits)

    def worth(self, part: Decimal, currency: Currency, after: Decimal = ZERO) -> Decimal:
        """What the customer paid for part of it. Parts that follow one another add up exactly."""
        if self.free or not self.amount:
            return ZERO
        if self.cost is None:
            return part
        price = Fraction(self.cost) / Fraction(self.amount)
        return minus(*(currency.round(price * Fraction(n)) for n in (total([after, part]), after)))

    def revoked_worth(self, currency: Currency) -> Decimal:
        return self.worth(self.revoked, currency, total([self.drawn, self.refunded]))

    def expired_worth(self, currency: Currency) -> Decimal:
        before = self.drawn, self.refunded, self.revoked, self.rolled_over
        return self.worth(self.expired, currency, total(before))

    def tidy(self, amount: Decimal) -> Decimal:
        return trimmed(amount) if self.in_credits else amount

    def in_words(self, amount: Decimal) -> str:
        return f"{self.tidy(amount):,f}" + " credits" * self.in_credits

    @property
    def balance(self) -> Decimal:
        gone = self.drawn, self.expired, self.revoked, self.refunded, self.rolled_over
        return self.tidy(minus(self.amount, total(gone)))

    @property
    def valid(self) -> Span:
        return Span(self.start or EPOCH, self.expires or FOREVER)

    @property
    def boundaries(self) -> tuple[datetime, ...]:
        """Where it starts and expires, if that can divide a period."""
        return () if self.whole_periods else tuple(filter(None, [self.start, self.expires]))

    @property
    def order(self) -> tuple[object, ...]:
        """In which grants pay. A free one goes before a sold one, which could be refunded."""
        scope = self.scope or CreditScope()
        limits = scope.children, scope.where, scope.meters, self.in_credits, self.scope
        wide = [not limit for limit in limits]
        is_new = not (self.step and self.step.is_rollover)
        ends = self.expires or FOREVER
        return self.is_postpaid, self.priority, ends, is_new, wide, not self.free, self.id

    def window(self, period: Span) -> Span:
        """The part of a period that it pays for, which may be empty."""
        if self.whole_periods:
            return period if self.valid.holds(period.start) else Span(period.start, period.start)
        return Span(*(min(max(end, period.start), period.end) for end in astuple(self.valid)))

    def covers(self, period: Span) -> bool:
        return self.valid.holds(period.start) if self.whole_periods else self.valid.overlaps(period)

    def floor(self, charge: Charge) -> Decimal:
        """So much of the charge had been billed before the grant was added."""
        return self.added_after.of(charge)

    def ceiling(self, charge: Charge) -> Decimal:
        """So much had been billed before it was revoked, or was found to be unpaid."""
        if self.revoked_after is None and self.unpaid_after is None:
            return ALL_OF_IT
        return min(its.of(charge) for its in (self.revoked_after, self.unpaid_after) if its)

    def may_pay(self, charge: Charge) -> bool:
        return (
            self.covers(charge.period)
            and self.subscription_id in (None, charge.subscription_id)
            and not (self.scope and charge.plan)
            and self.floor(charge) < self.ceiling(charge)
        )


class Allocation(Struct, frozen=True, omit_defaults=True):
    """The part that grants have had in paying a charge. The tables are by grant."""

    charge: Charge  # the latest
    drawn: dict[int, Decimal] = {}
    paid: dict[int, Decimal] = {}  # the money that came off the charge, where that is not `drawn`
    overage: dict[int, Decimal] = {}  # what usage beyond a commitment costs above its usual price
    floors: dict[int, Decimal] = {}  # only in format 0001: what was unpaid when each was added
    # The parts of `paid_by` and of `overage` that are in tax categories of their own.
    paid_categories: dict[int, dict[str, Decimal]] = {}
    overage_categories: dict[int, dict[str, Decimal]] = {}
    # What void invoices billed of the charge, which no grant pays. The standard category is "".
    voided: dict[str, Decimal] = {}
    # What the whole charge stood at before and after each of those invoices.
    voided_between: tuple[tuple[Decimal, Decimal], ...] = ()
    # The part of `voided` that was no spend of the customer's, since grants such as free ones paid.
    voided_not_spent: Decimal = ZERO
    # What credit notes have given back of the part that the customer was billed. No grant pays it.
    credited: Decimal = ZERO
    offset: Decimal = ZERO  # of a fee: what was credited, and then offset as the fee fell

    def paid_by(self, grant: int) -> Decimal:
        return self.paid.get(grant, self.drawn.get(grant, ZERO))

    @property
    def left_to_customer(self) -> Decimal:
        """What they have been billed of the charge, less what has been voided or credited."""
        others = (*map(self.paid_by, self.drawn), *self.voided.values(), self.credited)
        return max(ZERO, minus(self.charge.after, total(others)))

    def before_draws(self, charge: Charge) -> "Allocation":
        """For the charge as it now is, with only what voids and credit notes have done to it.

        Usage that comes back after it was taken away is new. A fee that comes back is not.
        """
        voided, between, not_spent = self.voided, self.voided_between, self.voided_not_spent
        if voided and not charge.plan:
            billed = {name or "": its.after for name, its in charge.by_category.items()}
            voided = {name: min(amount, billed.get(name, ZERO)) for name, amount in voided.items()}
            between = tuple((low, min(high, charge.after)) for low, high in between)
            not_spent = max(ZERO, min(not_spent, total(voided.values())))
        # A fall comes off what the customer is left with, then off the credit, then off grants.
        fall = minus(self.charge.after, charge.after)
        offset = min(self.credited, max(ZERO, minus(fall, self.left_to_customer)))
        if fall < 0:
            offset = max(fall, minus(ZERO, self.offset))
        return Allocation(
            charge,
            voided=voided,
            voided_between=between,
            voided_not_spent=not_spent,
            credited=minus(self.credited, offset),
            offset=total([self.offset, offset]) if charge.plan else ZERO,
        )


class Wallet(Struct, frozen=True, omit_defaults=True):
    """As much of a customer's grants and allocations, in one currency, as a document needs."""

    grants: tuple[CreditGrant, ...] = field(name="funds")
    allocations: tuple[Allocation, ...] = field(name="shares")
    # Whether its allocations are all drawn again. Documents of format 0001 lack the field.
    redraws: bool = False
    revised: tuple[CreditGrant, ...] = ()  # those of `grants` whose terms the document changes
