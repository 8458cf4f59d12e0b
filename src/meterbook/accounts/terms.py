"""From a subscription and a catalog to the terms of each period."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from itertools import islice, pairwise
from typing import get_args
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import astuple, replace

from meterbook.accounts import overrides
from meterbook.accounts.account import Account, Customer, Membership, Pooled, Subscription
from meterbook.accounts.overrides import Override
from meterbook.catalog.credit_terms import ANY_CHILD, CreditScope
from meterbook.catalog.model import Catalog, Meter, Plan, Policy, Replacement
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.core.decimals import ZERO
from meterbook.core.instants import in_zone
from meterbook.core.money import Currency
from meterbook.core.periods import Calendar, Span, usual_length
from meterbook.core.tax import Tax

# More than three years of hours, which is as far back as a `bill_from` may go unconfirmed.
MOST_OPEN_PERIODS = 30_000


class Slice(Struct, frozen=True, omit_defaults=True):
    span: Span
    plan: Plan
    discount: Decimal | None = None  # where it is not the one that the period began with
    overrides: tuple[Override, ...] = ()


class Level(Struct, frozen=True, array_like=True):
    """A level of one series, such as a number of seats, from when it was reached."""

    meter: str
    dimensions: tuple[str | None, ...]
    since: datetime
    value: Decimal


class Terms(Struct, frozen=True, omit_defaults=True):
    """All that is needed to rate one period. A close freezes it."""

    customer: str
    period: Span
    whole_period: Span  # longer than `period` where the subscription starts or ends inside it
    label: str
    timezone: str
    slices: tuple[Slice, ...]
    meters: dict[str, Meter]
    discount: Decimal | None
    tax: Tax  # of the standard category. It is set only where a document is drafted.
    # Set on the part of a period that has passed: its last plan's allowance is for the rest too.
    goes_on: bool = False
    # Whether each plan's fee in advance is a charge of its own. In format 0001 a period was one.
    fees_apart: bool = False
    # When rate cards change a price inside a slice. A card may do so on most days of a month, and
    # slices there would cut every line of the invoice, and not only those of that price.
    price_changes: tuple[datetime, ...] = ()
    levels: tuple[Level, ...] = ()  # in what is billed in advance: the seats, as far as is known
    # Those of the grants that could pay for it when it closed. Its usage is divided by them.
    grant_scopes: tuple[CreditScope, ...] = ()
    # For each rollover of its plans' credit: the end of the last period that it lasts for.
    credit_ends: tuple[tuple[int, datetime], ...] = ()
    children: tuple[Membership, ...] = ()  # whose usage it bills beside the customer's own
    unpooled: tuple[Pooled, ...] = ()  # what each of them has for themselves
    category_taxes: dict[str, Tax] = {}  # of its other tax categories

    def tax_of(self, category: str | None) -> Tax:
        return self.category_taxes.get(category or "", self.tax)

    @property
    def prices_include_tax(self) -> bool:
        return self.slices[-1].plan.prices_include_tax

    @property
    def customers(self) -> list[str]:
        """All whose events it bills."""
        return [self.customer, *dict.fromkeys(membership.child for membership in self.children)]

    def bills(self, customer: str, time: datetime) -> bool:
        if customer == self.customer:
            return self.period.holds(time)
        return any(its.child == customer and its.span.holds(time) for its in self.children)

    @property
    def scopes(self) -> tuple[CreditScope, ...]:
        own = [part.plan.credit.scope for part in self.slices if part.plan.credit]
        if "credit" in self.unpooled:
            children = self.customers[1:]
            own += [replace(scope, children=(child,)) for scope in own for child in children]
            own.append(ANY_CHILD)
        return tuple(dict.fromkeys([*own, *self.grant_scopes]))

    @property
    def steps(self) -> list[tuple[int, Span]]:
        """The slices, cut at `price_changes`, each with its slice's place. Usage is by step."""
        if not self.price_changes:
            return [(place, part.span) for place, part in enumerate(self.slices)]
        steps = []
        for place, part in enumerate(self.slices):
            start, end, changes = part.span.start, part.span.end, self.price_changes
            inside = changes[bisect_right(changes, start) : bisect_left(changes, end)]
            steps += [(place, Span(*ends)) for ends in pairwise([start, *inside, end])]
        return steps

    @property
    def rate_cards(self) -> list[RateCard]:
        return [card for part in self.slices for card in part.plan.rate_cards]

    def discount_of(self, part: Slice) -> Decimal:
        return (self.discount or ZERO) if part.discount is None else part.discount

    def inside(self, times: Iterable[datetime]) -> tuple[datetime, ...]:
        """Those that would cut the period, in order."""
        return tuple(
            sorted({instant for instant in times if self.period.start < instant < self.period.end})
        )

    def share_of(self, part: Slice) -> Fraction:
        """Its length, over the whole period's."""
        return Fraction(part.span.micros, self.whole_period.micros)

    def weight_of(self, part: Slice) -> Fraction:
        """Its length, over the time that the subscription ran in the period."""
        return Fraction(part.span.micros, self.period.micros)

    @property
    def policy(self) -> Policy:
        return self.slices[-1].plan.policy

    @property
    def review_floor(self) -> Decimal:
        return self.slices[-1].plan.review_floor

    @property
    def closes_at(self) -> datetime:
        """The watermark at which the period closes."""
        return self.period.end + self.policy.grace

    @property
    def currency(self) -> Currency:
        return self.slices[-1].plan.currency

    @property
    def carries_over(self) -> bool:
        return any(meter.carries_over for meter in self.meters.values())


