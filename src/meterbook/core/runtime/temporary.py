"""Temporary folders that do not outlive a killed process for long."""

import errno
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from tempfile import gettempdir

from meterbook.core.errors import NoRoom

_PREFIX = "meterbook-work-"
# A folder's owner locks the first file, and then makes the second. The lock ends with its process.
_LOCK, _CLAIMED = ".lock", ".claimed"


def sqlite_folder() -> Path:
    """Where SQLite keeps its temporary files: in TMPDIR, even if that is full."""
    named = Path(os.environ.get("TMPDIR") or gettempdir())
    return named if named.is_dir() else Path(gettempdir())


def new_name(parent: Path | None = None) -> Path:
    return (parent or Path(gettempdir())) / f"{_PREFIX}{token_hex(8)}"


@contextmanager
def folder(path: Path | None = None) -> Iterator[Path]:
    """A private folder for the length of the block, at a `new_name`."""
    path = path or new_name()
    path.mkdir(mode=0o700)
    try:
        with locked(path / _LOCK):
            with suppress(OSError):
                (path / _CLAIMED).touch()
            yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def is_out_of_room(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def no_room() -> NoRoom:
    return NoRoom(f"no room for temporary files in {gettempdir()}; free some, or set TMPDIR")


@contextmanager
def room_needed() -> Iterator[None]:
    """For a block that writes only temporary files, so that nothing else is blamed."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        if is_out_of_room(error):
            raise no_room() from error
        raise


def remove_abandoned(parent: Path | None = None) -> None:
    """Remove the folders of processes that were killed."""
    for path in (parent or Path(gettempdir())).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if not path.is_symlink() and (path / _CLAIMED).exists():
                with locked(path / _LOCK):
                    shutil.rmtree(path, ignore_errors=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Through SQLite, whose file locks work alike on every system, and between threads too."""
    try:
        lock = sqlite3.connect(path, timeout=0, check_same_thread=False)
    except sqlite3.Error as error:
        raise OSError(f"cannot make a file in {path.parent}") from error
    with closing(lock):
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            raise BlockingIOError(f"{path.parent} is in use") from error
        yield
