"""Keeps the grants of a customer's commitments as their terms say."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.account import Account, Customer
from meterbook.accounts.commitments.steps import Step, StepKey
from meterbook.core.decimals import ZERO, minus
from meterbook.core.money import percent_of
from meterbook.credits.grants import LOW_PERCENT, Grant, Holder
from meterbook.credits.wallet import Charge, CommitmentStep
from meterbook.credits.wallets import Wallets
from meterbook.invoicing import closed_periods
from meterbook.storage.schema import periods


def by_step(held: Sequence[Grant]) -> dict[StepKey, Grant]:
    return {
        StepKey(
            *(step.name, step.number, step.is_rollover, step.is_postpaid),
            *(grant.in_credits, grant.currency),
        ): grant
        for grant in held
        if (step := grant.step)
    }


def are_as_agreed(steps: Sequence[Step], held: Sequence[Grant]) -> bool:
    grants = by_step(held)
    return all(step.key in grants for step in steps) and not any(_revised(steps, grants))


def revisions(
    tx: Connection, wallets: Wallets, account: Account, steps: Sequence[Step], now: datetime
) -> dict[Holder, list[Grant]]:
    """The grants whose terms a document must change. A new one is added empty, and then changed."""
    customer = account.customer
    known = by_step(wallets.committed(customer.id))
    for step in steps:
        grant = known.get(step.key) or _empty(step, wallets.new_id(), customer, now)
        low = step.currency.round(percent_of(step.amount, LOW_PERCENT))
        if (grant := replace(grant, alert_below=low)) != known.get(step.key):
            wallets.put(grant)
    found = defaultdict(list)
    for grant in _revised(steps, by_step(wallets.committed(customer.id))):
        found[grant.holder].append(grant)
    for holder, revised in found.items():
        wallets.add_charges(holder, _billed(tx, holder, min(its.valid.start for its in revised)))
    return found


def _billed(tx: Connection, holder: Holder, since: datetime) -> Iterator[Charge]:
    customer, currency = holder
    for period in closed_periods.load(tx, periods.c.ends_at > since, customers=[customer]).values():
        if (terms := period.billed_terms).currency.code == currency:
            parts = Charge.parts(period.subscription_id, terms, period.as_billed, period.as_billed)
            yield from (replace(part, months=period.billed_months) for part in parts)


def _empty(step: Step, grant_id: int, customer: Customer, now: datetime) -> Grant:
    own = step.commitment
    nothing = ZERO if own.in_credits else step.currency.round(ZERO)
    return Grant(
        id=grant_id,
        customer=customer.id,
        currency=step.currency.code,
        step=CommitmentStep(own.name, step.number, own.is_postpaid, step.is_rollover),
        reason="it is part of a commitment",
        free=False,
        start=step.span.start,
        expires=step.span.end,
        whole_periods=False,
        scope=own.scope,
        cost=ZERO,
        amount=nothing,
        drawn=nothing,
        expired=nothing,
        revoked=nothing,
        alert_below=nothing,
        tax=None,
        added_at=now,
    )


def _revised(steps: Sequence[Step], held: Mapping[StepKey, Grant]) -> Iterator[Grant]:
    agreed = {step.key: step for step in steps}
    for key, grant in held.items():
        if step := agreed.get(key):
            into = None if key.is_rollover else agreed.get(key._replace(is_rollover=True))
            new = _as_agreed(
                grant, step, (held[into.key].id, into.amount) if into else (None, ZERO)
            )
        else:
            gone = CommitmentStep(key.name, key.number, key.is_postpaid, key.is_rollover)
            new = replace(grant, step=gone, amount=minus(grant.amount, grant.amount), cost=ZERO)
        if new != grant:
            yield new


def _as_agreed(grant: Grant, step: Step, rollover: tuple[int | None, Decimal]) -> Grant:
    own, ends_as_before = step.commitment, grant.expires == step.span.end
    terms = CommitmentStep(
        *(own.name, step.number, own.is_postpaid, step.is_rollover),
        None if step.is_rollover else own.overage,
        *rollover,
        is_settled=bool(grant.step and grant.step.is_settled and ends_as_before),
    )
    grant = replace(
        grant,
        step=terms,
        title=step.title,
        start=step.span.start,
        expires=step.span.end,
        scope=own.scope,
        priority=own.priority,
        free=own.price == 0,
        expired=grant.expired if ends_as_before else minus(grant.expired, grant.expired),
    )
    if step.is_rollover:
        return grant
    return replace(grant, amount=step.amount, cost=ZERO if own.is_postpaid else step.cost)
