"""The request that locks a month's revenue."""

from typing import TYPE_CHECKING, Annotated

from msgspec import Struct

from meterbook.operations.request import Reason, Request, about

if TYPE_CHECKING:
    from meterbook.books import Books


class MonthLock(Struct, frozen=True):
    locked_through: str


class LockRequest(Request):
    month: Annotated[str, about("As in 2026-03.", "MONTH")]
    reason: Reason
    force: Annotated[bool, about("Although periods that ended in it have not closed.")] = False

    def run(self, books: "Books") -> MonthLock:
        books.ledger.lock(self.month, self.reason, force=self.force)
        return MonthLock(self.month)
