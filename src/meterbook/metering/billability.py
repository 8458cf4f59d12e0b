"""Whether a late event is billed: the age bound and waivers, stated once, as SQL."""

from collections.abc import Collection, Sequence
from enum import IntEnum

import msgspec
import pyarrow as pa
from msgspec import Struct

from meterbook.core.runtime.duckdb_sessions import duckdb_session
from meterbook.events.dry_runs import FIRST_DRY_RUN_SEQ

_SEQS = pa.list_(pa.int64())
_WAIVER = pa.struct(
    {"after": pa.int64(), "through": pa.int64(), "spared": _SEQS, "age_cut": pa.int64()}
)


class Billability(IntEnum):
    """Why an event is billed or not, in the order that unbilled usage is priced."""

    BILLABLE = 0
    TOO_OLD = 1
    WAIVED = 2
    STAGED = 3


class Waiver(Struct, frozen=True):
    """The events whose first version came after one seq and by another."""

    after: int
    through: int
    spared: tuple[int, ...] = ()  # those among them that had been corrected or voided
    age_cut: int | None = None  # events that were then too old were not billable, so not waived
    made_at: int | None = None  # the cut, where that is later than `through`


class Bounds(Struct, frozen=True):
    """What keeps a closed period's late events from being billed.

    A correction is judged by when its event's first version arrived.
    """

    age_cut: int | None = None  # None until the age bound is reached
    waivers: tuple[Waiver, ...] = ()
    # Corrections that brought an event here from another time. No waiver here was about them.
    moved_in: tuple[int, ...] = ()
    # Those of them that were billable where they came from. They are never too old.
    ageless: tuple[int, ...] = ()


# An event's `Billability`, from its own columns and those of `bounds_columns`.
_ORIGIN = "coalesce(corrects, seq)"
_WAIVED = f"""w.after < {_ORIGIN} AND {_ORIGIN} <= w.through
    AND NOT list_contains(w.spared, {_ORIGIN})
    AND (backfill OR w.age_cut IS NULL OR {_ORIGIN} <= w.age_cut)"""
BILLABILITY = f"""CASE
    WHEN seq > {FIRST_DRY_RUN_SEQ} THEN {Billability.STAGED}
    WHEN {_ORIGIN} > age_cut AND NOT backfill AND NOT list_contains(ageless, seq)
        THEN {Billability.TOO_OLD}
    WHEN waivers IS NOT NULL AND len(list_filter(waivers, lambda w: {_WAIVED})) > 0
        AND NOT list_contains(moved_in, seq)
        THEN {Billability.WAIVED}
    ELSE {Billability.BILLABLE} END"""


def bounds_columns(every: Sequence[Bounds]) -> dict[str, pa.Array]:
    waivers = [msgspec.to_builtins(bounds.waivers) or None for bounds in every]
    return {
        "age_cut": pa.array([bounds.age_cut for bounds in every], pa.int64()),
        "moved_in": pa.array([bounds.moved_in for bounds in every], _SEQS),
        "ageless": pa.array([bounds.ageless for bounds in every], _SEQS),
        "waivers": pa.array(waivers, pa.list_(_WAIVER)),
    }


def is_measured(billability: str) -> str:
    """Whether its query measures an event. Staged events are there only when they are wanted."""
    return f"({billability} <= up_to OR {billability} = {Billability.STAGED})"


def billable_among(seqs: Collection[int], bounds: Bounds) -> set[int]:
    """Of some events' first versions, which came in no backfill."""
    if not seqs:
        return set()
    with duckdb_session() as session:
        session.register("firsts", pa.table({"seq": pa.array(list(seqs), pa.int64())}))
        session.register("bounds", pa.table(bounds_columns([bounds])))
        events = "SELECT *, NULL::BIGINT AS corrects, false AS backfill FROM firsts, bounds"
        query = f"SELECT seq FROM ({events}) WHERE {BILLABILITY} = {Billability.BILLABLE}"
        return {seq for (seq,) in session.execute(query).fetchall()}
