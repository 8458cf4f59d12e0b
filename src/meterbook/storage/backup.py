"""Copies of SQLite books."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import cast

from sqlalchemy import Connection

from meterbook.core.errors import Damaged, Refused
from meterbook.core.runtime.checkpoints import log_of
from meterbook.core.runtime.new_files import new_file
from meterbook.storage.database import Database

_CANNOT_WRITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_FSYNC)
_LOG_MAGIC = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")  # how a write-ahead log begins
# A backup has its last seq, plus one, in `user_version`, which holds no more than this.
_HIGHEST_MARK = (1 << 31) - 1


def back_up(database: Database, path: Path) -> None:
    if not database.path:
        raise Refused(
            "PostgreSQL books are backed up by PostgreSQL's own tool, which is also consistent"
            " while they are in use: pg_dump --format=custom --file=books.dump URL"
        )
    with (
        new_file(path) as partial,
        closing(sqlite3.connect(partial)) as copy,
        database.connect() as original,
    ):
        # In one step it reads one snapshot, and writers carry on beside it.
        try:
            cast(sqlite3.Connection, original.connection.driver_connection).backup(copy)
            if problem := _damage_in(copy):
                raise Damaged(f"{database.name} is damaged, so no backup was made: {problem}")
            (seq,) = copy.execute("SELECT seq FROM head").fetchone()
            copy.execute(f"PRAGMA user_version = {min(seq + 1, _HIGHEST_MARK)}")
        except sqlite3.Error as error:
            _blame_the_copy(error, path)
            raise


def was_copied_from(tx: Connection, seq: int) -> bool:
    """Whether the books began as a backup made at that seq or later, and were never restored."""
    mark: int = tx.exec_driver_sql("PRAGMA user_version").scalar_one()
    return mark >= min(seq + 1, _HIGHEST_MARK)


def clear_mark(tx: Connection) -> None:
    if tx.dialect.name == "sqlite":
        tx.exec_driver_sql("PRAGMA user_version = 0")


def damage_in_file(database: Database) -> str | None:
    if not database.path:
        return None
    with database.connect() as books:
        return _damage_in(cast(sqlite3.Connection, books.connection.driver_connection))


def _damage_in(books: sqlite3.Connection) -> str | None:
    """The first fault that SQLite finds in the file's structure."""
    try:
        (result,) = books.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_CORRUPT:
            raise
        return str(error)
    return None if result == "ok" else str(result).splitlines()[-1]


def copy_file(source: Path, target: Path) -> None:
    """Books that are not in use, with whatever their write-ahead log holds."""
    # Opened as immutable, a file gets no log and no index beside it.
    mode = "mode=ro" + "&immutable=1" * (not log_of(source).exists())
    try:
        with (
            closing(sqlite3.connect(f"{source.absolute().as_uri()}?{mode}", uri=True)) as original,
            closing(sqlite3.connect(target)) as copy,
        ):
            original.execute("SELECT seq FROM head").fetchall()
            original.backup(copy)
            if problem := _damage_in(copy):
                raise Refused(f"{source} is damaged, so nothing was restored: {problem}")
    except sqlite3.Error as error:
        _blame_the_copy(error, target.parent.parent)
        raise Refused(f"{source}: cannot be read as books: {error}") from error


def _blame_the_copy(error: sqlite3.Error, place: Path) -> None:
    """Only the copy is written, so a failure to write says nothing against the original."""
    if error.sqlite_errorcode in _CANNOT_WRITE:
        raise Refused(
            f"there is no room for the copy at {place}, or it cannot be written there ({error});"
            " the books are unharmed"
        ) from None


def has_damaged_log(path: Path) -> bool:
    """Opening such books would delete the log, and with it their latest commits, in silence."""
    with suppress(FileNotFoundError), log_of(path).open("rb") as log:
        return log.read(4) not in (b"", *_LOG_MAGIC)
    return False


def check_not_in_use(path: Path) -> None:
    if path.exists():
        try:
            with closing(sqlite3.connect(path, timeout=0)) as books:
                books.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        except sqlite3.Error as error:  # any other error is the damage that is being mended
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                raise Refused(f"{path} is in use; stop the server first") from error


def set_aside(path: Path, new_path: Path) -> None:
    """With its write-ahead log, which SQLite would otherwise replay onto its successor."""
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{new_path}{suffix}")