def currency_of(catalog: Catalog, subscription: Subscription) -> Currency:
    return (subscription.progress or catalog.plans[subscription.plan]).currency


def calendar_of(catalog: Catalog, customer: Customer, subscription: Subscription) -> Calendar:
    anchor = subscription.default_start or subscription.start
    if fixed := subscription.progress:
        return Calendar(fixed.interval, subscription.align, anchor, ZoneInfo(fixed.timezone))
    interval = catalog.plans[subscription.plan].interval
    return Calendar(interval, subscription.align, anchor, customer.zone)


def open_periods(
    catalog: Catalog, customer: Customer, subscription: Subscription, before: datetime
) -> Iterator[Terms]:
    """The periods with no invoice yet that begin before `before`, in order."""
    calendar = calendar_of(catalog, customer, subscription)
    start, end = subscription.open_span.start, subscription.open_span.end
    while start < min(end, before):
        whole = calendar.period_at(start)
        period = Span(start, min(whole.end, end))
        slices = slices_of(catalog, customer, subscription, period)
        yield Terms(
            customer=customer.id,
            period=period,
            whole_period=whole,
            label=calendar.label(period),
            timezone=customer.timezone,
            slices=slices,
            meters=meters_of(catalog, slices),
            discount=subscription.discount_at(period.start),
            tax=None,
            fees_apart=any(part.plan.bills_ahead for part in slices),
            price_changes=price_changes_in(slices, customer.zone),
            credit_ends=credit_ends(calendar, slices),
            children=(children := customer.children_in(period)),
            unpooled=unpooled_of(customer) if children else (),
        )
        start = period.end


def unpooled_of(customer: Customer) -> tuple[Pooled, ...]:
    return tuple(what for what in get_args(Pooled) if what not in customer.pooled)


def credit_ends(calendar: Calendar, slices: Sequence[Slice]) -> tuple[tuple[int, datetime], ...]:
    rollovers = {part.plan.credit.rollover for part in slices if part.plan.credit}
    return tuple((n, calendar.period_at(slices[0].span.start, n).end) for n in sorted(rollovers))


def has_backlog(
    catalog: Catalog, customer: Customer, subscription: Subscription, before: datetime
) -> bool:
    """Whether more periods are open by then than any work will go through."""
    span = subscription.open_span
    if (length := min(span.end, before) - span.start) < MOST_OPEN_PERIODS * usual_length("hour"):
        return False
    return length > MOST_OPEN_PERIODS * usual_length(
        calendar_of(catalog, customer, subscription).interval
    )


