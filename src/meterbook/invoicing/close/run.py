"""A close run: plan at one cut, then commit briefly."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import compress
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts import account_store
from meterbook.accounts.account import Account
from meterbook.core.display import some
from meterbook.core.instants import rfc3339
from meterbook.credits import expiry, grants
from meterbook.events import sources
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.close import planning, previews, schedule, waits
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.close.cutoff import RESUME, CloseCutoff, CloseOptions, are_restored
from meterbook.invoicing.close.finishing import Finishing
from meterbook.invoicing.close.isolation import blocked_by, halves, isolated, may_be_one_accounts
from meterbook.invoicing.close.planning import AccountPlan
from meterbook.invoicing.close.schedule import Wait
from meterbook.invoicing.closed_periods import ClosedPeriod
from meterbook.invoicing.documents import advances, invoices
from meterbook.invoicing.documents.invoice import Draft, Invoice
from meterbook.invoicing.late_usage import reviews
from meterbook.invoicing.late_usage.reviews import Review
from meterbook.invoicing.snapshot import Snapshot, VersionConflict, retry_on_conflict
from meterbook.ledger import releases
from meterbook.payments.bad_debts import follow_credits

_LONGEST_PERIOD = timedelta(days=367)
# The accounts in one transaction: in all, and of those that change.
_PART, _CHANGES_IN_A_PART = 1_000, 25
# In one transaction, past which numbers may go out of order; and of one subscription in one plan.
_MOST_DOCUMENTS = 1_000


class Closing(Struct):
    issued: list[Invoice] = []
    statements: int = 0  # the invoices of zero that were skipped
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


def close(log: Log, request: CloseOptions, reviewed: str | None = None) -> Closing:
    """`reviewed` is for one customer: the checksum of the only documents that they may get."""
    now = log.now()
    with log.database.read() as tx:
        restored, positions = are_restored(tx), sources.positions(tx, now)
    run = _Run(log, request, restored, reviewed)
    if request.customers is None:
        run.take_due(schedule.due(log, CloseCutoff.of(request, positions, now), now), now)
    retry_on_conflict(run.go_on)
    while run.left:
        retry_on_conflict(run.go_on)
    if restored and not (request.scheduled or request.dry_run or request.customers):
        with log.database.write() as tx:
            log.decide(tx, RESUME, "closed for the first time since the restore")
    return run.result


class _Planned(Struct):
    snapshot: Snapshot
    cutoff: CloseCutoff
    plan: planning.ClosePlan
    preview: Closing | None
    is_recorded: bool = False  # in the history, where a person decided on it
    to_continue: set[str] = set()  # committed, with more periods still due


class _Run:
    def __init__(
        self, log: Log, request: CloseOptions, restored: bool, reviewed: str | None
    ) -> None:
        self._log, self._request, self._restored, self._reviewed = log, request, restored, reviewed
        self.result, self.left = Closing(), request.customers
        self._catching_up, self._waiting = set[str](), list[Wait]()
        self._unrecorded: schedule.Due | None = None

    def take_due(self, due: schedule.Due, now: datetime) -> None:
        self.left = due.customers
        self._unrecorded = due if due.is_news and not self._request.dry_run else None
        if due.customers is not None:
            with self._log.database.read() as tx:
                self._waiting += schedule.next_periods(tx, due.customers, now)

    def go_on(self) -> None:
        """Plan and commit for those who are `left`, and leave there any with more to do."""
        log, result = self._log, self.result
        planned, failed = isolated(log, self.left, self._plan)
        plan, preview = planned.plan, planned.preview
        self._note_waiting(planned)
        if preview:
            result.issued, result.issued_for = preview.issued, preview.issued_for
            result.blocked, result.held = [*preview.blocked, *failed], preview.held
            self.left = ()
            self._remember_preview(planned)
            return
        result.blocked += failed
        # First, since no later run would look at a closed period's review if this one then died.
        held = self._hold_large_charges(plan, bool(failed))
        self.left = left = set(map(_customer, plan.accounts))
        for part in _in_parts(plan.accounts):
            self._commit_or_block(planned, part, left)
        if self._unrecorded:  # there was no account to commit it with
            with log.database.write() as tx:
                schedule.record(tx, self._unrecorded)
            self._unrecorded = None
        result.held += (review for review in held if review.customer not in left)
        if left - planned.to_continue:
            raise VersionConflict

    def _hold_large_charges(self, plan: planning.ClosePlan, some_failed: bool) -> list[Review]:
        not_due = [*plan.waiting, *(terms for _, terms in plan.left_to_a_person)]
        # Seats in advance are held or let through by every close, whether or not a period is due.
        not_due = [
            terms for terms in not_due if not any(part.plan.in_advance for part in terms.slices)
        ]
        reviewed = set(map(_customer, plan.accounts)) if some_failed else self.left
        return reviews.hold_charges(self._log, reviewed, plan.large, not_due)

    def _remember_preview(self, planned: _Planned) -> None:
        request, snapshot = self._request, planned.snapshot
        is_reviewed = request.customers or snapshot.catalog.has_manual_issue
        looks_ahead = (planned.cutoff.time or snapshot.now) > snapshot.now
        if request.as_previewed and is_reviewed and not looks_ahead:
            previews.remember(self._log, request.customers or (), self.result.issued)

    def _note_waiting(self, planned: _Planned) -> None:
        result, snapshot, plan = self.result, planned.snapshot, planned.plan
        self._waiting += map(waits.for_period, plan.waiting)
        result.watermark = snapshot.positions.watermark
        if first := min(self._waiting, key=lambda wait: wait.closes_at, default=None):
            result.next_close, result.next_period_end = first.closes_at, first.at
            result.next_period = first.label
        ended = [(wait.closes_at, wait.at) for wait in self._waiting if wait.at <= snapshot.now]
        result.waiting_for = snapshot.positions.behind(*min(ended)) if ended else []
        manual = ((terms.customer, terms.period.start, key) for key, terms in plan.left_to_a_person)
        result.left_to_a_person = list(dict.fromkeys([*result.left_to_a_person, *manual]))

    def _commit_or_block(
        self, planned: _Planned, part: Sequence[AccountPlan], left: set[str]
    ) -> None:
        try:
            self._commit(planned, part, left)
        except Exception as error:
            if not may_be_one_accounts(error):
                raise
            if len(part) == 1:
                self.result.blocked.append(blocked_by(self._log, _customer(part[0]), error))
                left.remove(_customer(part[0]))
                return
        else:
            return
        for half in halves(part):
            self._commit_or_block(planned, half, left)

    def _commit(self, planned: _Planned, part: Sequence[AccountPlan], left: set[str]) -> None:
        log, snapshot, cutoff = self._log, planned.snapshot, planned.cutoff
        is_a_decision = cutoff.closed_by != "watermark" or bool(cutoff.reason)
        with log.database.write() as tx:
            if self._unrecorded:
                schedule.record(tx, self._unrecorded)
            in_conflict = snapshot.in_conflict(tx, list(map(_customer, part)))
            fresh = [plan for plan in part if _customer(plan) not in in_conflict]
            issued, held = _store(log, tx, snapshot, cutoff, fresh)
            if self._reviewed is not None and fresh:
                previews.check_against(self._reviewed, issued)
            elif self._request.as_previewed and self._request.customers:
                previews.check(tx, log.actor, list(map(_customer, fresh)), issued)
            previews.forget(tx, issued)
            expiry.expire(log, tx, snapshot, cutoff, _accounts(fresh))
            _reschedule(tx, snapshot, cutoff, _accounts(fresh))
            issued += follow_credits(log, tx, issued)
            sent = [its for its in issued if its.kind != "statement"]
            if sent and self._is_a_sign_off(snapshot):
                _record_sign_off(log, tx, sent)
            if (
                records := is_a_decision
                and not planned.is_recorded
                and any(map(_progresses, fresh))
            ):
                _record_decision(log, tx, cutoff, snapshot, planned.plan.accounts)
        self._unrecorded = None
        planned.is_recorded |= records
        unfinished = planned.plan.unfinished.intersection(map(_customer, fresh))
        planned.to_continue |= unfinished
        self._catching_up |= unfinished
        done = [plan for plan in fresh if _customer(plan) not in unfinished]
        self.result.issued += sent
        self.result.statements += len(issued) - len(sent)
        self.result.held += (review for review in held if review.customer not in unfinished)
        self.result.blocked += (blocked for plan in done for blocked in plan.blocked)
        left.difference_update(map(_customer, done))
        if left:
            log.database.give_way()

    def _is_a_sign_off(self, snapshot: Snapshot) -> bool:
        """Whether its documents go out on a person's word, where the server would have waited."""
        is_reviewed = self._reviewed is not None or snapshot.catalog.has_manual_issue
        return is_reviewed and not self._request.scheduled

    def _plan(self, customers: Collection[str] | None) -> _Planned:
        request, snapshot = self._request, Snapshot.take(self._log, customers)
        cutoff = CloseCutoff.of(request, snapshot.positions, snapshot.now)
        cutoff = replace(cutoff, restored=self._restored)
        most = None if request.dry_run else _MOST_DOCUMENTS
        plan = planning.plan(snapshot, cutoff, most, self._catching_up)
        preview = _previewed(snapshot, cutoff, plan) if request.dry_run else None
        return _Planned(snapshot, cutoff, plan, preview)


