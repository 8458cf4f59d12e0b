"""The page that says what a void would do, and the void itself."""

from typing import Any

from litestar import Response, get, post

from meterbook.api.calls import Call
from meterbook.api.paging import Name
from meterbook.api.problems import problem_of
from meterbook.books import Books
from meterbook.console.forms import once, submitted
from meterbook.console.pages import under
from meterbook.console.refusals import RefusedForm
from meterbook.console.remedies import on_a_form
from meterbook.console.sessions import HOME, page
from meterbook.core.errors import Refused
from meterbook.invoicing.documents.rendering.sheet import sheet_of
from meterbook.operations.finance import PreviewedVoid


def _confirmation(books: Books, number: str) -> dict[str, Any]:
    found = {"invoice": books.invoices.show(number), "related": books.invoices.related(number)}
    try:
        preview = books.void_preview(number)
    except Refused as error:
        return found | {"preview": None, "why_not": problem_of(error, on_a_form).detail}
    return found | {"preview": preview, "sheets": [sheet_of(its, {}) for its in preview.documents]}


@get("/invoices/{number:str}/void")
async def confirm(request: Call, number: Name) -> Response[str]:
    found = await request.heavy(_confirmation, number)
    return page(request, "finance/void.html", refused=RefusedForm(), **found)


@post("/invoices/{number:str}/void", needs="approve")
async def void(request: Call, number: Name) -> Response[str]:
    try:
        return await once(request, _voided, await submitted(request, PreviewedVoid), number)
    except Refused as error:
        refused = await RefusedForm.of(request, "void", error)
    found = await request.heavy(_confirmation, number)
    return page(request, "finance/void.html", refused.status, refused=refused, **found)


def _voided(books: Books, form: PreviewedVoid, number: str) -> str:
    sent = [its for its in form.run(books, number).documents if its.kind != "statement"]
    first = next((its.number for its in sent), None)
    return under(HOME, "invoices", number, issued=first, count=len(sent))


ROUTES = [confirm, void]
