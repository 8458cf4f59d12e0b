"""The page that says who decided what, and why."""

from litestar import Response, get

from meterbook.api.calls import Call
from meterbook.api.paging import Number, Text
from meterbook.audit.history import About
from meterbook.books import Books
from meterbook.console.sessions import page
from meterbook.console.tables import rows_for


@get("/history")
async def listed(
    request: Call, q: Text = None, customer: Text = None, before: Number = None
) -> Response[str]:
    about = About((q or "")[:500], customer)
    found = await request.heavy(Books.decisions, about, before=before, limit=rows_for(request) + 1)
    total = await request.heavy(Books.count_decisions, about)
    return page(request, "history.html", found=found, total=total, about=about, before=before)


ROUTES = [listed]