def preview(log: Log, customers: Collection[str] | None) -> Closing:
    """The documents of every period that has begun, as they would be with no more usage."""
    return close(log, CloseOptions(log.now() + _LONGEST_PERIOD, dry_run=True, customers=customers))


def _customer(plan: AccountPlan) -> str:
    return plan.account.customer.id


def _drafts(plans: Iterable[AccountPlan]) -> list[Draft]:
    return sorted((draft for plan in plans for draft in plan.drafts), key=attrgetter("order"))


def _accounts(plans: Iterable[AccountPlan]) -> dict[str, Account]:
    """As the run leaves them."""
    return {
        _customer(plan): replace(
            plan.account,
            subscriptions=tuple(outcome.subscription for outcome in plan.subscription_closes),
        )
        for plan in plans
    }


def _in_parts(plans: Sequence[AccountPlan]) -> Iterator[list[AccountPlan]]:
    """Few enough for a brief transaction. Numbers stay in order, unless that takes a long one."""
    spans = [([draft.order for draft in _drafts([plan])], plan) for plan in plans]
    part, weight, documents, reached = list[AccountPlan](), 0, 0, list[tuple[datetime, str]]()
    for order, plan in sorted(spans, key=lambda span: span[0][:1]):
        if (weight >= _PART and reached <= order[:1]) or documents >= _MOST_DOCUMENTS:
            yield part
            part, weight, documents, reached = [], 0, 0, []
        part.append(plan)
        documents += len(order)
        weight += _PART // _CHANGES_IN_A_PART if _changes_anything(plan) else 1
        reached = max(reached, order[-1:])
    if part:
        yield part


