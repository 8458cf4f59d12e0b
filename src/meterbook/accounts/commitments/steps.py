"""From commitments to their steps, each of which becomes a grant, and to their instalments."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from typing import NamedTuple
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account
from meterbook.accounts.commitments.model import Commitment, Instalment
from meterbook.accounts.commitments.reading import USUAL_NAME
from meterbook.accounts.terms import currency_of
from meterbook.catalog.model import Catalog
from meterbook.core.decimals import ZERO, total, trimmed
from meterbook.core.money import Currency, percent_of
from meterbook.core.periods import Calendar, Interval, Span, describe

_INTERVALS: dict[str, Interval] = {"monthly": "month", "quarterly": "quarter", "yearly": "year"}


class StepKey(NamedTuple):
    """A step keeps its grant for as long as this stays the same."""

    name: str
    number: int
    is_rollover: bool
    is_postpaid: bool
    in_credits: bool
    currency: str


class Step(Struct, frozen=True):
    """What may be drawn in one span of time; or what an earlier step leaves for that span."""

    commitment: Commitment
    number: int  # from 0
    currency: Currency
    span: Span
    amount: Decimal  # of a rollover, the most that it may be
    cost: Decimal  # its part of the commitment's price
    title: str
    is_rollover: bool = False

    @property
    def key(self) -> StepKey:
        own = self.commitment
        kind = self.is_rollover, own.is_postpaid, own.in_credits
        return StepKey(own.name, self.number, *kind, self.currency.code)


def possible_currencies(
    catalog: Catalog, account: Account, commitment: Commitment
) -> set[Currency]:
    if commitment.currency:
        return {Currency.of(commitment.currency)}
    held = [own for own in account.subscriptions if own.progress or own.plan in catalog.plans]
    running = [own for own in held if own.span.overlaps(commitment.span)]
    if held:
        return {currency_of(catalog, own) for own in running or held}
    if default := catalog.default_subscription:
        return {catalog.plans[default.plan].currency}
    return {plan.currency for plan in catalog.plans.values()}


def spans_of(span: Span, interval: Interval | None, zone: ZoneInfo) -> list[Span]:
    """Whole intervals, counted from the start, so the last may run past the end."""
    if interval is None:
        return [span]
    calendar = Calendar(interval, "start", span.start, zone)
    spans = [calendar.period_at(span.start)]
    while spans[-1].end < span.end:
        spans.append(calendar.period_at(spans[-1].end))
    return spans


def steps_of(catalog: Catalog, account: Account) -> list[Step]:
    """Of all its commitments, which must have passed their checks; and then the rollovers."""
    steps = [
        step
        for commitment in account.customer.commitments
        for currency in islice(possible_currencies(catalog, account, commitment), 1)
        for step in own_steps(commitment, currency, account.customer.zone)
    ]
    rolling = [step for step in steps if step.commitment.rollover]
    return steps + [rollover for step in rolling for rollover in _rollover(step, steps)]


def own_steps(commitment: Commitment, currency: Currency, zone: ZoneInfo) -> list[Step]:
    spans = spans_of(commitment.span, commitment.per, zone)
    listed = commitment.amounts * (len(spans) // len(commitment.amounts))
    amounts = dict(enumerate(listed if commitment.in_credits else map(currency.round, listed)))
    costs = amounts if commitment.price is None else currency.allocate(commitment.price, amounts)
    return [
        Step(
            *(commitment, number, currency, span, amounts[number], costs[number]),
            title=title_of(commitment) + f" for {describe(span, zone)}" * (len(spans) > 1),
        )
        for number, span in enumerate(spans)
    ]


def title_of(commitment: Commitment) -> str:
    kind = "the free credit" if commitment.price == 0 else "the commitment"
    return kind if commitment.name == USUAL_NAME else f"{kind} {commitment.name}"


def _rollover(step: Step, steps: Sequence[Step]) -> Iterator[Step]:
    """Into its commitment's next step, or else into its renewal."""
    own, currency = step.commitment, step.currency
    following = [
        later
        for later in steps
        if (later.span.start, later.currency) == (step.span.end, currency)
        and (later.commitment is own or (not later.number and _may_renew(later.commitment, own)))
    ]

    def likeness(later: Step) -> tuple[object, ...]:
        return later.commitment is own, later.commitment.scope == own.scope, later.span.end

    most = percent_of(step.amount, own.rollover or ZERO)
    for later in sorted(following, key=likeness)[-1:]:
        yield replace(
            step,
            span=later.span,
            amount=trimmed(most) if own.in_credits else currency.round(most),
            cost=ZERO,
            title=f"the rollover of {step.title}",
            is_rollover=True,
        )


def _may_renew(new: Commitment, old: Commitment) -> bool:
    """Free credit renews nothing, and nor does a commitment that is for other children."""
    theirs, ours = ({*its.scope.children} if its.scope else set() for its in (new, old))
    return new.price != 0 and (not theirs or bool(theirs & ours))


def instalments_of(commitment: Commitment, currency: Currency, zone: ZoneInfo) -> list[Instalment]:
    """Each step's cost is spread evenly over its months, and invoiced ahead of them."""
    if commitment.is_postpaid:
        return []
    due: dict[datetime, list[Decimal]] = defaultdict(list)
    for listed in commitment.instalments:
        due[listed.at].append(listed.amount)
    months = spans_of(commitment.span, "month", zone)
    invoiced = spans_of(commitment.span, _INTERVALS.get(commitment.invoice), zone)
    for step in () if due else own_steps(commitment, currency, zone):
        lengths: dict[datetime, Fraction] = defaultdict(Fraction)
        for month in filter(step.span.overlaps, months):
            at = next(span.start for span in invoiced if span.holds(month.start))
            used = Span(month.start, min(month.end, commitment.end))
            lengths[at] += Fraction(used.micros, month.micros)
        for at, amount in currency.allocate(step.cost, lengths).items():
            due[at].append(amount)
    return [Instalment(at, currency.total(parts)) for at, parts in due.items() if total(parts)]
