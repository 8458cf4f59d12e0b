"""The pages on which a person decides: held adjustments, and staged backfills."""

from collections.abc import Sequence
from typing import Any

from litestar import Response, get, post

from meterbook.api.calls import Call
from meterbook.api.paging import AfterNumber, Flag, Id, Number, Text
from meterbook.audit.history import About
from meterbook.books import Books
from meterbook.console.forms import field, fields, number_field, once, submitted
from meterbook.console.pages import under
from meterbook.console.sessions import HOME, page
from meterbook.console.staff.events import zones_of
from meterbook.console.tables import ROWS, page_for
from meterbook.core.errors import Refused
from meterbook.invoicing.late_usage.reviews import Review
from meterbook.operations.billing import (
    BackfillApproval,
    BackfillRejection,
    ReviewApproval,
    ReviewWaiver,
)

_DONE = ("approved", "waived", "rejected")
_MOST_PRICED = 5  # backfills, on the list
_ON_REVIEWS: dict[str, type[ReviewApproval | ReviewWaiver]] = {
    "approve": ReviewApproval,
    "waive": ReviewWaiver,
}
_ON_BACKFILLS: dict[str, type[BackfillApproval | BackfillRejection]] = {
    "approve": BackfillApproval,
    "reject": BackfillRejection,
}


def _newest_decided(reviews: Sequence[Review]) -> list[Review]:
    return [review for review in reversed(reviews) if review.state in _DONE]


def _listed(books: Books, rows: range, member: int | None) -> dict[str, Any]:
    """With a `member`, only the reviews of its group are listed."""
    backfills, groups = books.backfills.list(), books.reviews.groups()
    staged = [backfill for backfill in backfills if backfill.state == "staged"]
    every = books.reviews.list(all=True)
    opened = [review for review in every if review.state == "open"]
    group = next((group for group in groups if member in group.ids), None)
    wanted = {number for its in ([group] if group else groups) for number in its.ids}
    held = [review for review in opened if review.id in wanted]
    decided = _newest_decided(every)
    return {
        "groups": groups,
        "group": group,
        "open": held[rows.start : rows.stop],
        "decided": decided[: len(rows)],
        "totals": {"open": len(held), "decided": len(decided)},
        "discrepancies": [review for review in opened if review.kind == "discrepancy"],
        "backfills": [*staged, *(its for its in reversed(backfills) if its.state != "staged")],
        "worth": {
            backfill.name: books.backfills.show(backfill.name) for backfill in staged[:_MOST_PRICED]
        },
    }


@get("/reviews")
async def listed(
    request: Call,
    done: Text = None,
    count: Number = None,
    group: Number = None,
    all: Flag = False,
    after: AfterNumber = 0,
) -> Response[str]:
    found = await request.heavy(_listed, page_for(request, after), group)
    told: dict[str, Any] = {"done": done if done in (*_DONE, "explained") else None, "count": count}
    is_gone = bool(group and not found["group"])
    return page(
        request, "usage/reviews.html", all=all, after=after, is_gone=is_gone, **told, **found
    )


def _decided_ones(books: Books, rows: range) -> dict[str, Any]:
    decided = _newest_decided(books.reviews.list(all=True))
    return {"decided": decided[rows.start : rows.stop], "total": len(decided)}


@get("/reviews/decided")
async def decided(request: Call, after: AfterNumber = 0) -> Response[str]:
    found = await request.heavy(_decided_ones, page_for(request, after))
    return page(request, "usage/decided.html", after=after, **found)


def _review(books: Books, review: int, rows: range) -> dict[str, Any]:
    held = books.held(review, rows)
    decisions = books.decisions(About(review=review), limit=ROWS)
    return {"held": held, "decisions": decisions, "zones": zones_of(books, held.changed)}


@get("/reviews/{review:int}")
async def shown(request: Call, review: Id, after: AfterNumber = 0) -> Response[str]:
    found = await request.heavy(_review, review, page_for(request, after))
    return page(request, "usage/review.html", after=after, **found)


@post("/reviews")
async def decide(request: Call) -> Response[str]:
    ids = " ".join(await fields(request, "review")).split()  # a group's are in one field
    if not ids or not all(text.isdecimal() and len(text) < 19 for text in ids):
        raise Refused("tick at least one review")
    if not (kind := _ON_REVIEWS.get(await field(request, "decision"))):
        raise Refused("choose to approve or to waive")
    return await once(request, _decided, await submitted(request, kind, ids=ids))


def _decided(books: Books, form: ReviewApproval | ReviewWaiver) -> str:
    found = form.run(books)
    posts = any(review.kind != "discrepancy" for review in found)
    return under(HOME, "reviews", done=found[0].state if posts else "explained", count=len(found))


def _backfill(books: Books, name: str, rows: range) -> dict[str, Any]:
    return {
        "backfill": books.backfills.show(name),
        "listed": (listed := books.backfill_events(name, rows)),
        "zones": zones_of(books, listed),
        "decisions": books.decisions(About(backfill=name), limit=ROWS),
    }


@get("/backfill")
async def backfill(request: Call, name: Text = None, after: AfterNumber = 0) -> Response[str]:
    found = await request.heavy(_backfill, name or "", page_for(request, after))
    return page(request, "usage/backfill.html", after=after, **found)


@post("/backfill")
async def decide_backfill(request: Call) -> Response[str]:
    if not (kind := _ON_BACKFILLS.get(await field(request, "decision"))):
        raise Refused("choose to approve or to reject")
    form = await submitted(request, kind, staged=await number_field(request, "staged"))
    return await once(request, _backfill_decided, form, await field(request, "name"))


def _backfill_decided(books: Books, form: BackfillApproval | BackfillRejection, name: str) -> str:
    form.run(books, name)
    return under(
        HOME, "reviews", done="approved" if isinstance(form, BackfillApproval) else "rejected"
    )


ROUTES = [listed, decided, shown, decide, backfill, decide_backfill]
