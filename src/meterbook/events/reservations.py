"""What checks have set aside for requests. The commit that stores a request's event ends it."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection, bindparam, delete, select

from meterbook.core import codec
from meterbook.core.decimals import plain
from meterbook.core.instants import to_micros
from meterbook.events.store.chain import Log
from meterbook.storage import rows
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import reservations

OPEN = 1 << 62  # in place of the seq that ended it
# For so long after its event has come, a request can reserve nothing.
REMEMBERED_FOR = timedelta(hours=1)
_MOST_REMEMBERED = 30_000  # of one batch; a larger one is history, which no gateway asks about
_FORGOTTEN_AT_ONCE = 5_000

_columns = reservations.c
_UNCOUNTED = select(reservations).where(
    _columns.ended_seq > bindparam("cut"),
    _columns.expires_at > bindparam("now"),
    _columns.payer.is_not(None),
)

# A customer, and the id of one of their requests.
RequestKey = tuple[str, str]


class Reservation(Struct, frozen=True, gc=False):
    customer: str
    request_id: str
    payer: str
    amount: Decimal
    meter: str | None
    quantity: Decimal  # of that meter
    dimensions: Mapping[str, str]
    expires_at: int
    ended_seq: int = OPEN


def uncounted(
    tx: Connection, cut: int, now: datetime, payers: Collection[str] | None = None
) -> dict[str, list[Reservation]]:
    """By payer. One that has ended still counts for a reader whose cut is before its event."""
    found: dict[str, list[Reservation]] = {}
    for row in rows.among(
        tx, _UNCOUNTED.params(cut=cut, now=to_micros(now)), _columns.payer, payers
    ):
        request_id, customer, ended_seq, expires_at, payer, amount, meter, quantity, named = row
        dimensions = codec.decode(named, dict[str, str]) if named else {}
        held = Decimal(amount), meter, Decimal(quantity), dimensions, expires_at, ended_seq
        found.setdefault(payer, []).append(Reservation(customer, request_id, payer, *held))
    return found


def reported(tx: Connection, request_ids: Collection[str]) -> set[RequestKey]:
    """Those whose event has come."""
    query = select(_columns.customer, _columns.request_id).where(_columns.ended_seq + 0 < OPEN)
    return {(row[0], row[1]) for row in rows.among(tx, query, _columns.request_id, request_ids)}


def save(tx: Connection, made: Iterable[Reservation]) -> None:
    stored = [
        {name: getattr(reservation, name) for name in Reservation.__struct_fields__}
        | {"amount": plain(reservation.amount), "quantity": plain(reservation.quantity)}
        | {"dimensions": codec.encode(reservation.dimensions) if reservation.dimensions else None}
        for reservation in made
    ]
    rows.put(tx, reservations, stored)


def release(tx: Connection, customer: str, request_id: str, now: datetime) -> bool:
    """False if nothing was set aside any more."""
    its = _columns.request_id == request_id, _columns.customer == customer
    is_open = _columns.ended_seq + 0 == OPEN, _columns.expires_at > to_micros(now)
    return bool(tx.execute(delete(reservations).where(*its, *is_open)).rowcount)


def end(tx: Connection, events: pa.Table, cut: int, now: datetime) -> None:
    """For the requests of some events, which the log holds by that cut."""
    if (ids := events["request_id"]).null_count == len(ids):
        return
    if len(ids) > _MOST_REMEMBERED:
        held = tx.scalars(select(_columns.request_id).where(_columns.ended_seq == OPEN)).all()
        events = events.filter(pc.is_in(ids, pa.array(held, pa.string())))
    keys = zip(events["request_id"].to_pylist(), events["customer"].to_pylist(), strict=True)
    until = to_micros(now + REMEMBERED_FOR)
    ended = [
        {"request_id": request_id, "customer": customer, "ended_seq": cut, "expires_at": until}
        for request_id, customer in sorted({key for key in keys if key[0]})
    ]
    if ended:
        _ending(tx.dialect.name).run(tx, ended)


@cache
def _ending(dialect: str) -> Prepared:
    statement = rows.insert_into(dialect, reservations)
    ending = statement.on_conflict_do_update(
        index_elements=reservations.primary_key,
        set_={name: statement.excluded[name] for name in ("ended_seq", "expires_at")},
        where=_columns.ended_seq == OPEN,
    )
    return Prepared(ending, ["request_id", "customer", "ended_seq", "expires_at"])


def forget_old(log: Log) -> None:
    key = _columns.request_id, _columns.customer
    is_old = _columns.expires_at <= to_micros(log.now())
    with log.database.read() as tx:
        old = tx.execute(select(*key).where(is_old).order_by(*key)).all()
    same = (column == bindparam(f"its_{column.name}") for column in key)
    forgetting = delete(reservations).where(*same, is_old)
    for start in range(0, len(old), _FORGOTTEN_AT_ONCE):
        some = old[start : start + _FORGOTTEN_AT_ONCE]
        with log.database.write() as tx:
            tx.execute(forgetting, [{"its_request_id": a, "its_customer": b} for a, b in some])
        log.database.give_way()
