"""What a person does with reviews: approve them, or waive them."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from meterbook.accounts import account_store
from meterbook.core import names
from meterbook.core.decimals import ZERO, minus, plain
from meterbook.core.display import counted
from meterbook.core.errors import Refused
from meterbook.events import imports, shown
from meterbook.events.corrections import current_view
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.invoicing import closed_periods
from meterbook.invoicing.close.charge_bound import signature_of
from meterbook.invoicing.closed_periods import ClosedPeriod
from meterbook.invoicing.late_usage import reviews
from meterbook.invoicing.late_usage.rerating import Rerating, rerate
from meterbook.invoicing.late_usage.review_groups import ReviewGroup, groups
from meterbook.invoicing.late_usage.reviews import Review, State
from meterbook.invoicing.seats import with_seats
from meterbook.invoicing.snapshot import Snapshot, VersionConflict, retry_on_conflict
from meterbook.metering.billability import Waiver
from meterbook.metering.measure import measure
from meterbook.metering.queries import Measurement, UsageQuery
from meterbook.rating.adjustments import differences
from meterbook.rating.advance import rating_of
from meterbook.rating.period import rate
from meterbook.storage import schema

# Each review of late usage, and its period, as a decision leaves them.
_Decided = Sequence[tuple[Review, ClosedPeriod]]
_GROUPS = "review groups"
_Outcome = Callable[[View, Sequence[Review], Sequence[Rerating]], _Decided]


class Reviews:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self, *, all: bool = False) -> Sequence[Review]:
        with self._log.database.read() as tx:
            return reviews.load(tx, only_open=not all)

    def show(self, review_id: int) -> Review:
        with self._log.database.read() as tx:
            return reviews.find(tx, review_id)

    def groups(self) -> Sequence[ReviewGroup]:
        """The open reviews by cause. Deciding a group is refused if it has grown since."""
        found = groups(current_view(self._log))
        if found:
            shown.remember(self._log, _GROUPS, [group.ids for group in found])
        return found

    def approve(self, *ids: int, reason: str, group: bool = False) -> Sequence[Review]:
        """Let the amounts be posted by the next close. With `group`, all that have their cause."""
        return self._decide(
            self._with_groups(ids) if group else ids, "approved", names.reason(reason), _approved
        )

    def waive(self, *ids: int, reason: str, group: bool = False) -> Sequence[Review]:
        """Give up the late events: they will never be billed in these periods."""
        return self._decide(
            self._with_groups(ids) if group else ids, "waived", names.reason(reason), _waived
        )

    def _with_groups(self, ids: Sequence[int]) -> Sequence[int]:
        def around(every: Iterable[Sequence[int]]) -> set[int]:
            return {*ids}.union(*(members for members in every if not {*ids}.isdisjoint(members)))

        now = around(group.ids for group in groups(current_view(self._log)))
        with self._log.database.read() as tx:
            seen = shown.last(tx, _GROUPS, self._log.actor, list[list[int]]) or []
            undecided = {its.id for its in reviews.load(tx)}
        was_listed = any(not {*ids}.isdisjoint(members) for members in seen)
        if was_listed and (new := now - around(seen)):
            raise Refused(
                f"the group has gained {counted(len(new), 'review')} since it was shown; look at"
                " it again with `meterbook reviews groups`"
            )
        # One whose cause has changed since has new events, for which the decision is refused.
        return sorted(now | (around(seen) & undecided))

    def _decide(
        self, ids: Sequence[int], state: State, reason: str, outcome: _Outcome
    ) -> Sequence[Review]:
        log = self._log

        def attempt() -> Sequence[Review]:
            chosen = [self.show(review_id) for review_id in dict.fromkeys(ids)]
            snapshot = Snapshot.take(log, customers := {review.customer for review in chosen})
            for held in chosen:
                _check_open(held, state)
                if held.kind == "large_charge":
                    _check_unchanged(held, _signature_of_charge(snapshot, held))
            late = [review for review in chosen if review.kind == "late_usage"]
            with log.database.read() as tx:
                periods = [closed_periods.find(tx, review.key) for review in late]
            rerated = rerate(snapshot.view, periods)
            for review, rerating in zip(late, rerated, strict=True):
                _check_unchanged(review, rerating.signature)
            outcomes = outcome(snapshot.view, late, rerated)
            revised = {review.id: review for review, _ in outcomes}
            decided = [replace(revised.get(review.id, review), state=state) for review in chosen]
            with log.database.write() as tx:
                snapshot.check(tx, customers)
                if any(reviews.find(tx, review.id or 0) != review for review in chosen):
                    raise VersionConflict
                for held in decided:
                    kind = "review.approve" if state == "approved" else "review.waive"
                    log.decide(tx, kind, _summary(held), reason, review=held.id)
                    account_store.bump_revision(tx, held.customer)
                closed_periods.save(tx, [period for _, period in outcomes])
                reviews.save(tx, decided)
            return decided

        return retry_on_conflict(attempt)


def _summary(review: Review) -> str:
    what = f"{plain(review.amount)} {review.currency} for {review.customer}, {review.period}"
    rest = f"; {review.detail}" if review.state == "waived" and review.detail else ""
    return f"{review.state} review {review.id}: {what}{rest}"


def _check_open(review: Review, decision: State) -> None:
    if review.state != "open":
        hint = "; `meterbook reviews list` has the new one" * (review.state == "replaced")
        raise Refused(f"review {review.id} was already {review.state}{hint}")
    if review.kind == "discrepancy" and decision == "waived":
        raise Refused(f"review {review.id} is a discrepancy; approve it once it is explained")
    if review.kind == "large_charge" and decision == "waived":
        raise Refused(
            f"review {review.id} is a whole period's charge; approve it, or void or correct the"
            " events that are wrong"
        )


def _signature_of_charge(snapshot: Snapshot, review: Review) -> str | None:
    for _, terms in snapshot.begun_periods(among=[review.customer]):
        if review.is_charge_of(terms):
            (ahead,) = with_seats(snapshot.view, [terms])
            seats = ahead and signature_of(ahead, Measurement({}), rating_of(ahead))
            if seats == review.signature:
                return seats
            (measured,) = measure(snapshot.view, [UsageQuery.of(terms)])
            return signature_of(terms, measured, rate(terms, measured.usage))
    return None


def _check_unchanged(review: Review, signature: str | None) -> None:
    if review.signature != signature:
        raise Refused(
            f"the events of {review.customer} for {review.period} have changed since review"
            f" {review.id} was opened; run `meterbook close` to replace it, then decide again"
        )


def _approved(view: View, chosen: Sequence[Review], rerated: Sequence[Rerating]) -> _Decided:
    return [
        (
            review,
            replace(rerating.period, approved=rerating.due, unreviewed=ZERO, settled_cut=view.cut),
        )
        for review, rerating in zip(chosen, rerated, strict=True)
    ]


def _waived(view: View, chosen: Sequence[Review], rerated: Sequence[Rerating]) -> _Decided:
    """Each review is left with what was given up, which may be less than all that was due."""
    changed, decided = [], []
    for review, rerating in zip(chosen, rerated, strict=True):
        if rerating.due < 0:
            raise Refused(f"review {review.id} is a credit to the customer, which cannot be waived")
        waivers = (*rerating.period.waivers, *_waivers(view, rerating.period))
        changed.append(replace(rerating.period, waivers=waivers, unreviewed=ZERO))
    for review, rerating, without in zip(chosen, rerated, rerate(view, changed), strict=True):
        if without.due >= review.amount:
            raise Refused(
                f"waiving review {review.id} would not lower what is due: it comes from voids,"
                " corrections or an approved backfill, not from late events. To give up a"
                " backfill, void its import"
            )
        given_up = replace(
            review,
            amount=minus(review.amount, without.due),
            lines=tuple(differences(without.rating.lines, rerating.rating.lines)),
            detail=f"{plain(without.due)} {review.currency} is still due" if without.due else None,
        )
        decided.append((given_up, without.period))
    return decided


def _waivers(view: View, period: ClosedPeriod) -> Iterator[Waiver]:
    """For the events since it was last settled. A backfill was approved, so they go around it."""
    after, columns = period.settled_cut, schema.imports.c
    with view.database.read() as tx:
        backfilled = imports.listed(tx, columns.backfill.is_not(None), columns.last_seq > after)
    spared = tuple(seq for name in period.terms.customers for seq in view.revised(name, after))
    gaps = sorted(
        (record.first_seq, record.last_seq) for record in backfilled if record.first_seq <= view.cut
    )
    for first, last in [*gaps, (view.cut + 1, view.cut)]:
        if after < first - 1:
            yield Waiver(after, first - 1, spared, period.age_cut, view.cut)
        after = max(after, last)
