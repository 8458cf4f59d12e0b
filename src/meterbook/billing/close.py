"""A close run: plan at one cut, then commit briefly."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import compress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.billing import (
    advances,
    closed,
    expiry,
    grants,
    invoices,
    planning,
    releases,
    reviews,
)
from meterbook.billing.blocks import Blocked
from meterbook.billing.closed import ClosedPeriod
from meterbook.billing.documents import Draft, Invoice
from meterbook.billing.finishing import Finishing
from meterbook.billing.horizon import RESUME, Horizon, Request, are_restored
from meterbook.billing.planning import AccountPlan
from meterbook.billing.reviews import Review
from meterbook.billing.snapshot import Overtaken, Snapshot, until_not_overtaken
from meterbook.catalog import store
from meterbook.catalog.account import Account
from meterbook.instants import rfc3339
from meterbook.log.chain import Log

_LONGEST_PERIOD = timedelta(days=367)
# The accounts in one transaction: in all, and of those that change.
_PART, _CHANGES_IN_A_PART = 1_000, 25


class Closing(Struct):
    issued: list[Invoice] = []
    blocked: list[Blocked] = []
    # The sources that hold back the first period that has ended but cannot close.
    waiting_for: list[str] = []
    held: list[Review] = []
    watermark: datetime | None = None
    next_close: datetime | None = None  # the watermark at which the next period closes
    next_period: str | None = None
    next_period_end: datetime | None = None
    # After a scheduled run: the customer, start and subscription of each period left to a person.
    left_to_a_person: list[tuple[str, datetime, int | None]] = []
    issued_for: list[int | None] = []  # on a preview, the subscription of each of `issued`


def close(log: Log, request: Request) -> Closing:
    result, left, begun = Closing(), request.customers, False
    with log.database.read() as tx:
        restored = are_restored(tx)

    def attempt() -> Closing:
        nonlocal left, begun
        snapshot = Snapshot.take(log, left)
        horizon = replace(Horizon.of(request, snapshot.positions, snapshot.now), restored=restored)
        plan = planning.plan(snapshot, horizon, left)
        if not begun:
            _note_waiting(result, snapshot, plan)
        if request.dry_run:
            return _previewed(result, snapshot, horizon, plan)
        scope, begun, left = left, True, set(map(_customer, plan.accounts))
        undecided = horizon.closed_by != "watermark" or bool(horizon.reason)
        for part in _in_parts(plan.accounts):
            with log.database.write() as tx:
                overtaken = snapshot.overtaken(tx, list(map(_customer, part)))
                fresh = [one for one in part if _customer(one) not in overtaken]
                issued, held = _commit(log, tx, snapshot, horizon, fresh)
                expiry.expire(log, tx, snapshot, horizon, _accounts(fresh))
                if undecided and any(map(_progresses, fresh)):
                    _record_decision(log, tx, horizon, snapshot, plan.accounts)
                    undecided = False
            result.issued += issued
            result.held += held
            result.blocked += (blocked for one in fresh for blocked in one.blocked)
            left -= set(map(_customer, fresh))
            if left:
                log.database.give_way()
        not_due = [*plan.waiting, *(terms for _, terms in plan.left_to_a_person)]
        held = reviews.hold_charges(log, scope, plan.large, not_due)
        result.held += (one for one in held if one.customer not in left)
        if left:
            raise Overtaken
        return result

    until_not_overtaken(attempt)
    if restored and not (request.scheduled or request.dry_run):
        with log.database.write() as tx:
            log.decide(tx, RESUME, "closed for the first time since the restore")
    return result


def preview(log: Log, customers: Collection[str] | None) -> Closing:
    """The documents of every period that has begun, as they would be with no more usage."""
    return close(log, Request(log.now() + _LONGEST_PERIOD, dry_run=True, customers=customers))


def _customer(plan: AccountPlan) -> str:
    return plan.account.customer.id


def _drafts(plans: Iterable[AccountPlan]) -> list[Draft]:
    return sorted((draft for one in plans for draft in one.drafts), key=_numbering_order)


def _accounts(plans: Iterable[AccountPlan]) -> dict[str, Account]:
    """As the run leaves them."""
    return {
        _customer(one): replace(
            one.account, subscriptions=tuple(each.subscription for each in one.settlements)
        )
        for one in plans
    }


def _in_parts(plans: Sequence[AccountPlan]) -> Iterator[list[AccountPlan]]:
    """Few enough for a brief transaction, but never so as to put numbers out of order."""
    spans = [([*map(_numbering_order, _drafts([one]))], one) for one in plans]
    part, weight, reached = list[AccountPlan](), 0, list[tuple[datetime, str]]()
    for order, one in sorted(spans, key=lambda span: span[0][:1]):
        if weight >= _PART and reached <= order[:1]:
            yield part
            part, weight = [], 0
        part.append(one)
        weight += _PART // _CHANGES_IN_A_PART if _changes_anything(one) else 1
        reached = max(reached, order[-1:])
    if part:
        yield part


def _note_waiting(result: Closing, snapshot: Snapshot, plan: planning.Plan) -> None:
    result.watermark = snapshot.positions.watermark
    if first := min(plan.waiting, key=lambda one: one.closes_at, default=None):
        result.next_close, result.next_period_end = first.closes_at, first.period.end
        result.next_period = first.label
    ended = [(it.closes_at, it.period.end) for it in plan.waiting if it.period.end <= snapshot.now]
    result.waiting_for = snapshot.positions.behind(*min(ended)) if ended else []
    result.left_to_a_person = [
        (one.customer, one.period.start, key) for key, one in plan.left_to_a_person
    ]


def _previewed(
    result: Closing, snapshot: Snapshot, horizon: Horizon, plan: planning.Plan
) -> Closing:
    plans = plan.accounts
    settlements = [settlement for one in plans for settlement in one.settlements]
    with snapshot.view.database.read() as tx:
        # The drafts were cut for the grants that the snapshot had.
        billed = {draft.invoice.customer for draft in _drafts(plans)}
        if holding := {one.customer for one in grants.load(tx, customers=billed)}:
            snapshot.check(tx, holding)
        finished = Finishing(tx, snapshot, horizon, _accounts(plans), _drafts(plans))
    result.issued = [draft.invoice for draft in finished.drafts]
    result.blocked = [blocked for one in plans for blocked in one.blocked]
    result.held = [Review.of(held, None, snapshot) for one in settlements for held in one.held]
    result.held += (Review.of_charge(one, None, snapshot.now) for one in plan.large)
    result.issued_for = [draft.basis.subscription_id or None for draft in finished.drafts]
    return result


def _numbering_order(draft: Draft) -> tuple[datetime, str]:
    return draft.rank, draft.invoice.customer


def _commit(
    log: Log, tx: Connection, snapshot: Snapshot, horizon: Horizon, plans: Sequence[AccountPlan]
) -> tuple[list[Invoice], list[Review]]:
    cut = snapshot.head.seq
    changed = [one for one in plans if _changes_anything(one)]
    store.mark_examined(tx, [one.account.customer.id for one in plans], cut)
    # `examined` may step back here: a period that closes at this cut has seen nothing after it.
    saved = store.save_accounts(
        tx, [replace(one, examined=cut) for one in _accounts(changed).values()]
    )
    store.remember(tx, list(compress(saved, map(_progresses, changed))), snapshot.now)
    settlements = [
        (subscription.id or 0, settlement)
        for account, one in zip(saved, changed, strict=True)
        for subscription, settlement in zip(account.subscriptions, one.settlements, strict=True)
    ]
    drafts = [draft for one in changed for draft in one.refunds]
    drafts += (_of_subscription(key, draft) for key, one in settlements for draft in one.drafts)
    finished = Finishing(
        tx, snapshot, horizon, _accounts(plans), sorted(drafts, key=_numbering_order)
    )
    advances.check_none_is_lost(tx, bases := [draft.basis for draft in finished.drafts])
    issued = invoices.issue(tx, snapshot.catalog, finished.drafts)
    finished.save(tx, issued)
    advances.save(tx, bases)
    if snapshot.catalog.bills_ahead or any(basis.advanced for basis in bases):
        releases.release(log, tx, _accounts(plans), bases, horizon.present(snapshot.now))
    new = [
        ClosedPeriod.first(basis.subscription_id, str(invoice.number), basis.postings[0], cut)
        for basis, invoice in zip(bases, issued, strict=True)
        if basis.purpose == "period"
    ]
    earlier = [period for _, one in settlements for period in one.periods.values()]
    closed.save(tx, [*new, *earlier])
    held = [rerating for _, one in settlements for rerating in one.held]
    return issued, reviews.bring_up_to_date(tx, snapshot, {one.key for one in earlier}, held)


def _of_subscription(subscription_id: int, draft: Draft) -> Draft:
    """A default subscription has no id until its first document is committed."""
    if draft.basis.subscription_id:
        return draft
    return Draft.of(replace(draft.basis, subscription_id=subscription_id), draft.rank)


def _changes_anything(plan: AccountPlan) -> bool:
    return _progresses(plan) or bool(plan.drafts) or any(one.periods for one in plan.settlements)


def _progresses(plan: AccountPlan) -> bool:
    """Whether a period closes, or counts as closed for the age bound."""
    return tuple(one.subscription for one in plan.settlements) != plan.account.subscriptions


def _record_decision(
    log: Log, tx: Connection, horizon: Horizon, snapshot: Snapshot, plans: Sequence[AccountPlan]
) -> None:
    closing = [one.invoice.period_end for one in _drafts(plans) if one.invoice.purpose == "period"]
    through = min(horizon.time or snapshot.now, max([snapshot.now, *closing]))
    behind = snapshot.positions.behind(through) if horizon.closed_by == "forced" else []
    summary = f"closed through {rfc3339(through)}"
    summary += f" without waiting for {', '.join(behind)}" if behind else ""
    kind = "close.force" if behind else "close.through"
    detail: Any = {"through": through, "behind": behind, "cut": snapshot.head.seq}
    log.decide(tx, kind, f"{summary}; invoices: {len(closing):,}", horizon.reason, **detail)
