"""Checkpoints of SQLite's write-ahead log, made so that no other writer can run beside them.

From 3.7.0 to 3.51.2, a commit that restarts the log just as another connection begins a checkpoint
can later lose committed pages (sqlite.org/wal.html, "The WAL-Reset Bug"). SQLite's automatic
checkpoint runs after the write lock is released, so it is turned off, and this takes its place.
"""

import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

_LARGEST_LOG = 4 << 20
# SQLite cuts the file back to the limit when it restarts the log, so its size says when one is due.
SETTINGS = f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {_LARGEST_LOG};"


def log_of(database: Path) -> Path:
    return Path(f"{database.resolve()}-wal")


def checkpoint_if_due(
    log: Path,
    writer: sqlite3.Connection,
    another: Callable[[], AbstractContextManager[sqlite3.Connection]],
) -> None:
    """Call after a commit. It takes two connections, since one in a transaction cannot do it."""
    # The commit stands. If the lock is taken or the disk is full, a later writer tries again.
    with suppress(sqlite3.OperationalError, FileNotFoundError):
        if log.stat().st_size <= _LARGEST_LOG:
            return
        (patience,) = writer.execute("PRAGMA busy_timeout").fetchone()
        writer.execute("PRAGMA busy_timeout = 0")
        try:
            writer.execute("BEGIN IMMEDIATE")
            with another() as checkpointer:
                checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            writer.rollback()
            writer.execute(f"PRAGMA busy_timeout = {patience}")
