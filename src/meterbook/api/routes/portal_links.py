"""The routes by which an app sends its customers to the portal."""

from litestar import get, post
from litestar.params import JSONBody

from meterbook.access.portal import NewPortalLink, PortalLink
from meterbook.api.calls import Call
from meterbook.api.paging import PAGE, AfterNumber, Id, Limit, OneCustomer, Page, by_number
from meterbook.operations.access import LinkRequest


@post("/portal-links", status_code=200, sync_to_thread=True, needs="approve", summary="Make a link")
def make_link(request: Call, data: JSONBody[LinkRequest]) -> NewPortalLink:
    return data.run(request.books)


@get("/portal-links", sync_to_thread=True, needs="read", summary="List the links that work")
def list_links(
    request: Call, customer: OneCustomer = None, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[PortalLink]:
    return by_number(request.books.portal.list(customer), after, limit, lambda link: link.id)


@post(
    "/portal-links/{link:int}/revoke",
    status_code=204,
    sync_to_thread=True,
    needs="approve",
    summary="Revoke a link",
)
def revoke_link(request: Call, link: Id) -> None:
    request.books.portal.revoke(link)


ROUTES = [make_link, list_links, revoke_link]
