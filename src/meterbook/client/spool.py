"""Events on disk, from the moment that they happen until the server has them.

A spool is one producer, however many processes share it. It numbers its events from 1.
"""

import os
import re
import socket
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from meterbook.client.forks import Link
from meterbook.core.errors import MeterbookError
from meterbook.core.runtime import checkpoints

_PAGE = 4_096
_WAIT_SECONDS = 30
_TABLES = """
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS events (
        number INTEGER PRIMARY KEY AUTOINCREMENT, at INTEGER NOT NULL, json BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS producer AS SELECT '{producer}' AS id, 0 AS sent;
    COMMIT;"""


class SpoolFailed(MeterbookError):
    """The spool cannot be used, so the event was not taken."""


class SpoolFull(SpoolFailed):
    """The spool, or its disk, has no room for the event."""


def new_producer() -> str:
    host = re.sub(r"[^A-Za-z0-9.-]", "", socket.gethostname())[:64]
    return f"{host}-{token_hex(6)}"


class Spool:
    is_producer = True  # from the start, since it may hold what an earlier client left

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self._closed = folder, False
        self._path = folder / "events.db"
        self._log = checkpoints.log_of(self._path)
        # NORMAL: a commit outlives the process at once, and the machine after the next `sync`.
        common = f"PRAGMA page_size = {_PAGE}; PRAGMA synchronous = NORMAL; {checkpoints.SETTINGS}"
        limit = f"PRAGMA max_page_count = {max(most_bytes // _PAGE, 8)};"
        # Two, so that adding an event never waits for the sender's reading.
        self._adding = Link(self._path, common + limit, _WAIT_SECONDS)
        self._sending = Link(self._path, common, _WAIT_SECONDS)
        # This file holds nothing. Its locks, which end with their process, are what matters.
        locks = folder / "locks.db"
        self._presence = Link(locks, "BEGIN; SELECT * FROM sqlite_master;", _WAIT_SECONDS)
        self._turn = Link(locks, "PRAGMA journal_mode = OFF;", 0)
        with self._explained():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.producer = self._set_up()

    def _set_up(self) -> str:
        # Under a lock, since SQLite does not wait its turn to change a journal's mode.
        with self._one_at_a_time(), self._sending.use() as db:
            db.execute("PRAGMA journal_mode = WAL")
            self._path.chmod(0o600)
            db.executescript(_TABLES.format(producer=new_producer()))
            return str(db.execute("SELECT id FROM producer").fetchone()[0])

    def add(self, make: Callable[[int], tuple[int, bytes]]) -> int:
        """`make` gives the time and JSON of the event with a number. It runs under the lock, so
        a time that it reads is later than any that `vouchable` has given.
        """
        with self._writing(self._adding) as db:
            number = self._last(db) + 1
            db.execute("INSERT INTO events VALUES (?, ?, ?)", (number, *make(number)))
        return number

    def oldest(self, most: int, most_bytes: int) -> tuple[int, list[bytes]]:
        """The first one's number, and the events."""
        first, events, size = 0, list[bytes](), 0
        with self._explained(), self._sending.use() as db:
            query = "SELECT number, json FROM events ORDER BY number LIMIT ?"
            with closing(db.execute(query, (most,))) as found:
                for number, json in found:
                    if events and (size + len(json)) > most_bytes:
                        break
                    first, size = first or number, size + len(json)
                    events.append(json)
        return first, events

    def acknowledge(self, through: int) -> None:
        with self._writing(self._sending) as db:
            db.execute("DELETE FROM events WHERE number <= ?", (through,))
            db.execute("UPDATE producer SET sent = max(sent, ?)", (through,))

    def counts(self) -> tuple[int, int]:
        """The events that the server has acknowledged, and all that were ever added."""
        with self._explained(), self._sending.use() as db:
            return db.execute("SELECT sent FROM producer").fetchone()[0], self._last(db)

    def vouchable(self, now: Callable[[], int]) -> int:
        """The time up to which every event has been acknowledged."""
        with self._explained(), self._sending.use() as db:
            with db:
                db.execute("BEGIN IMMEDIATE")
                present = now()
            (earliest,) = db.execute("SELECT min(at) FROM events").fetchone()
        return present if earliest is None else min(present, int(earliest) - 1)

    def set_aside(self, event: bytes) -> str:
        """Keep an event that cannot be delivered, and say where."""
        with (path := self.folder / "too-large.jsonl").open("ab") as file:
            file.write(event + b"\n")
            file.flush()
            os.fsync(file.fileno())
        return f"it is kept in {path}"

    def sync(self) -> None:
        """Make what has been added outlive a power cut."""
        with self._explained(), suppress(FileNotFoundError), self._log.open("rb+") as log:
            os.fsync(log.fileno())

    def join(self) -> None:
        with self._explained(), self._one_at_a_time():
            self._presence.open()

    @contextmanager
    def leaving(self) -> Iterator[bool]:
        """Says whether this was the spool's last client. None comes or goes meanwhile."""
        with self._one_at_a_time():
            self._presence.close()
            with self._locked("EXCLUSIVE") as alone:
                pass
            yield alone

    def turn_to_send(self) -> AbstractContextManager[bool]:
        """It only saves work: what two processes both send is stored once."""
        return self._locked("IMMEDIATE")

    def close(self) -> None:
        self._closed = True
        for link in (self._adding, self._sending, self._presence, self._turn):
            link.close()

    @contextmanager
    def _writing(self, link: Link) -> Iterator[sqlite3.Connection]:
        with self._explained(), link.use() as db:
            with db:
                db.execute("BEGIN IMMEDIATE")
                yield db
            checkpoints.checkpoint_if_due(self._log, db, self._checkpointer)

    def _checkpointer(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self._path))

    @contextmanager
    def _locked(self, how: str) -> Iterator[bool]:
        locked = False
        with suppress(sqlite3.OperationalError), self._turn.use() as db:
            locked = bool(db.execute(f"BEGIN {how}"))
        try:
            yield locked
        finally:
            self._turn.close()

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        with closing(Link(self.folder / "door.db", "", _WAIT_SECONDS)) as door:
            with door.use() as db:
                db.execute("BEGIN EXCLUSIVE")
            yield

    @staticmethod
    def _last(db: sqlite3.Connection) -> int:
        return int(db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence").fetchone()[0])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise SpoolFull(f"the spool at {self.folder}, or its disk, is full") from error
            raise SpoolFailed(f"the spool at {self.folder} cannot be used: {error}") from error
        finally:
            if self._closed:  # a sender may still be stopping, and `pending` still answers
                self.close()
