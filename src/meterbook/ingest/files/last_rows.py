"""Keeps only the last of a file's rows that share an id."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing

import pyarrow as pa

from meterbook.events.event import Chunk

_IDENTITY = ("customer", "type", "key")


def kept(pieces: Iterable[Chunk]) -> Iterator[Chunk]:
    """The pieces wait in a temporary database, so that memory stays level."""
    with closing(sqlite3.connect("")) as waiting:
        waiting.execute("CREATE TABLE pieces (piece)")
        waiting.execute(
            "CREATE TABLE last (customer, type, key, row, UNIQUE (customer, type, key))"
        )
        for piece in pieces:
            waiting.execute("INSERT INTO pieces VALUES (?)", [pickle.dumps(piece)])
            columns = (piece.events[name].to_pylist() for name in (*_IDENTITY, "row"))
            waiting.executemany("REPLACE INTO last VALUES (?, ?, ?, ?)", zip(*columns, strict=True))
        waiting.execute("CREATE INDEX by_row ON last (row)")
        for (saved,) in waiting.execute("SELECT piece FROM pieces ORDER BY rowid"):
            piece = pickle.loads(saved)
            rows = piece.events["row"].to_pylist()
            bounds = min(rows, default=0), max(rows, default=0)
            found = waiting.execute("SELECT row FROM last WHERE row BETWEEN ? AND ?", bounds)
            last = {row for (row,) in found}
            is_last = pa.array([row in last for row in rows], pa.bool_())
            yield Chunk(piece.events.filter(is_last), piece.rejects)
