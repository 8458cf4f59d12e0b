"""Which server runs each of the scheduler's tasks, and how it last went.

A lease only saves work: every task is safe to run twice at once. Times here are the machine's,
since a sandbox's clock stands still.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select, update

from meterbook.core import codec
from meterbook.core.instants import EPOCH
from meterbook.storage import rows
from meterbook.storage.database import Database
from meterbook.storage.schema import tasks

LEASE = timedelta(seconds=30)
_LONGEST_REST = timedelta(hours=1)
_FIRST_RETRY = timedelta(seconds=15)


class TaskState(Struct, frozen=True):
    name: str
    due_at: datetime = EPOCH  # while it runs, the end of the lease
    holder: str | None = None
    succeeded_at: datetime | None = None
    failures: int = 0  # in a row
    error: str | None = None


def load(tx: Connection) -> dict[str, TaskState]:
    found = tx.execute(select(tasks.c.name, tasks.c.body).order_by(tasks.c.name))
    return {name: codec.decode(body, TaskState) for name, body in found}


def result_of(tx: Connection, name: str) -> str | None:
    """What a task gave when it last succeeded, as JSON."""
    result: str | None = tx.scalar(select(tasks.c.result).where(tasks.c.name == name))
    return result


class Leases:
    def __init__(self, database: Database, server: str) -> None:
        self._database, self._server = database, server

    def claim(self, names: Sequence[str], now: datetime) -> str | None:
        """Take the one of these tasks that has been due longest."""

        def due(tx: Connection) -> TaskState | None:
            known = load(tx)
            first = min(
                (known.get(name, TaskState(name)) for name in names), key=lambda t: t.due_at
            )
            return first if first.due_at <= now else None

        with self._database.read() as tx:
            if not due(tx):
                return None
        with self._database.write() as tx:
            if task := due(tx):
                _save(tx, replace(task, due_at=now + LEASE, holder=self._server))
        return task.name if task else None

    def hold(self, name: str, until: datetime) -> None:
        with self._database.write() as tx:
            if (task := load(tx)[name]).holder == self._server:
                _save(tx, replace(task, due_at=until))

    def succeeded(
        self, name: str, every: timedelta, started: datetime, now: datetime, result: str
    ) -> None:
        # A task that has grown slow is run less often, so that it cannot crowd out ingestion.
        rest = max(every, min(5 * (now - started), _LONGEST_REST))
        with self._database.write() as tx:
            _save(tx, TaskState(name, now + rest, succeeded_at=now), result=result)

    def failed(self, name: str, now: datetime, error: str) -> None:
        with self._database.write() as tx:
            task = load(tx)[name]
            due_at = now + min(_FIRST_RETRY * 2 ** min(task.failures, 10), _LONGEST_REST)
            _save(tx, TaskState(name, due_at, None, task.succeeded_at, task.failures + 1, error))


def _save(tx: Connection, task: TaskState, **more: str) -> None:
    row = {"body": codec.encode(task), **more}
    if not tx.execute(update(tasks).where(tasks.c.name == task.name), row).rowcount:
        rows.add(tx, tasks, [{"name": task.name, **row}])


def hasten(database: Database, name: str) -> None:
    """Make a task due now, unless it is running."""
    with database.read() as tx:
        if name not in load(tx):  # no server has run, so there is no need to take the lock
            return
    with database.write() as tx:
        if (task := load(tx).get(name)) and not task.holder:
            _save(tx, replace(task, due_at=EPOCH))
