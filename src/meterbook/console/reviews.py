"""The pages on which a person decides: held adjustments, and staged backfills."""

from typing import Annotated, Any

from litestar import Response, get, post
from litestar.params import QueryParameter

from meterbook.api.calls import Call
from meterbook.api.paging import AfterNumber, Id, Number, Text
from meterbook.audit.history import About
from meterbook.books import Books
from meterbook.console.forms import field, fields, number_field, once, submitted
from meterbook.console.pages import under
from meterbook.console.sessions import HOME, page
from meterbook.console.tables import ROWS
from meterbook.core.errors import Refused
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


def _listed(books: Books, after: int) -> dict[str, Any]:
    every = books.reviews.list(all=True)
    staged = [backfill for backfill in books.backfills.list() if backfill.state == "staged"]
    opened = [review for review in every if review.state == "open"]
    held = [review for review in opened if review.kind != "discrepancy"]
    return {
        "open": held[after : after + ROWS + 1],
        "discrepancies": [review for review in opened if review.kind == "discrepancy"],
        "ended": [backfill for backfill in books.backfills.list() if backfill.state != "staged"],
        "decided": [review for review in reversed(every) if review.state in _DONE][:10],
        "staged": staged,
        "worth": {
            backfill.name: books.backfills.show(backfill.name) for backfill in staged[:_MOST_PRICED]
        },
    }


@get("/reviews")
async def listed(
    request: Call,
    done: Text = None,
    count: Number = None,
    all: Annotated[bool, QueryParameter()] = False,
    after: AfterNumber = 0,
) -> Response[str]:
    found = await request.heavy(_listed, after)
    told: dict[str, Any] = {"done": done if done in (*_DONE, "explained") else None, "count": count}
    return page(request, "reviews.html", all=all, after=after, **told, **found)


@get("/reviews/{review:int}")
async def shown(request: Call, review: Id, after: AfterNumber = 0) -> Response[str]:
    held = await request.heavy(Books.held, review, skip=after, limit=ROWS)
    decisions = await request.heavy(Books.decisions, About(review=review), limit=ROWS)
    return page(request, "review.html", held=held, decisions=decisions, after=after)


@post("/reviews")
async def decide(request: Call) -> Response[str]:
    ids = await fields(request, "review")
    if not ids or not all(text.isdecimal() and len(text) < 19 for text in ids):
        raise Refused("tick at least one review")
    if not (kind := _ON_REVIEWS.get(await field(request, "decision"))):
        raise Refused("choose to approve or to waive")
    return await once(request, _decided, await submitted(request, kind, ids=ids))


def _decided(books: Books, form: ReviewApproval | ReviewWaiver) -> str:
    decided = form.run(books)
    posts = any(review.kind != "discrepancy" for review in decided)
    done = decided[0].state if posts else "explained"
    return under(HOME, "reviews", done=done, count=len(decided))


def _backfill(books: Books, name: str) -> dict[str, Any]:
    return {
        "backfill": books.backfills.show(name),
        "events": books.staged_events(name, ROWS),
        "decisions": books.decisions(About(backfill=name), limit=ROWS),
    }


@get("/backfill")
async def backfill(request: Call, name: Text = None) -> Response[str]:
    return page(request, "backfill.html", **await request.heavy(_backfill, name or ""))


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


ROUTES = [listed, shown, decide, backfill, decide_backfill]
