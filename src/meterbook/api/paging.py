"""Lists, a page at a time, and the parameters that routes share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, TypeVar

from litestar.params import PathParameter, QueryParameter
from msgspec import Struct

T = TypeVar("T")

PAGE = 100
_LARGEST_ID = (1 << 53) - 1

Limit = Annotated[int, QueryParameter(ge=1, le=1_000, description="The size of a page.")]
_AFTER = "The `next` of the page before."
AfterName = Annotated[str, QueryParameter(description=_AFTER)]
AfterNumber = Annotated[int, QueryParameter(ge=0, le=_LARGEST_ID, description=_AFTER)]
OneCustomer = Annotated[str | None, QueryParameter(description="Only this customer.")]
Text = Annotated[str | None, QueryParameter()]
Number = Annotated[int | None, QueryParameter(ge=0, le=_LARGEST_ID)]
Flag = Annotated[bool, QueryParameter()]
Everything = Annotated[bool, QueryParameter(description="Also those that have been dealt with.")]
From = Annotated[str | None, QueryParameter(name="from", description="A time.")]
To = Annotated[str | None, QueryParameter(name="to", description="A time.")]
Name = Annotated[str, PathParameter()]
Id = Annotated[int, PathParameter(ge=0, le=_LARGEST_ID)]


class Page(Struct, Generic[T], frozen=True):
    data: list[T]
    next: str | None  # the `after` of the next page; None on the last


def page(found: Sequence[T], limit: int, cursor: Callable[[T], object]) -> Page[T]:
    """From up to one more than a page, which shows whether there is another."""
    return Page(list(found[:limit]), str(cursor(found[limit - 1])) if len(found) > limit else None)


def by_number(
    every: Sequence[T], after: int, limit: int, number: Callable[[T], int | None]
) -> Page[T]:
    return page([item for item in every if (number(item) or 0) > after], limit, number)


def by_place(found: Sequence[T], after: int, limit: int) -> Page[T]:
    """For what has no number. `found` begins after that many."""
    return page(found, limit, lambda _: after + limit)
