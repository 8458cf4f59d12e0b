"""Connections and transactions."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from meterbook.errors import Damaged, Refused, Unavailable

Location = str | PathLike[str]

# A writer waits its turn behind a large batch rather than fail.
_SQLITE_WAIT_SECONDS = 600
_SQLITE_TURN_SECONDS = 0.01
_NOTICE_AN_OUTAGE = {
    "connect_timeout": 15,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}


class Database:
    def __init__(self, location: Location, *, durable: bool = True) -> None:
        where = fspath(location)
        self.path = None if "://" in where else Path(where)
        self._durable = durable
        if self.path:
            self.name = where
            self._engine = _sqlite(self.path, durable)
        else:
            self._engine = _postgresql(where)
            self.name = self._engine.url.set("postgresql", query={}).render_as_string()

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                remembered = connection.info
                try:
                    yield connection
                except BaseException:
                    remembered.clear()  # it may have been of rows that are now rolled back
                    raise
        except exc.DBAPIError as error:
            raise self._explained(error.orig or error) from error
        except self._engine.dialect.loaded_dbapi.Error as error:  # from bulk paths
            raise self._explained(error) from error

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent snapshot. Keep it short: on SQLite it holds back checkpoints."""
        with self.connect() as tx, tx.begin():  # a rollback would drop prepared statements
            isolate = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
            tx.exec_driver_sql("BEGIN" if self.path else isolate)
            yield tx

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """The one write transaction. It is durable when the block ends."""
        with self.connect() as tx, tx.begin():
            if self.path:
                _take_turn(tx.connection.driver_connection)
            else:
                tx.exec_driver_sql("SELECT 1 FROM head FOR UPDATE")
            yield tx

    def give_way(self) -> None:
        """Between one job's transactions. SQLite keeps no queue: those who wait only poll."""
        if self.path and self._durable:
            time.sleep(_SQLITE_TURN_SECONDS)

    def close(self) -> None:
        self._engine.dispose()

    def _explained(self, error: BaseException) -> Exception:
        cause = " ".join(str(error).split())
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            return Refused(f"{self.name} does not hold Meterbook books: {cause}")
        if isinstance(error, self._engine.dialect.loaded_dbapi.DataError):  # no outage, so no retry
            return Refused(f"the books cannot hold a value that was given: {cause}")
        if code == sqlite3.SQLITE_CORRUPT:
            return Damaged(f"{self.name} is damaged: {cause}; restore it from a backup")
        return Unavailable(f"the books at {self.name} cannot be used: {cause}")


def _take_turn(connection: Any) -> None:
    """Begin to write. Left to itself, SQLite would look for the lock only ten times a second."""
    deadline = time.monotonic() + _SQLITE_WAIT_SECONDS
    connection.execute("PRAGMA busy_timeout = 2")
    try:
        while True:
            try:
                connection.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise
    finally:
        connection.execute(f"PRAGMA busy_timeout = {_SQLITE_WAIT_SECONDS * 1_000}")


def _sqlite(path: Path, durable: bool) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path.absolute())),
        connect_args={"timeout": _SQLITE_WAIT_SECONDS, "isolation_level": None},
        hide_parameters=True,
        max_overflow=-1,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        connection.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync is not durable
        connection.execute("PRAGMA cache_size = -262144")
        connection.execute("PRAGMA journal_size_limit = 67108864")

    return engine


def _postgresql(location: str) -> Engine:
    try:
        url = make_url(location)
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
        raise Refused("the books must be a file path or a postgresql:// URL")
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            isolation_level="READ COMMITTED",  # a writer must see all that it waited for
            pool_pre_ping=True,
            hide_parameters=True,
            max_overflow=-1,  # callers limit their threads; a wait here could only be a deadlock
            connect_args={k: v for k, v in _NOTICE_AN_OUTAGE.items() if k not in url.query},
        )
    except ImportError:
        raise Refused("PostgreSQL needs its driver: install the extra 'postgres'") from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # An answer must mean that the commit is on disk, whatever the server's default.
        connection.execute(
            "SELECT set_config('synchronous_commit', 'on', false)"
            " WHERE current_setting('synchronous_commit') = 'off'"
        )
        # A writer whose machine has vanished must not keep the lock for hours.
        connection.execute("SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5")
        connection.commit()

    return engine
