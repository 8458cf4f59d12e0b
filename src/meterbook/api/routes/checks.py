"""The routes that a gateway calls before it serves a request."""

from asyncio import to_thread

from litestar import post
from litestar.params import JSONBody
from msgspec import Struct
from msgspec.structs import asdict

from meterbook.api.calls import Call
from meterbook.core import names
from meterbook.limits.checks import Check
from meterbook.limits.questions import question_of
from meterbook.operations.checks import CheckRequest, Release


class Released(Struct, frozen=True):
    released: bool  # false if nothing was set aside any more


@post("/checks", status_code=200, needs="gateway", rechecks_key=True, summary="Check a request")
async def check(request: Call, data: JSONBody[CheckRequest]) -> Check:
    """Whether it may go ahead. It counts every event that was acknowledged over a second ago."""
    return await request.service.checker.check(question_of(**asdict(data)), request.user)


@post("/checks/release", status_code=200, needs="gateway", summary="Release a reservation")
async def release(request: Call, data: JSONBody[Release]) -> Released:
    released = await to_thread(data.run, request.books)
    request.service.checker.note_release(names.clean(data.customer))
    return Released(released)


ROUTES = [check, release]
