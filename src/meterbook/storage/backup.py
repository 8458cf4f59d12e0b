"""A consistent copy of SQLite books."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import cast

from meterbook.errors import Refused
from meterbook.new_files import new_file
from meterbook.storage.database import Database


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
        cast(sqlite3.Connection, original.connection.driver_connection).backup(copy)
