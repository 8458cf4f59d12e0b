"""What was delivered but did not enter the log: rejects, conflicts and duplicates."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, exists, func, select

from meterbook.core import codec
from meterbook.core.instants import from_micros
from meterbook.events.deduplication.deduplicator import Delivered
from meterbook.events.deduplication.versions import Version
from meterbook.events.event import Reject, canonical_form, fingerprint_of
from meterbook.events.store import chain
from meterbook.events.trimmed_rejects import trimmed
from meterbook.events.trimming import trimming_of
from meterbook.storage import rows
from meterbook.storage.schema import conflicts, imports, rejects, repeats, revisions, voided_imports

DISMISSAL = "events.dismiss"
_REJECTS = (
    select(rejects, imports.c.file)
    .join(imports, imports.c.id == rejects.c.import_id)
    .order_by(rejects.c.id)
)


class KeptReject(Struct, frozen=True):
    import_id: int = msgspec.field(name="import")
    file: str
    row: int
    ingested_at: datetime
    reason: str
    content: str


class KeptConflict(Struct, frozen=True):
    import_id: int = msgspec.field(name="import")
    file: str
    row: int
    ingested_at: datetime
    customer: str
    type: str
    id: str
    occurred_at: datetime
    data: dict[str, Any]
    standing_seq: int  # of the event's first version
    standing_occurred_at: datetime
    standing_data: dict[str, Any]

    @property
    def difference(self) -> str:
        old = {**self.standing_data, "occurred_at": self.standing_occurred_at}
        new = {**self.data, "occurred_at": self.occurred_at}
        return "; ".join(
            f"{key}: {codec.encode(old.get(key))} -> {codec.encode(new.get(key))}"
            for key in {**old, **new}
            if canonical_form(codec.encode({key: old.get(key)}))
            != canonical_form(codec.encode({key: new.get(key)}))
        )


def keep_rejects(tx: Connection, found: Sequence[Reject], import_id: int, now: datetime) -> None:
    if found:
        if trimming := trimming_of(tx, head := chain.head_of(tx)):
            found = [trimmed(reject, trimming) for reject in found]
        arrival = {"import_id": import_id, "seq": head.seq, "ingested_at": now}
        rows.add_numbered(
            tx, rejects, [msgspec.structs.asdict(reject) | arrival for reject in found]
        )


def keep_conflicts(tx: Connection, found: Sequence[tuple[Delivered, Version]], seq: int) -> None:
    """Keep the latest delivery of each differing version."""
    kept = [
        {
            "origin": standing.origin,
            "fingerprint": fingerprint_of(event.occurred_at, canonical_form(event.data)),
            "import_id": event.import_id,
            "row": event.row,
            "seq": seq,
            "ingested_at": from_micros(event.ingested_at),
            "customer": event.customer,
            "type": event.type,
            "event_id": event.id,
            "occurred_at": from_micros(event.occurred_at),
            "data": event.data,
            "standing_at": from_micros(standing.occurred_at),
            "standing_data": standing.data,
        }
        for event, standing in found
    ]
    rows.put(
        tx, conflicts, list({(row["origin"], row["fingerprint"]): row for row in kept}.values())
    )


def keep_repeats(tx: Connection, found: Sequence[tuple[Delivered, int]]) -> None:
    by_import = defaultdict(list)
    for event, origin in found:
        by_import[event.import_id].append(origin)
    kept = [
        {
            "import_id": import_id,
            "first_seq": min(seqs),
            "last_seq": max(seqs),
            "seqs": msgspec.msgpack.encode(sorted(seqs)),
        }
        for import_id, seqs in by_import.items()
    ]
    rows.add_numbered(tx, repeats, kept)


def repeated_by_others(
    tx: Connection, import_id: int, last_seq: int
) -> Iterator[tuple[int, list[int]]]:
    """Other imports, each with events up to `last_seq` that it delivered again."""
    theirs = (repeats.c.import_id != import_id) & (repeats.c.first_seq <= last_seq)
    for row in tx.execute(select(repeats).where(theirs)):
        yield row.import_id, msgspec.msgpack.decode(row.seqs)


def every_repeat(tx: Connection) -> Iterator[tuple[list[int], bool]]:
    """Events' seqs, once for each time that they came again, by batch.

    Each batch comes with whether it is of a file that had been imported whole before.
    """
    earlier = imports.alias()
    is_again = exists().where(earlier.c.digest == imports.c.digest, earlier.c.id < imports.c.id)
    query = select(repeats.c.seqs, is_again).join(imports, imports.c.id == repeats.c.import_id)
    standing = query.where(imports.c.id.not_in(select(voided_imports.c.import_id)))
    for seqs, is_whole_file in tx.execute(standing):
        yield msgspec.msgpack.decode(seqs), bool(is_whole_file)


def list_rejects(
    tx: Connection, import_id: int | None, dismissed: bool, limit: int | None, skip: int = 0
) -> list[KeptReject]:
    which = [rejects.c.import_id == import_id] * (import_id is not None)
    query = _REJECTS.where(*which, *[] if dismissed else [_open_rejects(tx)])
    return [*map(_reject, tx.execute(query.limit(limit).offset(skip)))]


def _reject(row: Any) -> KeptReject:
    content = row.content.decode(errors="replace")
    return KeptReject(row.import_id, row.file, row.row, row.ingested_at, row.reason, content)


def rejects_with_id(tx: Connection, event_id: str) -> Iterator[KeptReject]:
    """Dismissed ones too. A rejected row has no fields yet, so any of its values may be its id."""
    own = event_id.rpartition("|")[2] or event_id  # a CloudEvent's comes after its source
    spelled = codec.encode(own)[1:-1].encode()
    if tx.dialect.name == "sqlite":  # whose LIKE may ignore blobs
        holds = func.instr(rejects.c.content, spelled) > 0
    else:
        holds = func.pg_catalog.position(rejects.c.content, spelled) > 0
    is_whole = re.compile(rf"(?<![\w.-]){re.escape(spelled.decode())}(?![\w.-])").search
    for reject in map(_reject, tx.execute(_REJECTS.where(holds))):
        try:
            values = msgspec.json.decode(reject.content, type=dict[str, msgspec.Raw]).values()
            has_it = any(bytes(value).strip(b'" ') == spelled for value in values)
        except (msgspec.DecodeError, RecursionError):  # as a line that is cut short
            has_it = bool(is_whole(reject.content))
        if has_it:
            yield reject


def list_conflicts(
    tx: Connection,
    import_id: int | None,
    settled: bool,
    limit: int | None,
    skip: int = 0,
    *,
    customers: Collection[str] | None = None,
    event_id: str | None = None,
) -> list[KeptConflict]:
    query = select(conflicts, imports.c.file).join(imports, imports.c.id == conflicts.c.import_id)
    if import_id is not None:
        query = query.where(conflicts.c.import_id == import_id)
    if customers is not None:
        query = query.where(conflicts.c.customer.in_(customers))
    if event_id is not None:
        query = query.where(conflicts.c.event_id == event_id)
    if not settled:
        query = query.where(_open_conflicts(tx))
    return [
        KeptConflict(
            *(r.import_id, r.file, r.row, r.ingested_at),
            *(r.customer, r.type, r.event_id, r.occurred_at, codec.decode_exact(r.data)),
            *(r.origin, r.standing_at, codec.decode_exact(r.standing_data)),
        )
        for r in tx.execute(
            query.order_by(conflicts.c.import_id, conflicts.c.row).limit(limit).offset(skip)
        )
    ]


def rejects_by_import(tx: Connection) -> dict[int, int]:
    counted = select(rejects.c.import_id, func.count()).group_by(rejects.c.import_id)
    return dict(tx.execute(counted).all())


def open_counts(tx: Connection) -> tuple[int, int]:
    """How many rejects, and how many conflicts, nobody has dealt with."""
    count = select(func.count())
    return (
        tx.execute(count.select_from(rejects).where(_open_rejects(tx))).scalar_one(),
        tx.execute(count.select_from(conflicts).where(_open_conflicts(tx))).scalar_one(),
    )


def open_state(tx: Connection) -> tuple[int, int, int]:
    """It changes whenever a reject or a conflict is added to those that are open."""
    last_reject = tx.scalar(select(func.max(rejects.c.id)).where(_open_rejects(tx))) or 0
    return (*open_counts(tx), int(last_reject))


def _open_rejects(tx: Connection) -> ColumnElement[bool]:
    return rejects.c.seq >= chain.last_decision(tx, DISMISSAL)


def _open_conflicts(tx: Connection) -> ColumnElement[bool]:
    """A conflict is settled once its event has been corrected or voided."""
    revised = exists().where(
        revisions.c.origin == conflicts.c.origin,
        revisions.c.seq > conflicts.c.seq,
        revisions.c.import_id.is_(None)
        | revisions.c.import_id.not_in(select(voided_imports.c.import_id)),
    )
    return ~revised & (conflicts.c.seq >= chain.last_decision(tx, DISMISSAL))
