"""Copies books that no longer change, and checks the copy."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from sqlalchemy import Connection, select, update

from meterbook.audit.replay import Verification
from meterbook.audit.verify import verify
from meterbook.core.errors import Damaged, Refused
from meterbook.storage import move_mark, rows, schema, whole_tables
from meterbook.storage.database import Database
from meterbook.storage.move_mark import MoveMark
from meterbook.storage.schema import head

TABLES = [table for table in schema.metadata.sorted_tables if table is not head]
_OF_THE_HEAD = select(*(column for column in head.c if column is not head.c.move))


class MoveHasEnded(Refused):
    """Another command has finished it, or cancelled it."""


@contextmanager
def marked(database: Database, mark: MoveMark) -> Iterator[Connection]:
    """A write transaction at one end of a move, if that move is still under way."""
    with database.write(even_if_moved=True) as tx:
        if not mark.is_like(move_mark.read(tx)):
            raise MoveHasEnded("another command has finished this move, or cancelled it")
        yield tx


def copy(source: Database, target: Database, arriving: MoveMark) -> None:
    """Rows go in order, so the number that the target has says where to go on."""
    for table in TABLES:
        with target.read() as tx:
            done = rows.count(tx, table)
        with source.read() as original, closing(whole_tables.read(original, table, done)) as rest:
            for batch in whole_tables.in_batches(table, rest):
                with marked(target, arriving) as tx:
                    whole_tables.append(tx, table, batch)
    with source.read() as original:
        values = original.execute(_OF_THE_HEAD).one()._asdict()
    with marked(target, arriving) as tx:
        tx.execute(update(head), values)
        if not target.path:  # or the first queries would be planned for empty tables
            tx.exec_driver_sql(f"ANALYZE {', '.join(table.name for table in TABLES)}")


def check(source: Database, target: Database) -> Verification:
    """It may have mismatches, but only those that the original has too."""
    for table in TABLES:
        with (
            source.read() as original,
            target.read() as copied,
            closing(whole_tables.read(original, table)) as ours,
            closing(whole_tables.read(copied, table)) as theirs,
        ):
            if not whole_tables.are_equal(ours, theirs):
                raise Damaged(f"the copy differs from the books in the table {table.name}")
    # A stream's archive stays where it is, so its files are not read.
    found = verify(target, raw=False)
    known = verify(source, raw=False).mismatches if found.mismatches else ()
    for mismatch in (its for its in found.mismatches if its not in known):
        raise Damaged(f"the copy does not verify: {mismatch.where}: {mismatch.problem}")
    return found
