"""Reviews of adjustments that are over the size bound."""

from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook import codec, names
from meterbook.billing import closed
from meterbook.billing.closed import ClosedPeriod, PeriodKey
from meterbook.billing.invoices import Document
from meterbook.billing.late import Rerating, rerate
from meterbook.billing.snapshot import Overtaken, Snapshot, until_not_overtaken
from meterbook.catalog import store
from meterbook.decimals import EXACT, ZERO, plain
from meterbook.errors import NotFound, Refused
from meterbook.log import outbox
from meterbook.log.chain import Log
from meterbook.log.view import View
from meterbook.metering.jobs import Waiver
from meterbook.pricing.lines import Line
from meterbook.storage import checked, rows, schema

State = Literal["open", "approved", "waived", "replaced", "withdrawn"]


class Review(Struct, frozen=True, kw_only=True):
    id: int | None  # None on a preview
    customer: str
    period_start: datetime
    period: str
    currency: str
    amount: Decimal
    billed: Decimal
    rated: Decimal
    limit: Decimal
    late_events: int
    lines: tuple[Line, ...]
    invoice: str
    # A discrepancy is money that `reconcile` found to differ. Approving it only acknowledges it.
    kind: Literal["late_usage", "discrepancy"] = "late_usage"
    detail: str | None = None
    state: State = "open"
    opened_at: datetime
    subscription_id: int
    signature: str

    @classmethod
    def of(cls, held: Rerating, review_id: int | None, snapshot: Snapshot) -> "Review":
        period, terms = held.period, held.period.terms
        return cls(
            id=review_id,
            customer=terms.customer,
            period_start=terms.period.start,
            period=terms.label,
            currency=terms.currency.code,
            amount=held.due,
            billed=period.billed_amount,
            rated=held.rating.amount,
            limit=terms.currency.round(held.limit),
            late_events=held.measured.recent,
            lines=tuple(held.changes),
            invoice=period.invoice,
            opened_at=snapshot.now,
            subscription_id=period.subscription_id,
            signature=held.signature,
        )

    @property
    def key(self) -> PeriodKey:
        return self.subscription_id, self.period_start


def load(tx: Connection, only_open: bool = True) -> list[Review]:
    which = [schema.reviews.c.state == "open"] * only_open
    return checked.load(tx, schema.reviews, Review, *which)


def _find(tx: Connection, review_id: int) -> Review:
    which = schema.reviews.c.id == review_id
    if not (rows.is_id(review_id) and (found := checked.load(tx, schema.reviews, Review, which))):
        raise NotFound(f"there is no review {review_id}; `meterbook reviews list` shows them")
    return found[0]


def _save(tx: Connection, changed: Sequence[Review]) -> None:
    stored = [{"id": one.id, "state": one.state, "body": codec.encode(one)} for one in changed]
    checked.put(tx, schema.reviews, stored)
    if opened := [one for one in changed if one.state == "open"]:
        outbox.announce(tx, "review.opened", opened, opened[0].opened_at)


def bring_up_to_date(
    tx: Connection, snapshot: Snapshot, examined: Collection[PeriodKey], held: Sequence[Rerating]
) -> list[Review]:
    """Leave each held period with one open review that shows it as it is, and the others none."""
    if not examined:
        return []
    outdated = {
        one.key: one for one in load(tx) if one.key in examined and one.kind == "late_usage"
    }
    next_id, current, changed = rows.next_id(tx, schema.reviews), [], []
    for rerating in held:
        review = outdated.pop(rerating.period.key, None)
        if review is None or review.signature != rerating.signature:
            changed += [replace(review, state="replaced")] if review else []
            changed.append(review := Review.of(rerating, next_id, snapshot))
            next_id += 1
        current.append(review)
    _save(tx, [*changed, *(replace(one, state="withdrawn") for one in outdated.values())])
    return current


