"""What the chain says of the entries that an erasure or a retention period has changed.

The checksums of the chain stay as they were, since documents hold them. Instead, the decision that
made a change lists a new digest for each thing that it changed, and is itself in the chain.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, func, select

from meterbook.core import codec
from meterbook.core.errors import Refused
from meterbook.storage.schema import archived_batches, batches, decisions

ERASURE, DELETION = "events.erase", "events.delete"
_IS_A_REWRITE = decisions.c.kind.in_([ERASURE, DELETION])


class Digested(Struct, frozen=True, array_like=True):
    """The events of a batch, or of a run of batches, that are not in the stream's archive."""

    first_seq: int
    last_seq: int
    events: int
    digest: str


class Rewritten(Struct, frozen=True):
    """The part of a decision's detail that lists the new digests."""

    batches: list[Digested] = []
    archived: dict[int, str] = {}  # by last seq
    decisions: dict[int, str] = {}  # by seq


def last_rewrite(tx: Connection) -> int:
    return int(tx.scalar(select(func.max(decisions.c.seq)).where(_IS_A_REWRITE)) or 0)


def refuse_if_rewritten(tx: Connection, since: int) -> None:
    if last_rewrite(tx) > since:
        raise Refused("events were erased or deleted meanwhile, so this did nothing; run it again")


def in_force(tx: Connection) -> Rewritten:
    """All the decisions' together. A run of batches takes the place of earlier ones inside it."""
    query = select(decisions.c.detail).where(_IS_A_REWRITE).order_by(decisions.c.seq.desc())
    runs, archived, changed = list[Digested](), dict[int, str](), dict[int, str]()
    for detail in tx.scalars(query):
        listed = codec.decode(detail, Rewritten)
        for run in listed.batches:
            if not _is_covered(run.last_seq, runs):
                insort(runs, run, key=_last_seq)
        archived, changed = listed.archived | archived, listed.decisions | changed
    return Rewritten(runs, archived, changed)


def digests(tx: Connection, first_seq: int = 0, last_seq: int = 1 << 62) -> list[Digested]:
    """What the events in the books must match, in order: all that overlap the seqs."""
    runs = in_force(tx).batches
    query = select(*batches.c["first_seq", "last_seq", "events", "digest"]).where(
        batches.c.last_seq >= first_seq,
        batches.c.first_seq <= last_seq,
        batches.c.last_seq.not_in(select(archived_batches.c.last_seq)),
    )
    whole = [Digested(*row) for row in tx.execute(query) if not _is_covered(row.last_seq, runs)]
    overlapping = (run for run in runs if run.last_seq >= first_seq and run.first_seq <= last_seq)
    return sorted([*whole, *overlapping], key=_last_seq)


def is_linked(previous: str, entry: Mapping[str, Any], changed: Mapping[int, str]) -> bool:
    """Whether a row of `batches` or `decisions` follows the checksum before it."""
    if entry.get("seq") in changed:
        return codec.checksum(previous, entry) == changed[entry["seq"]]
    row = {name: value for name, value in entry.items() if name != "checksum"}
    return bool(codec.checksum(previous, row) == entry["checksum"])


def _last_seq(run: Digested) -> int:
    return run.last_seq


def _is_covered(seq: int, runs: list[Digested]) -> bool:
    at = bisect_left(runs, seq, key=_last_seq)
    return at < len(runs) and runs[at].first_seq <= seq
