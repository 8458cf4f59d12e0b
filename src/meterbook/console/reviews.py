"""The pages on which a person decides: held adjustments, and staged backfills."""

from collections.abc import Sequence
from typing import Annotated, Any

from litestar import Response, get, post
from litestar.params import QueryParameter

from meterbook.api.calls import Call
from meterbook.api.paging import AfterNumber, Id, Number, Text
from meterbook.audit.held import Held, held
from meterbook.books import Books
from meterbook.console.pages import ROWS, go_to, under
from meterbook.console.sessions import HOME, field, fields, page
from meterbook.core import codec
from meterbook.core.errors import Refused
from meterbook.core.instants import from_micros
from meterbook.events import staging

_DONE = ("approved", "waived", "rejected")
_MOST_PRICED = 5  # backfills, on the list


def _listed(books: Books, after: int) -> dict[str, Any]:
    every = books.reviews.list(all=True)
    staged = [backfill for backfill in books.backfills.list() if backfill.state == "staged"]
    return {
        "open": [review for review in every if review.state == "open"][after : after + ROWS + 1],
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
    told: dict[str, Any] = {"done": done if done in _DONE else None, "count": count}
    return page(request, "reviews.html", all=all, after=after, **told, **found)


def _held(books: Books, review: int, after: int) -> Held:
    return held(books.log, review, after, ROWS)


@get("/reviews/{review:int}")
async def shown(request: Call, review: Id, after: AfterNumber = 0) -> Response[str]:
    return page(request, "review.html", held=await request.heavy(_held, review, after), after=after)


def _decide(books: Books, decision: str, ids: Sequence[str], reason: str) -> str:
    if not ids or not all(text.isdecimal() and len(text) < 19 for text in ids):
        raise Refused("tick at least one review")
    if decision not in ("approve", "waive"):
        raise Refused("choose to approve or to waive")
    decided = getattr(books.reviews, decision)(*map(int, ids), reason=reason)
    return under(HOME, "reviews", done=decided[0].state, count=len(decided))


@post("/reviews")
async def decide(request: Call) -> Response[str]:
    decision, reason = await field(request, "decision"), await field(request, "reason")
    return go_to(await request.heavy(_decide, decision, await fields(request, "review"), reason))


def _backfill(books: Books, name: str) -> dict[str, Any]:
    preview = books.backfills.show(name)
    with books.log.database.read() as tx:
        first = staging.first_events(tx, name, ROWS)
    events = (
        first.select(["customer", "type", "id", "occurred_at", "data"]).to_pylist() if first else []
    )
    return {
        "backfill": preview,
        "events": [
            event
            | {
                "occurred_at": from_micros(event["occurred_at"]),
                "data": codec.decode_exact(event["data"]),
            }
            for event in events
        ],
    }


@get("/backfill")
async def backfill(request: Call, name: Text = None) -> Response[str]:
    return page(request, "backfill.html", **await request.heavy(_backfill, name or ""))


def _decide_backfill(books: Books, decision: str, name: str, staged: str, reason: str) -> str:
    if decision not in ("approve", "reject"):
        raise Refused("choose to approve or to reject")
    getattr(books.backfills, decision)(
        name, reason, staged=int(staged) if staged.isdecimal() else 0
    )
    return under(HOME, "reviews", done="approved" if decision == "approve" else "rejected")


@post("/backfill")
async def decide_backfill(request: Call) -> Response[str]:
    said = [await field(request, name) for name in ("decision", "name", "staged", "reason")]
    return go_to(await request.heavy(_decide_backfill, *said))


ROUTES = [listed, shown, decide, backfill, decide_backfill]
