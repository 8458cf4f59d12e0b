"""Ids for rows that have none: the row's content, and its number among identical rows."""

import re
import sqlite3
from hashlib import blake2b

from meterbook.core import codec
from meterbook.events.event import canonical_form


class ContentIds:
    """Counts rows in a temporary database, so that memory stays level however long the file."""

    def __init__(self) -> None:
        self._counts = sqlite3.connect("")
        self._counts.execute("PRAGMA cache_size = -65536")
        self._counts.execute(
            "CREATE TABLE seen (file, digest, n, PRIMARY KEY (file, digest)) WITHOUT ROWID"
        )

    def next_id(self, file: int, customer: str, kind: str, occurred_at: int, data: str) -> str:
        digest = _digest(customer, kind, occurred_at, data)
        (number,) = self._counts.execute(
            "INSERT INTO seen VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET n = n + 1 RETURNING n",
            (file, digest),
        ).fetchone()
        return f"{digest.hex()}-{number}"

    def has(self, file: int, customer: str, kind: str, at: int, data: str, event_id: str) -> bool:
        """A stored event may have lost fields. Its id then still tells what its row was."""
        by_id = re.fullmatch(r"([0-9a-f]{28})-[0-9]+", event_id)
        row = file, _digest(customer, kind, at, data), by_id and bytes.fromhex(by_id[1])
        query = "SELECT 1 FROM seen WHERE file = ? AND digest IN (?, ?)"
        return self._counts.execute(query, row).fetchone() is not None

    def close(self) -> None:
        self._counts.close()


def _digest(customer: str, kind: str, occurred_at: int, data: str) -> bytes:
    content = codec.encode_sorted((customer, kind, occurred_at)) + canonical_form(data)
    return blake2b(content, digest_size=14).digest()
