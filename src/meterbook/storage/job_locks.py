"""A lock for a long job that must not run twice at once. It holds up no writer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sqlalchemy import BigInteger, func, literal, select

from meterbook.core import codec
from meterbook.core.errors import Locked, Unavailable
from meterbook.core.runtime import temporary
from meterbook.storage.database import Database


@contextmanager
def alone(database: Database, job: str) -> Iterator[Callable[[], object]]:
    """The lock ends with its process. What it gives raises an error if the lock has been lost."""
    key = codec.checksum(job)[:15]
    busy = Locked(f"{job} is already running, so this run did nothing")
    with ExitStack() as stack:
        if database.path:
            try:
                stack.enter_context(temporary.locked(Path(f"{database.path.resolve()}-job-{key}")))
            except BlockingIOError:
                raise busy from None
            except OSError as error:
                raise Unavailable(f"{job} needs a lock beside the books: {error}") from None
            yield lambda: None
            return
        tx = stack.enter_context(database.connect())
        # A transaction's lock, since a pooler may hand a session to another client.
        tx.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        if not tx.scalar(select(func.pg_try_advisory_xact_lock(literal(int(key, 16), BigInteger)))):
            raise busy
        yield lambda: tx.exec_driver_sql("SELECT 1").all()
