"""Reviews of amounts that are over a size bound, and how a close keeps them up to date."""

from collections.abc import Collection, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from itertools import count
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.terms import Terms
from meterbook.core import codec
from meterbook.core.decimals import EXACT, ZERO, minus
from meterbook.core.errors import NotFound
from meterbook.core.money import percent_of
from meterbook.events import outbox
from meterbook.events.store.chain import Log
from meterbook.invoicing.close.charge_bound import LargeCharge
from meterbook.invoicing.closed_periods import PeriodKey
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.late_usage.rerating import Rerating
from meterbook.invoicing.snapshot import Snapshot
from meterbook.rating.lines import Line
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
    # A large charge is a whole period's first invoice, which has no number yet.
    kind: Literal["late_usage", "discrepancy", "large_charge"] = "late_usage"
    approved: Decimal | None = None  # the part of `amount` that an earlier review let through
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
            approved=minus(held.due, held.unreviewed) or None,
            detail=f"{posted:,f} already posted without review also counts toward the limit"
            if (posted := period.unreviewed)
            else None,
        )

    @classmethod
    def of_charge(cls, large: LargeCharge, review_id: int | None, now: datetime) -> "Review":
        terms = large.terms
        return cls(
            id=review_id,
            kind="large_charge",
            detail="the period's usage is far above what is usual",
            customer=terms.customer,
            period_start=terms.period.start,
            period=terms.label,
            currency=terms.currency.code,
            amount=large.rating.amount,
            billed=terms.currency.round(ZERO),
            rated=large.rating.amount,
            limit=large.limit,
            late_events=0,
            lines=large.rating.lines,
            invoice="",
            opened_at=now,
            subscription_id=large.subscription_id,
            signature=large.signature,
        )

    def is_charge_of(self, terms: Terms) -> bool:
        """By its meters, since a default subscription has no id until its first invoice."""
        which = self.kind, self.customer, self.period_start
        return which == ("large_charge", terms.customer, terms.period.start) and any(
            line.meter in terms.meters for line in self.lines
        )

    @property
    def key(self) -> PeriodKey:
        return self.subscription_id, self.period_start


def load(tx: Connection, only_open: bool = True) -> list[Review]:
    which = [schema.reviews.c.state == "open"] * only_open
    return checked.load(tx, schema.reviews, Review, *which)


def find(tx: Connection, review_id: int) -> Review:
    which = schema.reviews.c.id == review_id
    if not (rows.is_id(review_id) and (found := checked.load(tx, schema.reviews, Review, which))):
        raise NotFound(f"there is no review {review_id}; `meterbook reviews list` shows them")
    return found[0]


def save(tx: Connection, changed: Sequence[Review]) -> None:
    stored = [
        {"id": review.id, "state": review.state, "body": codec.encode(review)} for review in changed
    ]
    checked.put(tx, schema.reviews, stored)
    if opened := [review for review in changed if review.state == "open"]:
        outbox.announce(tx, "review.opened", opened, opened[0].opened_at)


def bring_up_to_date(
    tx: Connection, snapshot: Snapshot, examined: Collection[PeriodKey], held: Sequence[Rerating]
) -> list[Review]:
    """Leave each held period with one open review that shows it as it is, and the others none."""
    if not examined:
        return []
    outdated = {
        review.key: review
        for review in load(tx)
        if review.key in examined and review.kind == "late_usage"
    }
    next_id, current, changed = rows.next_id(tx, schema.reviews), [], []
    for rerating in held:
        review = outdated.pop(rerating.period.key, None)
        if review is None or review.signature != rerating.signature:
            changed += [replace(review, state="replaced")] if review else []
            changed.append(review := Review.of(rerating, next_id, snapshot))
            next_id += 1
        current.append(review)
    save(tx, [*changed, *(replace(review, state="withdrawn") for review in outdated.values())])
    return current


def is_approved(tx: Connection, large: LargeCharge) -> bool:
    """Usage that has come since may add as much as it could have added, unreviewed, when late."""
    approved = checked.load(tx, schema.reviews, Review, schema.reviews.c.state == "approved")
    leeway = large.terms.policy.review_above
    return any(
        abs(Fraction(large.rating.amount))
        <= abs(Fraction(review.amount) + percent_of(review.amount, leeway))
        for review in approved
        if review.is_charge_of(large.terms)
    )


def hold_charges(
    log: Log,
    customers: Collection[str] | None,
    held: Sequence[LargeCharge],
    not_due: Sequence[Terms],
) -> list[Review]:
    """Leave each large charge with one open review. Periods that are `not_due` keep theirs."""

    def changes(tx: Connection) -> tuple[list[Review], list[Review]]:
        outdated = [
            review
            for review in load(tx)
            if review.kind == "large_charge"
            and (customers is None or review.customer in customers)
            and not any(map(review.is_charge_of, not_due))
        ]
        ids, current, changed = count(rows.next_id(tx, schema.reviews)), [], list[Review]()
        for large in held:
            if review := next(
                (review for review in outdated if review.is_charge_of(large.terms)), None
            ):
                outdated.remove(review)
            if review is None or review.signature != large.signature:
                changed += [replace(review, state="replaced")] if review else []
                changed.append(review := Review.of_charge(large, next(ids), log.now()))
            current.append(review)
        return current, [*changed, *(replace(review, state="withdrawn") for review in outdated)]

    with log.database.read() as tx:
        current, changed = changes(tx)
    if changed:
        with log.database.write() as tx:
            current, changed = changes(tx)
            save(tx, changed)
    return current


def of_discrepancy(
    tx: Connection, document: Document, amount: Decimal, limit: Decimal, detail: str, now: datetime
) -> Review:
    """The review of a difference, opened the first time that it is found."""
    if known := next(
        (review for review in load(tx, only_open=False) if review.detail == detail), None
    ):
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
    save(tx, [review])
    return review
