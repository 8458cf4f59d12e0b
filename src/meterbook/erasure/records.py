"""Takes erased values out of what the books keep beside the log and the history."""

from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection, Table, delete, select

from meterbook.accounts.terms import Terms
from meterbook.core import codec
from meterbook.erasure.details import Changes
from meterbook.erasure.events import Erasing
from meterbook.erasure.texts import Texts
from meterbook.events import staging
from meterbook.events.erasures import ERASED, Erasure
from meterbook.invoicing import closed_periods
from meterbook.invoicing.stand_ins import with_stand_ins
from meterbook.storage import checked, rows, schema

# JSON that may quote an event or a person, with the column that holds it.
QUOTING = {
    **dict.fromkeys(
        [schema.grants, schema.one_offs, schema.payments, schema.reviews, schema.alerts], "body"
    ),
    **dict.fromkeys([schema.reconciliations, schema.notices, schema.shown], "body"),
    schema.requests: "answer",
}


def in_rejects(tx: Connection, erasing: Erasing) -> int:
    """The reason goes too, since it may quote the row."""

    def change(row: Any) -> dict[str, Any]:
        is_taken = erasing.takes_row(bytes(row.content))
        return {"reason": ERASED, "content": ERASED.encode()} if is_taken else {}

    return _update(tx, schema.rejects, change)


def in_conflicts(tx: Connection, erasing: Erasing) -> int:
    def change(row: Any) -> dict[str, Any]:
        sides = {"data": row.data, "standing_data": row.standing_data}
        return {side: erasing.data(row.customer, row.type, data) for side, data in sides.items()}

    theirs = schema.conflicts.c.customer.in_(erasing.erasure.names)
    return _update(tx, schema.conflicts, change, theirs)


def in_backfills(tx: Connection, erasing: Erasing) -> int:
    changed = 0

    def change(events: pa.Table) -> pa.Table:
        nonlocal changed
        new = erasing.events(events)
        changed += pc.sum(pc.not_equal(events["data"], new["data"])).as_py()
        return new

    staging.rewrite(tx, change)
    return changed


def in_periods(tx: Connection, erasure: Erasure) -> None:
    """So that an adjustment's breakdown sets a stand-in against itself."""
    periods = closed_periods.load(tx, customers=erasure.payers).values()
    closed_periods.save(tx, with_stand_ins([*periods], erasure.stand_in_for))

    def change(row: Any) -> dict[str, Any]:
        terms = checked.body_of(schema.advances, row, Terms)
        return {"body": codec.encode(with_stand_ins(terms, erasure.stand_in_for))}

    _update(tx, schema.advances, change, schema.advances.c.customer.in_(erasure.payers))


def in_others(tx: Connection, texts: Texts, changes: Changes | None, names: Collection[str]) -> int:
    def quoting(table: Table, column: str) -> int:
        def change(row: Any) -> dict[str, Any]:
            body = getattr(row, column)
            body = changes.in_json(body) if changes and table is schema.requests else body
            return {column: texts.in_json(body)}

        return _update(tx, table, change)

    def reserved(row: Any) -> dict[str, Any]:
        return {"dimensions": codec.encode(texts.in_dimensions(codec.decode(row.dimensions, dict)))}

    def report(row: Any) -> dict[str, Any]:
        return {"result": None} if texts.is_near(row.result) else {}

    table = schema.reservations.c
    _update(tx, schema.reservations, reserved, table.customer.in_(names), table.dimensions != "")
    _update(tx, schema.tasks, report, schema.tasks.c.result.is_not(None))
    tx.execute(
        delete(schema.shown).where(schema.shown.c.subject.startswith(schema.SHADOW_SUBJECTS))
    )
    return sum(quoting(*place) for place in QUOTING.items())


def _update(
    tx: Connection, table: Table, change: Callable[[Any], dict[str, Any]], *conditions: Any
) -> int:
    """Gives the number of rows that it changed."""
    query = select(table).where(*conditions).execution_options(yield_per=500)
    with tx.execute(query) as found:
        pairs = ((row, row._asdict() | change(row)) for row in found)
        changed = [(row, new) for row, new in pairs if new != row._asdict()]
    if "checksum" in table.c:
        # A new checksum must not make a damaged row look sound.
        checked.put(tx, table, [new for row, new in changed if checked.intact(table, row)])
    else:
        rows.put(tx, table, [new for _, new in changed])
    return len(changed)
