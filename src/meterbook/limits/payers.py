"""A payer's open periods and credit, kept in memory so that a new event costs little to price."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account, Customer, Subscription
from meterbook.accounts.terms import Slice, Terms, slices_of
from meterbook.catalog.credit_terms import CreditScope
from meterbook.catalog.limits import Limits
from meterbook.catalog.model import Catalog
from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.core.money import percent_of
from meterbook.core.periods import Span
from meterbook.credits.grants import Grant, holder_of
from meterbook.credits.projection import OpenPeriod, UnbilledPeriod, project
from meterbook.credits.wallet import Allocation
from meterbook.credits.wallets import Wallets
from meterbook.invoicing.documents.one_offs import OneOff
from meterbook.limits.standing import Cap, Credit, OwnLimits, Standing
from meterbook.metering.live import RunningUsage
from meterbook.rating.lines import top_up_in
from meterbook.rating.period import Rating, rate
from meterbook.rating.shares import amounts_by_child
from meterbook.rating.usage import Usage

_LOOK_AHEAD = timedelta(days=1)


class Active(Struct, frozen=True):
    """A subscription that is running, with the plan that it has now."""

    subscription: Subscription
    part: Slice  # from now until that may change
    limits: Limits


class RunningPeriod(Struct, frozen=True, dict=True):
    """An open period. After more usage, a new one takes its place."""

    open: OpenPeriod
    running: RunningUsage

    @property
    def terms(self) -> Terms:
        return self.open.terms

    @cached_property
    def finer(self) -> Usage:
        return self.running.usage

    @cached_property
    def usage(self) -> Usage:
        """Also of the meters that have only a quota."""
        places = self.running.query.places
        if len(set(places)) == len(places):
            return self.finer
        return {name: its.regrouped(places) for name, its in self.finer.items()}

    @cached_property
    def rating(self) -> Rating:
        return rate(self.terms, self._priced(self.usage))

    def _priced(self, usage: Usage) -> Usage:
        return {name: usage[name] for name in self.terms.meters}

    def unbilled(self, is_current: bool) -> UnbilledPeriod:
        """While a period runs, a top-up to its minimum is room for usage, and so draws nothing."""
        period, rating, usage = self.open, self.rating, self._priced(self.usage)
        if is_current and top_up_in(rating.lines):
            slices = (replace(s, plan=replace(s.plan, minimum=None)) for s in self.terms.slices)
            period = replace(period, terms=replace(self.terms, slices=tuple(slices)))
            rating = rate(period.terms, usage)
        finer, boundaries = self._priced(self.finer), self.running.query.boundaries
        return UnbilledPeriod.of(period, usage, finer, rating, boundaries)

    @property
    def problem(self) -> str | None:
        """Why some of its usage cannot be priced."""
        whose = f"usage of {self.terms.customer} in {self.terms.label}"
        for name in self.rating.unpriced:
            return f"some {whose} has no price for {name}"
        unread = (name for name, its in self.usage.items() if its.unreadable)
        return next((f"some {whose} cannot be read by the meter {name}" for name in unread), None)


class Payer(Struct, frozen=True, dict=True):
    """A customer with their children. One with nothing to watch has no periods."""

    account: Account  # with its default subscription
    children: Mapping[str, Customer]  # the present ones
    active: Sequence[Active]
    now: datetime
    periods: Sequence[RunningPeriod] = ()
    wallets: Wallets | None = None  # as the documents have left them, if credit matters
    late: Sequence[UnbilledPeriod] = ()
    interims: Sequence[OneOff] = ()  # what their periods' invoices are to take off

    @classmethod
    def of(
        cls, catalog: Catalog, account: Account, children: Mapping[str, Customer], now: datetime
    ) -> "Payer":
        active = []
        for own in (own for own in account.subscriptions if own.span.holds(now)):
            if own.plan_at(now) in catalog.plans:
                ahead = Span(now, min(own.span.end, now + _LOOK_AHEAD))
                part = slices_of(catalog, account.customer, own, ahead)[0]
                active.append(Active(own, part, catalog.limits.get(part.plan.name, Limits())))
        return cls(account, children, active, now)

    @property
    def customer(self) -> Customer:
        return self.account.customer

    @property
    def every_limit(self) -> list[Limits]:
        own = (customer.limits for customer in (self.customer, *self.children.values()))
        return [*own, *(its.limits for its in self.active)]

    @property
    def is_limited(self) -> bool:
        return any(its.can_refuse for its in self.every_limit)

    @property
    def is_watched(self) -> bool:
        return any(its.is_watched for its in (self.customer, *self.children.values())) or any(
            its.limits.can_refuse or its.limits.invoice_threshold for its in self.active
        )

    @property
    def needs_credit(self) -> bool:
        return bool(self.customer.top_up or self.customer.commitments) or any(
            its.prepaid_only or its.invoice_threshold for its in self.every_limit
        )

    @property
    def changes_at(self) -> datetime:
        """When the passing of time alone may change where they stand."""
        times = [self.now + _LOOK_AHEAD, *(its.part.span.end for its in self.active)]
        times += (own.open_span.start for own in self.account.subscriptions)
        times += (at for its in self.customer.children for at in (its.span.start, its.span.end))
        for period in self.periods:
            times += (period.terms.period.end, *period.open.boundaries)
        return min(at for at in times if at > self.now)

    @cached_property
    def current(self) -> list[tuple[Active, RunningPeriod]]:
        return [
            (active, period)
            for active in self.active
            for period in self.periods
            if period.open.subscription_id == active.subscription.key
            and period.terms.period.holds(self.now)
        ]

    @cached_property
    def _projected(self) -> Wallets | None:
        if self.wallets is None:
            return None
        unbilled = [its.unbilled(its.terms.period.holds(self.now)) for its in self.periods]
        wallets = self.wallets.of({holder_of(its.terms) for its in (*self.late, *unbilled)})
        project(wallets, [*self.late, *unbilled], self.now)
        return wallets

    def grants_for(self, period: RunningPeriod) -> list[Grant]:
        """As the usage so far would leave them."""
        held = self._projected.grants[holder_of(period.terms)] if self._projected else {}
        return list(held.values())

    def _allocations(self, period: RunningPeriod) -> Iterator[Allocation]:
        key = period.terms.period.start, period.open.subscription_id
        known = self._projected.allocations_of(holder_of(period.terms)) if self._projected else ()
        return (allocation for allocation in known if allocation.charge.period_key == key)

    def spend(self, period: RunningPeriod) -> Decimal:
        """Before credit and tax, and without a top-up to a minimum."""
        overage = (amount for its in self._allocations(period) for amount in its.overage.values())
        return total(overage, minus(period.rating.amount, top_up_in(period.rating.lines)))

    def unpaid(self, period: RunningPeriod) -> Decimal:
        """The spend that neither a grant nor a fee in advance has covered."""
        in_arrears = [its for its in self._allocations(period) if not its.charge.plan]
        paid = total(its.paid_by(grant) for its in in_arrears for grant in its.drawn)
        ahead = period.unbilled(True).after.fees.values() if period.terms.fees_apart else ()
        return minus(self.spend(period), total((its.amount for its in ahead), paid))

    @cached_property
    def standing(self) -> Standing:
        name, plans = self.customer.id, [its.limits for its in self.active]
        features = (*self.customer.features, *(name for its in plans for name in its.features))
        caps, prepaid = [*self._caps(self.customer)], self._prepaid()
        unmeasured = len(self.current) < len(self.active)
        is_limited = any(its.can_refuse for its in (self.customer.limits, *plans))
        can_refuse = bool(caps or prepaid) or (is_limited and unmeasured)
        limits = {name: OwnLimits(features, can_refuse, caps, prepaid)}
        priced = {m: its.part.plan.currency for its in self.active for m in its.part.plan.meters}
        for child in (child for child in self.children.values() if child.limits != Limits()):
            own = [*self._caps(child)], tuple(priced) if child.prepaid_only else ()
            limits[child.id] = OwnLimits(child.features, child.limits.can_refuse, *own)
        relevant = self.periods if self.wallets else [period for _, period in self.current]
        unpriced = next(filter(None, (period.problem for period in relevant)), None)
        if unmeasured:
            unpriced = f"{name} has no open period now, so their spend is not known"
        levels = {
            m for its in self.periods for m, own in its.terms.meters.items() if own.carries_over
        }
        usual = tuple(meter for meter in priced if meter not in levels) or tuple(priced)
        credit = [*self._credit()]
        alike: dict[object, int] = {}
        kinds = {
            meter: alike.setdefault(
                (currency, *(meter in its.meters for its in credit)), len(alike)
            )
            for meter, currency in priced.items()
        }
        return Standing(name, bool(self.active), limits, priced, usual, credit, unpriced, kinds)

    def _prepaid(self) -> tuple[str, ...]:
        own = self.customer.prepaid_only
        plans = (
            a.part.plan for a in self.active if (a.limits.prepaid_only if own is None else own)
        )
        return tuple(meter for plan in plans for meter in plan.meters)

    def _caps(self, customer: Customer) -> Iterator[Cap]:
        """A customer's own limit is on all their subscriptions, in place of their plans'."""
        child = None if customer is self.customer else customer.id
        spent: dict[str, Cap] = {}
        quotas: dict[str, Cap] = {}
        for active, period in self.current:
            plans, terms = Limits() if child else active.limits, period.terms
            spend, meters = self.spend(period), active.part.plan.meters
            if child:
                spend = amounts_by_child(period.rating.lines).get(child, ZERO)
            if customer.spend_limit is not None:
                cap = Cap(customer.spend_limit, ZERO, terms.period, terms.currency, ())
                cap = spent.get(terms.currency.code, cap)
                whole = replace(cap, used=total([cap.used, spend]), meters=(*cap.meters, *meters))
                spent[terms.currency.code] = whole
            elif plans.spend_limit is not None:
                yield Cap(plans.spend_limit, spend, terms.period, terms.currency, meters)
            for meter, most in (plans.quotas | customer.quotas).items():
                if meter not in quotas or meter in meters:  # the plan that prices it says when
                    used = _quantity(period, meter, child)
                    quotas[meter] = Cap(most, used, terms.period, None, (meter,))
        yield from (*spent.values(), *quotas.values())

    def _credit(self) -> Iterator[Credit]:
        """A grant that several subscriptions may use is listed once for each, by their meters."""
        for active, period in self.current:
            plan, terms = active.part.plan, period.terms
            for grant in self.grants_for(period):
                if (
                    grant.balance <= 0
                    or grant.is_postpaid
                    or not grant.window(terms.period).holds(self.now)
                    or grant.subscription_id not in (None, period.open.subscription_id)
                ):
                    continue
                scope, amount = grant.scope or CreditScope(), grant.balance
                if scope.in_credits:
                    full = Fraction(amount) * Fraction(plan.credit_rate or ZERO)
                    off = percent_of(Decimal(1), terms.discount_of(terms.slices[-1]))
                    amount = trimmed(full * (1 - off))
                anywhere = replace(scope, where={})
                meters = tuple(
                    meter
                    for meter in plan.meters
                    if anywhere.takes(meter, {}, bool(plan.credit_rate_of(meter)))
                )
                is_pooled = "credit" in self.customer.pooled or bool(grant.step)
                yield Credit(amount, meters, scope.where, scope.children, is_pooled)


def _quantity(period: RunningPeriod, meter: str, child: str | None) -> Decimal:
    usage = period.usage[meter]
    cells = usage.by_child(usage.tallies).get(child, []) if child else list(usage.tallies)
    return usage.quantity(cells, period.terms.whole_period.micros)
