"""A close run: plan at one cut, then commit briefly."""

from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import compress

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.billing import closed, invoices, planning, reviews
from meterbook.billing.blocks import Blocked
from meterbook.billing.closed import ClosedPeriod
from meterbook.billing.documents import Invoice
from meterbook.billing.horizon import Horizon, Request
from meterbook.billing.planning import AccountPlan
from meterbook.billing.reviews import Review
from meterbook.billing.settlement import Draft
from meterbook.billing.snapshot import Overtaken, Snapshot, until_not_overtaken
from meterbook.catalog import store
from meterbook.instants import rfc3339
from meterbook.log.chain import Log


class Closing(Struct):
    issued: list[Invoice] = []
    blocked: list[Blocked] = []
    # The sources that hold back the first period that has ended but cannot close.
    waiting_for: list[str] = []
    held: list[Review] = []
    watermark: datetime | None = None
    next_close: datetime | None = None  # the watermark at which the next period closes


def close(log: Log, request: Request) -> Closing:
    result = Closing()
    left: Collection[str] | None = None  # everyone

    def attempt() -> Closing:
        nonlocal left
        snapshot = Snapshot.take(log, left)
        horizon = Horizon.of(request, snapshot.positions, snapshot.now)
        plan = planning.plan(snapshot, horizon, left)
        if left is None:
            _note_waiting(result, snapshot, plan)
        if request.dry_run:
            return _previewed(result, snapshot, plan.accounts)
        with log.database.write() as tx:
            overtaken = snapshot.overtaken(tx, [one.account.customer.id for one in plan.accounts])
            fresh = [one for one in plan.accounts if one.account.customer.id not in overtaken]
            issued, held = _commit(tx, snapshot, fresh)
            if horizon.closed_by != "watermark" and any(map(_advances, fresh)):
                _record_decision(log, tx, horizon, snapshot, issued)
        result.issued += issued
        result.held += held
        result.blocked += (blocked for one in fresh for blocked in one.blocked)
        if left := overtaken:
            raise Overtaken
        return result

    return until_not_overtaken(attempt)


def _note_waiting(result: Closing, snapshot: Snapshot, plan: planning.Plan) -> None:
    result.watermark = snapshot.positions.watermark
    result.next_close = min((one.closes_at for one in plan.waiting), default=None)
    ended = [one.closes_at for one in plan.waiting if one.period.end <= snapshot.now]
    result.waiting_for = snapshot.positions.behind(min(ended)) if ended else []


def _previewed(result: Closing, snapshot: Snapshot, plans: Sequence[AccountPlan]) -> Closing:
    settlements = [settlement for one in plans for settlement in one.settlements]
    drafts = sorted((draft for one in settlements for draft in one.drafts), key=_numbering_order)
    result.issued = [draft.invoice for draft in drafts]
    result.blocked = [blocked for one in plans for blocked in one.blocked]
    result.held = [Review.of(held, None, snapshot) for one in settlements for held in one.held]
    return result


def _numbering_order(draft: Draft) -> tuple[datetime, str]:
    return draft.invoice.period_end, draft.invoice.customer


def _commit(
    tx: Connection, snapshot: Snapshot, plans: Sequence[AccountPlan]
) -> tuple[list[Invoice], list[Review]]:
    cut = snapshot.head.seq
    changed = [one for one in plans if _changes_anything(one)]
    store.mark_examined(tx, [one.account.customer.id for one in plans], cut)
    # `examined` may step back here: a period that closes at this cut has seen nothing after it.
    saved = store.save_accounts(
        tx,
        [
            replace(
                one.account,
                examined=cut,
                subscriptions=tuple(s.subscription for s in one.settlements),
            )
            for one in changed
        ],
    )
    store.remember(tx, list(compress(saved, map(_advances, changed))), snapshot.now)
    settlements = [
        (subscription.id or 0, settlement)
        for account, one in zip(saved, changed, strict=True)
        for subscription, settlement in zip(account.subscriptions, one.settlements, strict=True)
    ]
    drafts = [(key, draft) for key, one in settlements for draft in one.drafts]
    drafts.sort(key=lambda pair: _numbering_order(pair[1]))
    numbering = snapshot.catalog.numbering
    issued = invoices.issue(tx, numbering, [(key, one.basis, one.invoice) for key, one in drafts])
    new = [
        ClosedPeriod.first(key, invoice.number or "", draft.basis.postings[0], cut)
        for (key, draft), invoice in zip(drafts, issued, strict=True)
        if not invoice.amends
    ]
    earlier = [period for _, one in settlements for period in one.periods.values()]
    closed.save(tx, [*new, *earlier])
    held = [rerating for _, one in settlements for rerating in one.held]
    return issued, reviews.bring_up_to_date(tx, snapshot, {one.key for one in earlier}, held)


def _changes_anything(plan: AccountPlan) -> bool:
    return _advances(plan) or any(one.periods for one in plan.settlements)


def _advances(plan: AccountPlan) -> bool:
    """Whether a period closes, or counts as closed for the age bound."""
    return tuple(one.subscription for one in plan.settlements) != plan.account.subscriptions


def _record_decision(
    log: Log, tx: Connection, horizon: Horizon, snapshot: Snapshot, issued: Sequence[Invoice]
) -> None:
    closing = [one.period_end for one in issued if not one.amends]
    through = min(horizon.time or snapshot.now, max([snapshot.now, *closing]))
    behind = snapshot.positions.behind(through) if horizon.closed_by == "forced" else []
    summary = f"closed through {rfc3339(through)}"
    summary += f" without waiting for {', '.join(behind)}" if behind else ""
    kind = "close.force" if behind else "close.through"
    detail = {"through": through, "behind": behind, "cut": snapshot.head.seq}
    log.decide(tx, kind, f"{summary}; invoices: {len(closing):,}", horizon.reason, **detail)
