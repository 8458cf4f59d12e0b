"""DuckDB, for work on columns that may not fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import RLock

import duckdb
import pyarrow as pa

from meterbook.core.errors import NoRoom
from meterbook.core.runtime import temporary

DuckDBSession = duckdb.DuckDBPyConnection

_MOST_BYTES = 128 << 20


class _Engine:
    """DuckDB's folder for what does not fit in memory exists only while there is work."""

    def __init__(self) -> None:
        temporary.remove_abandoned()
        self._spill = temporary.new_name()
        self._folder, self._users, self._lock = ExitStack(), 0, RLock()
        self._database = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "memory_limit": "900MB",
                "preserve_insertion_order": False,
                "python_enable_replacements": False,
                "temp_directory": str(self._spill),
            }
        )

    @contextmanager
    def cursor(self) -> Iterator[DuckDBSession]:
        with self._lock:
            if not self._users:
                self._folder.enter_context(temporary.folder(self._spill))
            self._users += 1
        try:
            with self._database.cursor() as session:
                yield session
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._folder.close()


_engine = cache(_Engine)


@contextmanager
def duckdb_session() -> Iterator[DuckDBSession]:
    """A connection whose temporary tables are its own, and go when it closes."""
    with _engine().cursor() as session:
        session.execute("SET enable_progress_bar = false")
        try:
            yield session
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            cause = str(error).splitlines()[0]
            raise NoRoom(f"the work fits neither in memory nor in TMPDIR: {cause}") from error


def gathered(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Small tables joined into ones that are worth a query, and that still fit in memory."""
    held: list[pa.Table] = []
    count = size = 0
    for table in tables:
        held.append(table)
        count, size = count + table.num_rows, size + table.nbytes
        if count >= rows or size >= _MOST_BYTES:
            yield pa.concat_tables(held)
            held, count, size = [], 0, 0
    if count:
        yield pa.concat_tables(held)


def streamed(
    session: DuckDBSession, query: str, schema: pa.Schema, rows: int
) -> Iterator[pa.Table]:
    """A query's result, so many rows at a time."""
    reader: pa.RecordBatchReader = session.sql(query).to_arrow_reader(rows)
    for batch in reader:
        yield pa.Table.from_batches([batch]).cast(schema)


def load(session: DuckDBSession, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Add rows to a temporary table, making it if need be."""
    session.register("part", schema.empty_table())
    session.execute(f"CREATE TEMP TABLE IF NOT EXISTS {name} AS FROM part")
    for part in gathered(tables, 100_000):
        session.register("part", part)
        session.execute(f"INSERT INTO {name} FROM part")


def fill(session: DuckDBSession, name: str, query: str, parts: Iterable[pa.Table]) -> bool:
    """Make a temporary table of a query's rows for each `part`. False if there was no part."""
    made = False
    for part in parts:
        session.register("part", part)
        session.execute(
            f"INSERT INTO {name} {query}" if made else f"CREATE TEMP TABLE {name} AS {query}"
        )
        made = True
    return made


def table_of(rows: Iterable[Sequence[object]], *names: str) -> pa.Table:
    """From at least one row."""
    return pa.table(list(map(pa.array, zip(*rows, strict=True))), names=names)