def _previewed(snapshot: Snapshot, cutoff: CloseCutoff, plan: planning.ClosePlan) -> Closing:
    result, plans = Closing(), plan.accounts
    subscription_closes = [
        subscription_close for plan in plans for subscription_close in plan.subscription_closes
    ]
    with snapshot.view.database.read() as tx:
        # The drafts were cut for the grants that the snapshot had.
        billed = {draft.customer for draft in _drafts(plans)}
        if holding := {grant.customer for grant in grants.load(tx, customers=billed)}:
            snapshot.check(tx, holding)
        finished = Finishing(tx, snapshot, cutoff, _accounts(plans), _drafts(plans))
    result.issued = [draft.invoice for draft in finished.drafts]
    result.blocked = [blocked for plan in plans for blocked in plan.blocked]
    result.held = [
        Review.of(held, None, snapshot) for outcome in subscription_closes for held in outcome.held
    ]
    result.held += (Review.of_charge(large, None, snapshot.now) for large in plan.large)
    result.issued_for = [draft.inputs.subscription_id or None for draft in finished.drafts]
    return result


def _store(
    log: Log, tx: Connection, snapshot: Snapshot, cutoff: CloseCutoff, plans: Sequence[AccountPlan]
) -> tuple[list[Invoice], list[Review]]:
    cut = snapshot.head.seq
    changed = [plan for plan in plans if _changes_anything(plan)]
    account_store.mark_examined(tx, [plan.account.customer.id for plan in plans], cut)
    # `examined` may step back here: a period that closes at this cut has seen nothing after it.
    saved = account_store.save_accounts(
        tx, [replace(account, examined=cut) for account in _accounts(changed).values()]
    )
    account_store.remember(tx, list(compress(saved, map(_progresses, changed))), snapshot.now)
    subscription_closes = [
        (subscription.key, subscription_close)
        for account, plan in zip(saved, changed, strict=True)
        for subscription, subscription_close in zip(
            account.subscriptions, plan.subscription_closes, strict=True
        )
    ]
    drafts = [draft for plan in changed for draft in plan.refunds]
    drafts += (
        _of_subscription(key, draft)
        for key, outcome in subscription_closes
        for draft in outcome.drafts
    )
    finished = Finishing(
        tx, snapshot, cutoff, _accounts(plans), sorted(drafts, key=attrgetter("order"))
    )
    all_inputs = [section for draft in finished.drafts for section in draft.inputs.sections]
    advances.check_none_is_lost(tx, all_inputs)
    releases.catch_up(log, tx, all_inputs, cutoff.present(snapshot.now))
    issued = invoices.issue(tx, snapshot.catalog, finished.drafts)
    finished.save(tx, issued)
    advances.save(tx, all_inputs)
    defers = snapshot.catalog.bills_ahead or snapshot.catalog.has_prices_with_tax
    if defers or any(inputs.advance_before for inputs in all_inputs):
        releases.release(log, tx, _accounts(plans), all_inputs, cutoff.present(snapshot.now))
    new = [
        ClosedPeriod.first(
            inputs.subscription_id, str(invoice.number), inputs.rated_periods[0], cut
        )
        for draft, invoice in zip(finished.drafts, issued, strict=True)
        for inputs in draft.inputs.sections
        if inputs.purpose == "period"
    ]
    earlier = [period for _, outcome in subscription_closes for period in outcome.periods.values()]
    closed_periods.save(tx, [*new, *earlier])
    held = [rerating for _, outcome in subscription_closes for rerating in outcome.held]
    return issued, reviews.bring_up_to_date(tx, snapshot, {period.key for period in earlier}, held)


