"""The one lock that every writer takes first, on each database, and who holds it."""

import os
import re
import sqlite3
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from sqlalchemy import Connection, exc

# PostgreSQL ends a session that holds the lock and says nothing for this long.
LONGEST_IDLE_SECONDS = 45
_NOTE_SIZE = 512
_A_STRANGER = "another program"


class WriteLock(ABC):
    @abstractmethod
    def take(self, tx: Connection, seconds: float) -> bool:
        """Begin a transaction that holds the lock. False if it did not come free in that time."""

    @abstractmethod
    def released(self, tx: Connection) -> None:
        """Call once the transaction has ended."""

    @abstractmethod
    def holder(self, tx: Connection) -> str:
        """In words, for when the lock could not be taken."""

    @abstractmethod
    def close(self) -> None: ...


class SqliteLock(WriteLock):
    """SQLite does not say who has its lock, so each holder leaves a note beside the books."""

    def __init__(self, books: Path, program: str, read_seconds: float) -> None:
        self._note, self._index = (Path(f"{books.resolve()}-{end}") for end in ("writer", "shm"))
        self._program, self._read_seconds = program, read_seconds

    def take(self, tx: Connection, seconds: float) -> bool:
        connection: Any = tx.connection.driver_connection
        tx.begin()
        deadline = time.monotonic() + seconds
        # Left to itself, SQLite would look for the lock only ten times a second.
        connection.execute("PRAGMA busy_timeout = 2")
        try:
            while not _begun(connection):
                if time.monotonic() > deadline:
                    tx.rollback()
                    return False
        finally:
            connection.execute(f"PRAGMA busy_timeout = {int(self._read_seconds * 1_000)}")
        note = f"{self._program}\n{time.time_ns()}".encode(errors="replace")
        tx.info["note"] = note.ljust(_NOTE_SIZE)[:_NOTE_SIZE]
        # A full disk is for the transaction itself to report.
        with suppress(OSError), self._opened() as file:
            file.write(tx.info["note"])
        return True

    def released(self, tx: Connection) -> None:
        with suppress(OSError), self._opened() as file:
            if file.read(_NOTE_SIZE) == tx.info["note"]:  # or the next holder has written its own
                file.seek(0)
                file.write(b" " * _NOTE_SIZE)

    def close(self) -> None:
        with suppress(OSError):
            if not self._note.read_bytes().strip():
                self._note.unlink()

    def _opened(self) -> BinaryIO:
        """It is written in place. To make it and remove it would take a third of a small commit."""
        return os.fdopen(os.open(self._note, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)

    def holder(self, tx: Connection) -> str:
        with suppress(OSError):
            if program := self._note.read_text(errors="replace").strip().partition("\n")[0]:
                return _since(program, time.time() - self._note.stat().st_mtime)
        # It is no Meterbook, or it stopped just before it could leave its note.
        return _known_to_linux(self._index) or _A_STRANGER


def _known_to_linux(index: Path) -> str | None:
    """SQLite's writer locks byte 120 of the index of the write-ahead log."""
    with suppress(OSError):
        lock = rf"^\d+: POSIX +ADVISORY +WRITE +(\d+) +\w+:\w+:{index.stat().st_ino} +120 "
        if found := re.search(lock, Path("/proc/locks").read_text(), re.MULTILINE):
            return f"{Path('/proc', found[1], 'comm').read_text().strip()}, process {found[1]}"
    return None


def _begun(connection: sqlite3.Connection) -> bool:
    try:
        connection.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True


# lock_timeout would not do: it counts afresh for each holder that the statement waits for.
_TAKE = """
    SET LOCAL idle_in_transaction_session_timeout = '{idle}s';
    SET LOCAL statement_timeout = {millis};
    SELECT 1 FROM head FOR UPDATE;
    SET LOCAL statement_timeout TO DEFAULT"""
_TIMED_OUT = ("57014", "55P03")
_HOLDER = """
    FROM pg_stat_activity WHERE datname = current_database() AND pg_blocking_pids(pid) = '{}'
        AND pid IN (
            SELECT pid FROM pg_locks
            WHERE relation = 'head'::regclass AND granted AND mode <> 'AccessShareLock')"""
# A session that stops in the middle of a COPY or of a statement does not count as idle.
_END_IF_SILENT = """
    SELECT pg_terminate_backend(pid) {holder} AND wait_event_type = 'Client'
        AND usename = current_user AND starts_with(application_name, 'meterbook')
        AND state_change < now() - interval '{idle}s'"""


class PostgresqlLock(WriteLock):
    def take(self, tx: Connection, seconds: float) -> bool:
        idle = LONGEST_IDLE_SECONDS
        try:
            tx.exec_driver_sql(_TAKE.format(idle=idle, millis=int(seconds * 1_000)))
        except exc.OperationalError as error:
            if getattr(error.orig, "sqlstate", None) not in _TIMED_OUT:
                raise
            tx.rollback()
            with tx.begin():
                tx.exec_driver_sql(_END_IF_SILENT.format(holder=_HOLDER, idle=idle))
            return False
        return True

    def released(self, tx: Connection) -> None:
        pass

    def close(self) -> None:
        pass

    def holder(self, tx: Connection) -> str:
        columns = "application_name, pid, extract(epoch FROM now() - xact_start)::int"
        with tx.begin():
            found = tx.exec_driver_sql(f"SELECT {columns} {_HOLDER} ORDER BY xact_start").first()
        if found is None:
            return _A_STRANGER
        program, session, seconds = found
        return _since(f"{program or _A_STRANGER} (PostgreSQL session {session})", seconds)


def _since(program: str, seconds: float | None) -> str:
    return program + (f", for {seconds:,.0f} s" if seconds else "")