def of_discrepancy(
    tx: Connection, document: Document, amount: Decimal, limit: Decimal, detail: str, now: datetime
) -> Review:
    """The review of a difference, opened the first time that it is found."""
    if known := next((one for one in load(tx, only_open=False) if one.detail == detail), None):
        return known
    invoice = document.invoice
    review = Review(
        id=rows.next_id(tx, schema.reviews),
        kind="discrepancy",
        detail=detail,
        customer=invoice.customer,
        period_start=invoice.period_start,
        period=invoice.period,
        currency=invoice.currency,
        amount=amount,
        billed=invoice.total,
        rated=EXACT.add(invoice.total, amount),
        limit=limit,
        late_events=0,
        lines=(),
        invoice=str(invoice.number),
        opened_at=now,
        subscription_id=document.subscription_id,
        signature="",
    )
    _save(tx, [review])
    return review


class Reviews:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self, *, all: bool = False) -> Sequence[Review]:
        with self._log.database.read() as tx:
            return load(tx, only_open=not all)

    def show(self, review_id: int) -> Review:
        with self._log.database.read() as tx:
            return _find(tx, review_id)

    def approve(self, *ids: int, reason: str) -> Sequence[Review]:
        """Let the amounts be posted by the next close."""
        return self._decide(ids, "approved", names.reason(reason), _approved)

    def waive(self, *ids: int, reason: str) -> Sequence[Review]:
        """Give up the late events: they will never be billed in these periods."""
        return self._decide(ids, "waived", names.reason(reason), _waived)

    def _decide(
        self,
        ids: Sequence[int],
        state: State,
        reason: str,
        outcome: Callable[[View, Sequence[Review], Sequence[Rerating]], Sequence[ClosedPeriod]],
    ) -> Sequence[Review]:
        log = self._log

        def attempt() -> Sequence[Review]:
            shown = [self.show(one) for one in dict.fromkeys(ids)]
            snapshot = Snapshot.take(log, customers := {one.customer for one in shown})
            for one in shown:
                _check_open(one, state)
            late = [one for one in shown if one.kind == "late_usage"]
            with log.database.read() as tx:
                periods = [closed.find(tx, one.key) for one in late]
            rerated = rerate(snapshot.view, periods)
            for review, rerating in zip(late, rerated, strict=True):
                _check_unchanged(review, rerating)
            changed = outcome(snapshot.view, late, rerated)
            decided = [replace(one, state=state) for one in shown]
            with log.database.write() as tx:
                snapshot.check(tx, customers)
                if any(_find(tx, one.id or 0) != one for one in shown):
                    raise Overtaken
                for one in decided:
                    what = f"{plain(one.amount)} {one.currency} for {one.customer}, {one.period}"
                    kind = "review.approve" if state == "approved" else "review.waive"
                    log.decide(tx, kind, f"{state} review {one.id}: {what}", reason, review=one.id)
                    store.bump_revision(tx, one.customer)
                closed.save(tx, changed)
                _save(tx, decided)
            return decided

        return until_not_overtaken(attempt)


def _check_open(review: Review, decision: State) -> None:
    if review.state != "open":
        raise Refused(f"review {review.id} was already {review.state}")
    if review.kind == "discrepancy" and decision == "waived":
        raise Refused(f"review {review.id} is a discrepancy; approve it once it is explained")


def _check_unchanged(review: Review, now: Rerating) -> None:
    if review.signature != now.signature:
        raise Refused(
            f"the events of {review.customer} for {review.period} have changed since review"
            f" {review.id} was opened; run `meterbook close` to replace it, then decide again"
        )


def _approved(view: View, _: Sequence[Review], rerated: Sequence[Rerating]) -> list[ClosedPeriod]:
    return [
        replace(one.period, approved=one.due, unreviewed=ZERO, settled_cut=view.cut)
        for one in rerated
    ]


def _waived(view: View, shown: Sequence[Review], rerated: Sequence[Rerating]) -> list[ClosedPeriod]:
    changed = []
    for review, one in zip(shown, rerated, strict=True):
        if one.due < 0:
            raise Refused(f"review {review.id} is a credit to the customer, which cannot be waived")
        after = one.period.settled_cut
        waiver = Waiver(
            after, view.cut, tuple(view.revised(review.customer, after)), one.period.age_cut
        )
        changed.append(replace(one.period, waivers=(*one.period.waivers, waiver), unreviewed=ZERO))
    for review, without in zip(shown, rerate(view, changed), strict=True):
        if without.due >= review.amount:
            raise Refused(
                f"waiving review {review.id} would not lower what is due: it comes from voids or"
                " corrections, not from late events"
            )
    return changed
