"""Connections and transactions."""

import os
import re
import socket
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from os import PathLike, fspath
from pathlib import Path
from shutil import disk_usage
from typing import Any

from msgspec import Struct
from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from meterbook.core.errors import Damaged, Locked, Moved, Refused, Unavailable
from meterbook.core.runtime import checkpoints, temporary
from meterbook.storage import move_mark, rows
from meterbook.storage.schema import probes
from meterbook.storage.write_lock import PostgresqlLock, SqliteLock, WriteLock

Location = str | PathLike[str]

_SQLITE_TURN_SECONDS = 0.01
_SHORTEST_TRY_SECONDS, _LONGEST_TRY_SECONDS = 0.05, 5
_SAME_WAIT_SECONDS = 1
_PROBE_SECONDS = 3
_ROOM_TO_WRITE = 1 << 20
_NOTICE_AN_OUTAGE = {
    "connect_timeout": 15,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}


class Writer(Struct, frozen=True):
    """How a program appears to other writers, and how it waits for them."""

    program: str = ""  # by default, the name of the script
    patience: float = 600  # in seconds; enough to wait its turn behind a large batch
    on_wait: Callable[[str], None] | None = None  # told the holder, once, if the wait grows long

    @property
    def name(self) -> str:
        program = self.program or f"meterbook in {Path(''.join(sys.argv[:1])).name or 'Python'}"
        return f"{program}, process {os.getpid()} on {socket.gethostname()}"


class _RolledBack(Exception):
    pass


