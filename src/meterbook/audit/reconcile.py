"""Compares everything that is stored with what it should be, and mends what is only derived."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.audit import differences
from meterbook.audit.differences import Difference
from meterbook.core import codec
from meterbook.core.decimals import ZERO
from meterbook.core.errors import Damaged, NotFound
from meterbook.events.store import archived
from meterbook.events.store.chain import Log
from meterbook.invoicing.close import schedule
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.late_usage import reviews
from meterbook.metering import rollups
from meterbook.storage import rows
from meterbook.storage.database import Database
from meterbook.storage.schema import reconciliations

_WAITS = (0, 1, 2, 4)  # seconds before each rebuild of a wrong rollup
MOST_READ_DAILY = 100_000_000  # archived events; of more, each day's run reads another sample


class Reconciliation(Struct, frozen=True):
    id: int
    at: datetime
    actor: str
    diffs: Sequence[Difference]


def reconcile(
    log: Log,
    threshold: Decimal | None,
    sleep: Callable[[float], None] = time.sleep,
    downstream: Iterable[tuple[str, str | None, str]] = (),
    scheduled: bool = False,
) -> Reconciliation:
    """`downstream` is where payment processors differ: the place, ours, and theirs."""
    database = log.database
    with database.read() as tx:
        raw = not scheduled or archived.latest(tx)[1] <= MOST_READ_DAILY
    found = list(differences.of_documents(database, raw))
    checks: dict[str, Iterable[Difference]] = {
        "the ledger": differences.of_ledger(database),
        "the receivables": differences.of_receivables(database, log.now()),
        "the counts": differences.of_counts(database),
        "the producers": differences.of_producers(database),
        "the rollups": _mended_rollups(database, sleep, raw),
        "the summaries": () if raw else differences.of_summaries(database, log.now().toordinal()),
        "the payment processors": (
            Difference(kind="processor", where=where, stored=theirs, recomputed=ours)
            for where, ours, theirs in downstream
        ),
    }
    for what, check in checks.items():
        try:
            found.extend(check)
        except Damaged as error:
            found.append(
                Difference(kind="log", where=what, stored=f"not checked: {error}", recomputed=None)
            )
    with database.write() as tx:
        schedule.forget(tx)  # it is derived, and a fault in it must not outlast a day
        diffs = [_reviewed(tx, difference, threshold, log.now()) for difference in found]
        run = Reconciliation(rows.next_id(tx, reconciliations), log.now(), log.actor, diffs)
        rows.add(tx, reconciliations, [{"id": run.id, "body": codec.encode(run)}])
    return run


def runs(database: Database) -> list[Reconciliation]:
    query = select(reconciliations.c.body).order_by(reconciliations.c.id)
    with database.read() as tx:
        return [codec.decode(body, Reconciliation) for body in tx.scalars(query)]


def _mended_rollups(
    database: Database, sleep: Callable[[float], None], raw: bool
) -> Iterator[Difference]:
    rollups.refresh(database)
    found = list(differences.of_rollups(database, raw=raw))
    wrong = {piece for piece, _ in found}
    for wait in _WAITS:
        if wrong:
            sleep(wait)
            rollups.refresh(database, rebuild=wrong)
            wrong = {piece for piece, _ in differences.of_rollups(database, wrong, raw)}
    for piece, difference in found:
        yield replace(
            difference,
            done=f"still wrong after {len(_WAITS)} rebuilds" if piece in wrong else "rebuilt",
        )


def _reviewed(
    tx: Connection, difference: Difference, threshold: Decimal | None, now: datetime
) -> Difference:
    if difference.amount is None or difference.document is None:
        return difference
    try:
        document = invoices.find(tx, difference.document)
    except (NotFound, Damaged):
        return difference
    floors = (rated_period.terms.review_floor for rated_period in document.inputs.rated_periods)
    limit = next(floors, ZERO) if threshold is None else threshold
    if difference.amount.copy_abs() <= limit:
        return difference
    detail = (
        f"{difference.where}: stored as {difference.stored}, recomputed as {difference.recomputed}"
    )
    review = reviews.of_discrepancy(tx, document, difference.amount, limit, detail, now)
    return replace(difference, done=f"review {review.id} is {review.state}")
