"""Copies of SQLite books."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import cast

from meterbook.errors import Refused
from meterbook.new_files import new_file
from meterbook.storage.database import Database

_CANNOT_WRITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_FSYNC)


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
        except sqlite3.Error as error:
            _blame_the_copy(error, path)
            raise


def copy_file(source: Path, target: Path) -> None:
    """Books that are not in use, with whatever their write-ahead log holds."""
    try:
        with (
            closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)) as original,
            closing(sqlite3.connect(target)) as copy,
        ):
            original.backup(copy)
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
    check_not_in_use(path)
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{new_path}{suffix}")