def _reschedule(
    tx: Connection, snapshot: Snapshot, cutoff: CloseCutoff, accounts: dict[str, Account]
) -> None:
    # A default subscription gets its id when its first document is committed.
    defaulted = [
        name
        for name, account in accounts.items()
        if not all(subscription.id for subscription in account.subscriptions)
    ]
    stored = account_store.load_accounts(tx, defaulted)
    accounts |= {name: account for name, account in stored.items() if account.subscriptions}
    found = waits.waits_of(tx, snapshot.catalog, accounts, cutoff.present(snapshot.now))
    schedule.save(tx, found, snapshot.head.seq)


def _of_subscription(subscription_id: int, draft: Draft) -> Draft:
    """A default subscription has no id until its first document is committed."""
    if draft.inputs.subscription_id:
        return draft
    return replace(draft, inputs=replace(draft.inputs, subscription_id=subscription_id))


def _changes_anything(plan: AccountPlan) -> bool:
    return (
        _progresses(plan)
        or bool(plan.drafts)
        or any(outcome.periods for outcome in plan.subscription_closes)
    )


def _progresses(plan: AccountPlan) -> bool:
    """Whether a period closes, or counts as closed for the age bound."""
    return (
        tuple(outcome.subscription for outcome in plan.subscription_closes)
        != plan.account.subscriptions
    )


def _record_sign_off(log: Log, tx: Connection, sent: Sequence[Invoice]) -> None:
    numbers = [str(its.number) for its in sent]
    log.decide(tx, "invoice.issue", f"issued {some(numbers)}", invoices=numbers)


def _record_decision(
    log: Log, tx: Connection, cutoff: CloseCutoff, snapshot: Snapshot, plans: Sequence[AccountPlan]
) -> None:
    closing = [
        draft.inputs.heading.period.end
        for draft in _drafts(plans)
        if draft.inputs.purpose == "period"
    ]
    through = min(cutoff.time or snapshot.now, max([snapshot.now, *closing]))
    behind = snapshot.positions.behind(through) if cutoff.closed_by == "forced" else []
    summary = f"closed through {rfc3339(through)}"
    summary += f" without waiting for {', '.join(behind)}" if behind else ""
    kind = "close.force" if behind else "close.through"
    detail: Any = {"through": through, "behind": behind, "cut": snapshot.head.seq}
    log.decide(tx, kind, f"{summary}; invoices: {len(closing):,}", cutoff.reason, **detail)
