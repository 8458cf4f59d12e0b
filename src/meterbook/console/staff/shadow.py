"""The pages that compare another biller's invoices with ours."""

import re
from asyncio import to_thread
from dataclasses import replace
from hashlib import sha256
from typing import Any

from litestar import Response, get, post
from litestar.datastructures import UploadFile

from meterbook.api.calls import Call
from meterbook.api.paging import AfterNumber, Id, Name
from meterbook.api.uploads import LARGEST_BODY
from meterbook.books import Books
from meterbook.console.forms import field, submitted
from meterbook.console.pages import go_to, under
from meterbook.console.refusals import RefusedForm
from meterbook.console.sessions import HOME, page
from meterbook.console.tables import rows_for
from meterbook.core import codec
from meterbook.core.errors import NotFound, Refused
from meterbook.operations.finance import ShadowUpload
from meterbook.shadowing.kept import KEPT_FOR, MOST_KEPT
from meterbook.shadowing.uploads import Upload

# The readers of files name a command's options. The form has a field for each.
_ON_THE_FORM = {
    r"--map customer=COLUMN": "“Customer column”",
    r"--map period_start=COLUMN": "“Period start column”",
    r"--map total=COLUMN": "“Total column”",
    r"--decimal \. or --decimal ,": "“Decimal mark”",
    r"--date-order dmy or --date-order mdy": "“Order of dates”",
    r"(?<=as in )--\w+ |(?<=or )--encoding ": "",
    r"--timezone": "“Time zone”",
    r"--encoding": "“Encoding”",
    r"--sheet": "“Sheet”",
    r"--date-order": "“Order of dates”",
    r"--decimal": "“Decimal mark”",
    r"name its columns with --header": "give it a first row that names its columns",
}


async def _front(request: Call, refused: RefusedForm) -> Response[str]:
    kept = await to_thread(request.books.kept_shadows)
    limits = {"megabytes": LARGEST_BODY >> 20, "days": KEPT_FOR.days, "most": MOST_KEPT}
    return page(
        request, "finance/shadows.html", refused.status, kept=kept, limits=limits, refused=refused
    )


@get("/shadow")
async def listed(request: Call) -> Response[str]:
    return await _front(request, RefusedForm())


async def _upload(request: Call) -> Upload:
    file = (await request.form()).get("file")
    if not (isinstance(file, UploadFile) and file.filename):
        raise Refused("choose the other biller's file")
    return Upload(file.filename, await file.read())


@post("/shadow", needs="approve")
async def compare(request: Call) -> Response[str]:
    try:
        form, upload = await submitted(request, ShadowUpload), await _upload(request)
        # The same from the same page has the same id, so a double click keeps one comparison.
        sent = await field(request, "csrf"), form, upload.name, sha256(upload.content).hexdigest()
        await request.heavy(form.run, name := codec.checksum(sent)[:16], upload)
    except Refused as error:
        refused = await RefusedForm.of(request, "shadow", error)
        return await _front(request, replace(refused, cause=_for_the_form(refused.cause)))
    return go_to(under(HOME, "shadow", name))


def _for_the_form(message: str) -> str:
    for option, label in _ON_THE_FORM.items():
        message = re.sub(option, label, message)
    return message


def _comparison(books: Books, id: str, after: int, rows: int) -> dict[str, Any]:
    summary, differences = books.kept_shadow(id)
    return {"summary": summary, "differences": [*enumerate(differences, 1)][after : after + rows]}


@get("/shadow/{id:str}")
async def shown(request: Call, id: Name, after: AfterNumber = 0) -> Response[str]:
    found = await request.heavy(_comparison, id, after, rows_for(request))
    return page(request, "finance/shadow.html", after=after, **found)


@get("/shadow/{id:str}/{place:int}")
async def difference(request: Call, id: Name, place: Id) -> Response[str]:
    found = await request.heavy(_comparison, id, place - 1, 1) if place else None
    if not (found and found["differences"]):
        raise NotFound(f"that comparison has no difference {place}")
    _, its = found["differences"][0]
    return page(
        request, "finance/shadow_difference.html", summary=found["summary"], place=place, its=its
    )


ROUTES = [listed, compare, shown, difference]
