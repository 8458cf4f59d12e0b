"""Keeps comparisons for a week, so that any server can page through one and download it.

They are rows of `shown`: a small one for each summary, and a large one for its differences.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from meterbook.core import codec
from meterbook.core.errors import NotFound
from meterbook.events import shown
from meterbook.events.store import rewritten
from meterbook.events.store.chain import Log
from meterbook.shadowing.report import Difference, Shadowed, Totals
from meterbook.storage import rows, schema

KEPT_FOR, MOST_KEPT = timedelta(days=7), 20
_SUMMARY, _DIFFERENCES = (f"{schema.SHADOW_SUBJECTS}{part} " for part in ("summary", "differences"))


class ShadowSummary(Struct, frozen=True, kw_only=True):
    id: str
    file: str
    customers: Sequence[str]  # if it was for only some
    actor: str
    at: datetime
    compared: int
    agree: int
    skipped: int
    totals: Sequence[Totals]

    @property
    def differ(self) -> int:
        return self.compared - self.agree

    @property
    def kept_until(self) -> datetime:
        return self.at + KEPT_FOR


def last_erasure(log: Log) -> int:
    """Note it before comparing, for `keep`."""
    with log.database.read() as tx:
        return rewritten.last_rewrite(tx)


def keep(log: Log, id: str, found: Shadowed, customers: Sequence[str], erasure: int) -> None:
    """It takes the place of any with the same id."""
    counts = {name: getattr(found, name) for name in ("file", "compared", "agree", "skipped")}
    summary = ShadowSummary(
        id=id, customers=customers, actor=log.actor, at=log.now(), totals=found.totals, **counts
    )
    bodies = {
        _SUMMARY + id: codec.encode(summary),
        _DIFFERENCES + id: codec.encode([*map(_without_data, found.differences)]),
    }
    with log.database.write() as tx:
        rewritten.refuse_if_rewritten(tx, erasure)
        others = [its for its in _summaries(tx) if its.id != id]
        staying = {its.id for its in others[: MOST_KEPT - 1] if its.kept_until > summary.at}
        going = {id, *(its.id for its in others)} - staying
        turn = (tx.scalar(select(func.max(schema.shown.c.turn))) or 0) + 1
        shown.forget(tx, *(part + its for its in going for part in (_SUMMARY, _DIFFERENCES)))
        row = {"actor": log.actor, "turn": turn}
        rows.add(tx, schema.shown, [row | {"subject": k, "body": its} for k, its in bodies.items()])


def summaries(log: Log) -> list[ShadowSummary]:
    """The newest first."""
    with log.database.read() as tx:
        return [its for its in _summaries(tx) if its.kept_until > log.now()]


def find(log: Log, id: str) -> tuple[ShadowSummary, list[Difference]]:
    with log.database.read() as tx:
        summary = next((its for its in _summaries(tx) if its.id == id), None)
        if not summary or summary.kept_until <= log.now():
            raise NotFound("that comparison is no longer kept; upload the file again")
        query = select(schema.shown.c.body).where(schema.shown.c.subject == _DIFFERENCES + id)
        return summary, codec.decode(tx.execute(query).scalar_one(), list[Difference])


def _summaries(tx: Connection) -> list[ShadowSummary]:
    columns = schema.shown.c
    query = select(columns.body).where(columns.subject.startswith(_SUMMARY))
    newest = tx.scalars(query.order_by(columns.turn.desc()))
    return [codec.decode(body, ShadowSummary) for body in newest]


def _without_data(difference: Difference) -> Difference:
    """An event's own page has its fields, and a copy here would outlive the retention period."""
    causes = [
        replace(cause, events=[replace(event, data={}) for event in cause.events])
        for cause in difference.causes
    ]
    return replace(difference, causes=causes)
