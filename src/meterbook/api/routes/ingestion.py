"""The routes that a producer calls."""

from datetime import datetime
from typing import Annotated

from litestar import Response, post
from litestar.exceptions import PermissionDeniedException
from litestar.params import HeaderParameter, JSONBody, QueryParameter
from msgspec import Meta, Struct
from msgspec.structs import asdict

from meterbook.api import cloud_events
from meterbook.api.calls import Call
from meterbook.api.problems import PROBLEM_JSON, ProblemDetails
from meterbook.api.receiving import DELIVERS, receive, sender_of
from meterbook.core import codec, names
from meterbook.core.errors import Refused
from meterbook.events.sources import ProducersWord
from meterbook.ingest.deliveries.from_http import Delivery, Receipt

_MOST_SENT = 1 << 53


class Heartbeat(Struct, forbid_unknown_fields=True):
    at: Annotated[datetime, Meta(tz=True)] | None = None
    source: str | None = None  # only an admin key may name another than its own
    producer: str | None = None
    sent: Annotated[int, Meta(ge=0, le=_MOST_SENT)] = 0
    last: bool = False


class Heard(Struct, frozen=True):
    source: str
    position: datetime | None


@post("/events", status_code=200, opt=DELIVERS, summary="Deliver events")
async def deliver(
    request: Call,
    backfill: Annotated[str | None, QueryParameter(description="Stage them in it.")] = None,
    producer: Annotated[str | None, HeaderParameter(name="Meterbook-Producer")] = None,
    first: Annotated[int, HeaderParameter(name="Meterbook-First", ge=1, le=_MOST_SENT)] = 1,
) -> Receipt:
    """One event, an array, JSON Lines or CloudEvents. The answer comes once they are durable."""
    sender = sender_of(request, backfill)
    producer = None if producer is None else names.required(producer, "producer's id")
    delivery, receipt = await receive(
        request,
        lambda body: Delivery(
            sender, cloud_events.records_of(request.headers, body), producer, first
        ),
    )
    if not delivery.records or receipt.rejected < len(delivery.records):
        return receipt
    problem = ProblemDetails.of(422, f"every event was rejected: {receipt.problems[0].reason}")
    both = codec.encode({**asdict(problem), **asdict(receipt)})
    return Response(both, status_code=422, media_type=PROBLEM_JSON)  # type: ignore[return-value]


@post(
    "/heartbeats", status_code=200, sync_to_thread=True, needs="ingest", summary="Send a heartbeat"
)
def heartbeat(request: Call, data: JSONBody[Heartbeat | None] = None) -> Heard:
    """The sender's word that everything up to `at`, or up to now, has been acknowledged."""
    said, key = data or Heartbeat(), request.user
    if said.source not in (None, key.source) and not key.may("admin"):
        raise PermissionDeniedException(f"this key speaks only for the source {key.source}")
    source = names.required(said.source or key.source, "source name")
    if said.producer is None and (said.sent or said.last):
        raise Refused("`sent` and `last` go with a `producer`")
    word = None if said.producer is None else ProducersWord(said.producer, said.sent, said.last)
    positions = request.books.sources.heartbeat(source, said.at, word)
    return Heard(
        source, next(position.position for position in positions.sources if position.name == source)
    )


ROUTES = [deliver, heartbeat]
