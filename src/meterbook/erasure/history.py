"""Takes erased values out of decisions. Each keeps its place and its checksum in the chain."""

from typing import Any

from sqlalchemy import Connection, select, update

from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.erasure.details import Changes
from meterbook.erasure.texts import Texts
from meterbook.events.store import integrity, rewritten
from meterbook.storage.schema import decisions
from meterbook.storage.wiping import unguarded


def erase(tx: Connection, texts: Texts, changes: Changes | None) -> dict[int, str]:
    """Gives the new digests, which a decision in the same transaction must list."""
    with tx.execute(select(decisions).execution_options(yield_per=1_000)) as found:
        pairs = ((row._asdict(), _erased(row, texts, changes)) for row in found)
        changed = [(old, new) for old, new in pairs if old | new != old]
    earlier, digests = rewritten.in_force(tx).decisions, {}
    with unguarded(tx, decisions):
        for old, new in changed:
            previous = integrity.checksum_before(tx, seq := old["seq"])
            if not rewritten.is_linked(previous, old, earlier):
                raise Damaged(
                    f"decision {seq} is not the one that was recorded, so nothing was changed;"
                    " run `meterbook verify`"
                )
            tx.execute(update(decisions).where(decisions.c.seq == seq), new)
            digests[seq] = codec.checksum(previous, old | new)
    return digests


def _erased(row: Any, texts: Texts, changes: Changes | None) -> dict[str, str | None]:
    scrub = texts.scrubber_for(row.summary, row.detail, row.reason)
    summary, detail = row.summary, row.detail
    if changes:
        summary, detail = changes.in_summary(summary), changes.in_json(detail)
    return {
        "summary": scrub(summary),
        "reason": row.reason and scrub(row.reason),
        "detail": texts.in_json(detail, scrub),
    }
