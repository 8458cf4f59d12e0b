"""Reads a warehouse export as its user would."""

from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from meterbook.core.decimals import trimmed
from meterbook.events.store import archive_files
from meterbook.warehouse.tables import TABLES


def files_of(folder, table):
    names = archive_files.names_in(str(folder), table)
    return [
        pq.read_table(pa.BufferReader(archive_files.fetch(str(folder), f"{table}/{name}")))
        for name in names
        if name.endswith(".parquet")
    ]


def query(folder, sql):
    """Decimals and dates come as text."""

    def shown(value):
        if isinstance(value, Decimal):
            return str(trimmed(value))
        return f"{value:%m-%d}" if hasattr(value, "day") else value

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as session:
        for table in TABLES:
            if table.name in sql:
                session.register(table.name, pa.concat_tables(files_of(folder, table.name)))
        return [tuple(map(shown, row)) for row in session.execute(sql).fetchall()]


def units(folder):
    """By day, from the events and from the daily usage, which must agree."""
    of_events = query(
        folder,
        "SELECT make_timestamp(epoch_us(occurred_at))::DATE,"
        " sum((data->>'units')::DECIMAL(38, 12)) FROM events GROUP BY 1 ORDER BY 1",
    )
    of_usage = "SELECT day, sum(quantity) FROM daily_usage GROUP BY 1 ORDER BY 1"
    assert query(folder, of_usage) == of_events
    return dict(of_events)


def export(books, folder):
    """Gives how many files of each table were written."""
    return {its.name: its.written for its in books.export_warehouse(folder).tables if its.written}


def stamps(folder):
    """They change if a file on a disk is replaced."""
    return {
        str(path.relative_to(folder)): (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in folder.rglob("*")
        if path.is_file()
    }
