"""Requests that a gateway makes before it serves one of its own."""

from typing import TYPE_CHECKING, Annotated

from msgspec.structs import asdict

from meterbook.operations.request import Request, about

if TYPE_CHECKING:
    from meterbook.books import Books
    from meterbook.limits.checks import Check

Customer = Annotated[str, about("The customer's id, or an external one.", "CUSTOMER")]


class CheckRequest(Request):
    customer: Customer
    feature: Annotated[str | None, about("One that the request needs.", "NAME")] = None
    meter: Annotated[str | None, about("Only the limits on this meter count.", "NAME")] = None
    dimensions: Annotated[
        dict[str, str] | None,
        about("Of that meter, for credit that is limited to some usage.", "DIMENSION=VALUE"),
    ] = None
    reserve: Annotated[str | None, about("Set so much money aside.", "AMOUNT")] = None
    reserve_quantity: Annotated[
        str | None, about("Set so much of the meter's quota aside.", "QUANTITY")
    ] = None
    request_id: Annotated[
        str | None, about("The event that has it ends the reservation.", "ID")
    ] = None
    expires_in: Annotated[
        str | None, about("When the reservation ends by itself. Default: 10m.", "DURATION")
    ] = None

    def run(self, books: "Books") -> "Check":
        return books.checks.check(**asdict(self))


class Release(Request):
    customer: Customer
    request_id: Annotated[str, about("That of the reservation.", "ID")]

    def run(self, books: "Books") -> bool:
        return books.checks.release(self.customer, self.request_id)
