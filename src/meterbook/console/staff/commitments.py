"""A commitment's burn-down."""

from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any

from litestar import Response, get

from meterbook.api.calls import Call
from meterbook.api.paging import Number, Text
from meterbook.books import Books
from meterbook.console import charts
from meterbook.console.sessions import page
from meterbook.console.staff.customers import details_of
from meterbook.core.decimals import EXACT
from meterbook.core.errors import NotFound, quoted
from meterbook.credits.burn_down import BurnDown


class BurnDownChart:
    def __init__(self, step: BurnDown) -> None:
        self.times = charts.Times([step.span.start, step.span.end])
        self._span = step.span
        self._most = max(point.left for point in (*step.billed, step.present))

    def y(self, left: Decimal | int) -> str:
        return charts.percent(1 - Fraction(left) / Fraction(self._most or 1))

    def ticks(self) -> list[tuple[datetime, str]]:
        """Each with the side of its label that is anchored there."""
        start, end = self._span.start, self._span.end
        return [(start, "start"), (start + (end - start) / 2, "middle"), (end, "end")]

    def levels(self) -> list[Decimal]:
        return [
            EXACT.multiply(self._most, Decimal(part)).normalize(EXACT) for part in ("0", "0.5", "1")
        ]


def _commitment(books: Books, customer: str, name: str, place: int | None) -> dict[str, Any]:
    agreed = [its for its in books.commitments.list(customer) if its.name == name]
    steps = [
        its for its in books.commitments.burn_downs(customer) if its.statement.commitment == name
    ]
    if not (agreed and steps):
        raise NotFound(f"{customer} has no commitment named {quoted(name)}")
    if place is None:
        now = books.present()
        place = next((n for n, its in enumerate(steps, 1) if now < its.span.end), len(steps))
    if not 1 <= place <= len(steps):
        raise NotFound("the commitment has no such step")
    return {
        "customer": details_of(books, customer),
        "commitment": agreed[0],
        "steps": steps,
        "step": steps[place - 1],
        "chart": BurnDownChart(steps[place - 1]),
    }


@get("/customer/commitment")
async def shown(
    request: Call, customer: Text = None, name: Text = None, step: Number = None
) -> Response[str]:
    values = await request.heavy(_commitment, customer or "", name or "", step)
    return page(request, "customers/commitment.html", **values)


ROUTES = [shown]