class Database:
    def __init__(
        self, location: Location, writer: Writer = Writer(), *, durable: bool = True
    ) -> None:
        where = fspath(location)
        _check_location(where)
        self.path = None if "://" in where else Path(where)
        self._real_path = self.path and self.path.resolve()
        self._writer, self._durable = writer, durable
        self._lock: WriteLock
        if self.path:
            self.name, self._log = where, checkpoints.log_of(self.path)
            self._engine = _sqlite(self.path, durable, writer.patience)
            self._lock = SqliteLock(self.path, writer.name, writer.patience)
        else:
            self._engine, self._lock = _postgresql(where, writer.name), PostgresqlLock()
            self.name = self._engine.url.set("postgresql", query={}).render_as_string()
        # The span for which this process's threads have been waiting for the lock, in vain.
        self._waiting_since = self._waiting_until = float("-inf")
        self._write_has_failed = False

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
    def write(self, *, dry_run: bool = False, even_if_moved: bool = False) -> Iterator[Connection]:
        """The one write transaction. It is durable when the block ends, but a dry run is undone."""
        patience = self._writer.patience
        with suppress(_RolledBack), self._write(patience, even_if_moved=even_if_moved) as tx:
            yield tx
            if dry_run:
                raise _RolledBack

    def moved(self) -> str | None:
        """Why they take no writes, if a move has closed them."""
        with self.read() as tx:
            return mark.in_words(self.name) if (mark := move_mark.read(tx)) else None

    def has_file(self, path: str) -> bool:
        """Whether it is one of SQLite books' own. To open and close one would drop their locks."""
        own = self._real_path
        if not (own and path.rpartition(os.sep)[2].startswith(own.name)):
            return False
        pattern = rf"{re.escape(str(own))}(-(wal|shm|writer|job-[0-9a-f]+))?"
        return bool(re.fullmatch(pattern, str(Path(path).resolve())))

    def beside(self, location: Location) -> "Database":
        """Another database, for the same writer."""
        return Database(location, self._writer)

    def check_writable(self) -> None:
        """Raise Unavailable if the lock stays taken, the disk is full or the books have moved."""
        if self.path and disk_usage(self._log.parent).free < _ROOM_TO_WRITE:
            raise Unavailable(f"the disk of the books at {self.name} is full")
        with self._write(_PROBE_SECONDS, probing=True):
            pass

    def prove_writable(self) -> None:
        """As `check_writable`, with a real commit."""
        self.check_writable()
        # A small write may still fit in space that the database already has.
        size = _ROOM_TO_WRITE if self._write_has_failed else 8
        with self._write(_PROBE_SECONDS, probing=True) as tx:
            rows.put(tx, probes, [{"id": 1, "filler": os.urandom(size)}])
        self._write_has_failed &= size < _ROOM_TO_WRITE

    @contextmanager
    def _write(
        self, patience: float, probing: bool = False, even_if_moved: bool = False
    ) -> Iterator[Connection]:
        try:
            with self.connect() as tx:
                self._wait_for_lock(tx, patience, None if probing else self._writer.on_wait)
                try:
                    if not even_if_moved and (mark := move_mark.read(tx)):
                        raise Moved(mark.in_words(self.name))
                    yield tx
                    tx.commit()
                finally:
                    tx.rollback()
                    self._lock.released(tx)
                if self.path:
                    writer: Any = tx.connection.driver_connection
                    checkpoints.checkpoint_if_due(self._log, writer, self._spare_connection)
        except Unavailable as error:
            self._write_has_failed |= not isinstance(error, Locked | Moved)
            raise

    def _wait_for_lock(
        self, tx: Connection, patience: float, on_wait: Callable[[str], None] | None
    ) -> None:
        """Writers that follow one another share one wait, so a queue of them fails together."""
        now = time.monotonic()
        if now > self._waiting_until + _SAME_WAIT_SECONDS:
            self._waiting_since = now
        deadline = self._waiting_since + patience
        while True:
            seconds = min(max(deadline - now, _SHORTEST_TRY_SECONDS), _LONGEST_TRY_SECONDS)
            self._waiting_until = max(self._waiting_until, now + seconds)
            if self._lock.take(tx, seconds):
                self._waiting_until, self._waiting_since = float("-inf"), time.monotonic()
                return
            if (now := time.monotonic()) >= deadline:
                raise Locked(f"the write lock of the books is held by {self._lock.holder(tx)}")
            if on_wait:
                on_wait(self._lock.holder(tx))
                on_wait = None

    def _spare_connection(self) -> Any:
        return closing(self._engine.raw_connection())

    def give_way(self) -> None:
        """Between one job's transactions. SQLite keeps no queue: those who wait only poll."""
        if self.path and self._durable:
            time.sleep(_SQLITE_TURN_SECONDS)

    def close(self) -> None:
        self._engine.dispose()
        self._lock.close()

    def _explained(self, error: BaseException) -> Exception:
        cause = " ".join(str(error).split())
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            return Refused(f"{self.name} does not hold Meterbook books: {cause}")
        if isinstance(error, self._engine.dialect.loaded_dbapi.DataError):  # no outage, so no retry
            return Refused(f"the books cannot hold a value that was given: {cause}")
        if code == sqlite3.SQLITE_CORRUPT:
            return Damaged(f"{self.name} is damaged: {cause}; restore it from a backup")
        if self.path and code == sqlite3.SQLITE_FULL:
            # A large statement keeps a journal among the temporary files.
            folders = {
                "their disk": self.path.absolute().parent,
                "TMPDIR": temporary.sqlite_folder(),
            }
            free = (f"{name} has {disk_usage(at).free >> 20:,} MB" for name, at in folders.items())
            cause += f" ({' and '.join(free)} free)"
        return Unavailable(f"the books at {self.name} cannot be used: {cause}")


def _check_location(where: str) -> None:
    """Either slip would put a password in messages, so neither message repeats the location."""
    if re.match(r"\s*(host|hostaddr|port|dbname|user|password|service|sslmode)\s*=", where):
        raise Refused("give PostgreSQL's address as a URL, such as postgresql://user@host/database")
    if re.match(r"[^/]*://[^:/]*:[^@]*@[^?]*@", where):
        raise Refused("the URL has an @ in its password or its database; write that one as %40")


def _sqlite(path: Path, durable: bool, patience: float) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path.absolute())),
        connect_args={"timeout": patience, "isolation_level": None},
        hide_parameters=True,
        max_overflow=-1,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        connection.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync is not durable
        connection.execute("PRAGMA cache_size = -262144")
        connection.executescript(checkpoints.SETTINGS)

    return engine


def _postgresql(location: str, program: str) -> Engine:
    try:
        url = make_url(location)
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
        raise Refused("the books must be a file path or a postgresql:// URL")
    defaults = {**_NOTICE_AN_OUTAGE, "application_name": program}
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            isolation_level="READ COMMITTED",  # a writer must see all that it waited for
            pool_pre_ping=True,
            hide_parameters=True,
            max_overflow=-1,  # callers limit their threads; a wait here could only be a deadlock
            connect_args={k: v for k, v in defaults.items() if k not in url.query},
            client_encoding="utf8",  # or a database in SQL_ASCII would give bytes for text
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
