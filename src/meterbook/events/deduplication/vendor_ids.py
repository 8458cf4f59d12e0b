"""Other billers forget an id, and count it again. Such a reuse gets a stored id of its own."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection, select
from xxhash import xxh3_64_hexdigest

from meterbook.core import names
from meterbook.core.instants import MICROSECOND, from_micros, rfc3339, to_micros
from meterbook.events import sources
from meterbook.events.deduplication import keys
from meterbook.events.deduplication.attribution import VENDOR, Attributed
from meterbook.events.deduplication.versions import Versions
from meterbook.events.event import canonical_form, key_of, with_column
from meterbook.events.sources import LostArrivals
from meterbook.events.store import key_index
from meterbook.storage import rows
from meterbook.storage.schema import reused_ids

# How long each remembers an id, from when it accepted it.
_WINDOWS = {
    "stripe": timedelta(hours=24) // MICROSECOND,
    "openmeter": timedelta(days=32) // MICROSECOND,
    "metronome": timedelta(days=34) // MICROSECOND,
}
_BY_ID_AND_TIME = "lago"
_FORGETFUL = pa.array([*_WINDOWS, _BY_ID_AND_TIME])
_COLUMNS = [
    *("key", "fingerprint", "customer", "type", "id", "occurred_at", "data"),
    *("stamped", "ingested_at", VENDOR),
]
_LONGEST_SUFFIX = 64


class _Uses(Struct):
    """Of one id, within a customer and type."""

    said: Collection[tuple[int, str]]  # by its first event: the time and data of its versions
    accepted: dict[str, int]  # when each use was, by its stored id


def of_reused(tx: Connection, whose: Attributed) -> dict[int, str]:
    """The stored id of each event that reuses an id, or repeats a reuse; by its place."""
    batch = whose.batch
    if VENDOR not in batch.column_names:
        return {}
    places = pc.indices_nonzero(pc.is_in(batch[VENDOR], _FORGETFUL))
    if not len(places):
        return {}
    theirs = keys.with_full_keys(batch.take(places), [tx]).select(_COLUMNS)
    claims = {key: rest for key, *rest in key_index.find(tx, theirs["key"].combine_chunks())}
    copies = Counter(theirs["key"].to_pylist())
    if not claims and len(copies) == len(places):
        return {}
    events = {
        place: event
        for place, event in zip(places.to_pylist(), theirs.to_pylist(), strict=True)
        if place not in whose.ambiguous
        and (event["key"] in claims or copies[event["key"]] > 1)
        # By far the commonest repeat is of the first use, with the same time and spelling.
        and event["fingerprint"] not in claims.get(event["key"], ())[1:]
    }
    gap = sources.open_gap(tx) if events else None
    for event in events.values():
        event["accepted_at"] = _first_accepted(event["occurred_at"], event["ingested_at"], gap)
    known = _stored_uses(tx, events.values(), {key: seq for key, (seq, _) in claims.items()}, gap)
    renamed, new = {}, []
    for place, event in events.items():
        if (uses := known.get(event["key"])) is None:
            first = [(event["occurred_at"], event["data"])]
            known[event["key"]] = _Uses(first, {event["id"]: event["accepted_at"]})
        elif (stored_id := _stored_id(event, uses)) != event["id"]:
            renamed[place] = stored_id
            if event[VENDOR] in _WINDOWS and stored_id not in uses.accepted:
                uses.accepted[stored_id] = event["accepted_at"]
                use = {"key": event["key"], "accepted_at": event["accepted_at"]}
                new.append(use | {"stored_id": stored_id})
    rows.put(tx, reused_ids, new)
    return renamed


def _first_accepted(occurred_at: int, ingested_at: int, gap: LostArrivals | None) -> int:
    """What a restore lost is sent again all at once, so its own times stand for its arrivals."""
    if gap and occurred_at <= to_micros(gap.end) < ingested_at:
        return max(occurred_at, to_micros(gap.start))
    return ingested_at


def _stored_id(event: Mapping[str, Any], uses: _Uses) -> str:
    """The id of the stored event that this one repeats, or else a new one."""
    given, at = event["id"], event["occurred_at"]
    at_that_time = [] if event["stamped"] else [data for time, data in uses.said if time == at]
    if event[VENDOR] == _BY_ID_AND_TIME:
        return given if event["stamped"] or at_that_time else _own_id(given, at)
    content = canonical_form(event["data"])
    if content in map(canonical_form, at_that_time):
        return str(given)
    # The same id and time with other data is one more use too, once the window has passed.
    own = _own_id(given, at, "" if event["stamped"] else f"~{xxh3_64_hexdigest(content)}")
    if own in uses.accepted:
        return own
    latest = max(uses.accepted, key=uses.accepted.__getitem__)
    is_remembered = event["accepted_at"] - uses.accepted[latest] < _WINDOWS[event[VENDOR]]
    return latest if is_remembered else own


def _own_id(given: str, at: int, more: str = "") -> str:
    if len(given) > (longest := names.LONGEST_ID - _LONGEST_SUFFIX):
        given = given[: longest - 16] + xxh3_64_hexdigest(given.encode())
    return f"{given}@{rfc3339(from_micros(at))}{more}"


def _stored_uses(
    tx: Connection,
    events: Collection[Mapping[str, Any]],
    origins: Mapping[bytes, int],
    gap: LostArrivals | None,
) -> dict[bytes, _Uses]:
    claimed = {event["key"]: event for event in events if event["key"] in origins}
    versions, reuses = Versions([tx]), defaultdict[bytes, dict[str, int]](dict)
    versions.load(
        [origins[key] for key in claimed], {event["customer"] for event in claimed.values()}
    )
    for row in rows.among(tx, select(reused_ids), reused_ids.c.key, claimed):
        reuses[row.key][row.stored_id] = row.accepted_at
    found = {}
    for key, event in claimed.items():
        first = versions.get(origins[key], event["customer"])
        found[key] = _Uses(
            [(first.first_at, first.first_data), (first.occurred_at, first.data)],
            {event["id"]: _first_accepted(first.first_at, first.accepted_at, gap)} | reuses[key],
        )
    return found


def with_ids(batch: pa.Table, ids: Mapping[int, str]) -> pa.Table:
    """The batch with other ids at some places."""
    spelled = [ids.get(place, old) for place, old in enumerate(batch["id"].to_pylist())]
    batch = with_column(batch, "key", pa.array(map(key_of, spelled), pa.binary()))
    return with_column(batch, "id", pa.array(spelled, pa.string()))


def latest_use(tx: Connection, customer: str, kind: str, given: str) -> str:
    """The stored id under which an id was last accepted."""
    columns, key = reused_ids.c, keys.full_key(tx, customer, kind, given)
    query = select(columns.stored_id).where(columns.key == key)
    return tx.scalar(query.order_by(columns.accepted_at.desc()).limit(1)) or given