def reported_periods(
    catalog: Catalog, customer: Customer, subscription: Subscription, before: datetime
) -> Iterator[Terms]:
    """The open periods for a report on many customers. Of a backlog, it gives only the first."""
    most = 1 if has_backlog(catalog, customer, subscription, before) else None
    return islice(open_periods(catalog, customer, subscription, before), most)


def meters_of(catalog: Catalog, slices: Iterable[Slice]) -> dict[str, Meter]:
    priced = {name: catalog.meters[name] for part in slices for name in part.plan.meters}
    volumes = (meter.volume for meter in priced.values())
    return priced | {name: catalog.meters[name] for name in volumes if name}


def price_changes_in(slices: Iterable[Slice], zone: ZoneInfo) -> tuple[datetime, ...]:
    return tuple(at for part in slices for at in _card_changes(part, part.plan.meters, zone))


def _card_changes(part: Slice, meters: Collection[str], zone: ZoneInfo) -> list[datetime]:
    priced = (
        (card, meter) for card in part.plan.rate_cards for meter in card.per if meter in meters
    )
    return sorted(
        {at for card, meter in priced for at in card.table.changes(meter, part.span, zone)}
    )


def slices_of(
    catalog: Catalog, customer: Customer, subscription: Subscription, span: Span
) -> tuple[Slice, ...]:
    """The span, cut wherever the plan, the discount or an override changes."""
    zone = customer.zone
    chosen = chosen_plans(subscription, span)
    edges = {span.start, *(change.at for change in subscription.changes)}
    edges.update(end for override in subscription.overrides for end in astuple(override.span))
    for _, name in chosen:
        edges.update(in_zone(replacement.at, zone) for replacement in _successors(catalog, name))
    slices: list[Slice] = []
    for start, end in pairwise([*sorted(filter(span.holds, edges)), span.end]):
        name = next(name for at, name in reversed(chosen) if at <= start)
        begun = [
            replacement
            for replacement in _successors(catalog, name)
            if in_zone(replacement.at, zone) <= start
        ]
        if begun:
            name = max(begun, key=lambda replacement: in_zone(replacement.at, zone)).new
        first, now = (subscription.discount_at(at) or ZERO for at in (span.start, start))
        discount = None if now == first else now
        plan = catalog.plans[name]
        if plan.credit_rate and (agreed := subscription.credit_rate_at(start)):
            plan = replace(plan, credit_rate=agreed)
        own = plan, discount, overrides.in_force(subscription.overrides, start)
        if slices and astuple(slices[-1])[1:] == own:
            start = slices.pop().span.start
        slices.append(Slice(Span(start, end), *own))
    return tuple(piece for part in slices for piece in _cut_for_levels(catalog, part, zone))


def _cut_for_levels(catalog: Catalog, part: Slice, zone: ZoneInfo) -> list[Slice]:
    """A peak or a unique count cannot be priced step by step, so its new price needs a slice."""
    if not part.plan.rate_cards:
        return [part]
    whole = [name for name in part.plan.meters if not catalog.meters[name].aggregator.is_additive]
    edges = [part.span.start, *_card_changes(part, whole, zone), part.span.end]
    return [replace(part, span=Span(*ends)) for ends in pairwise(edges)]


def chosen_plans(subscription: Subscription, span: Span) -> list[tuple[datetime, str]]:
    """The plans that the subscription names during the span, each with when it takes over."""
    changes = (change for change in subscription.changes if span.start < change.at < span.end)
    later = [(change.at, change.plan) for change in changes if change.plan]
    return [(span.start, subscription.plan_at(span.start)), *later]


def _successors(catalog: Catalog, plan: str) -> Iterator[Replacement]:
    for replacement in catalog.replacements:
        if replacement.old == plan:
            yield replacement
            yield from _successors(catalog, replacement.new)


def elapsed_terms(
    catalog: Catalog, account: Account, subscription: Subscription, now: datetime
) -> list[Terms]:
    so_far = replace(subscription, end=min(subscription.span.end, now))
    return [
        replace(terms, goes_on=terms.period.end == now <= subscription.span.end)
        for terms in reported_periods(catalog, account.customer, so_far, now)
    ]
