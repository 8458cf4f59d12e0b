"""Looks for a text in all that some books hold, as somebody who had them could."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from sqlalchemy import select

from meterbook.storage import schema


def opened(content):
    """Bytes as text, with Parquet and Arrow decompressed."""
    if not isinstance(content, bytes | memoryview):
        return str(content)
    if (content := bytes(content)).startswith(b"PAR1"):
        return str(pq.read_table(pa.BufferReader(content)).to_pylist())
    if content.startswith(b"\xff\xff\xff\xff"):
        return str(pa.ipc.open_stream(content).read_all().to_pylist())
    return content.decode(errors="replace")


def places_of(text, books, *folders):
    """The tables and the files that have it."""
    found = set()
    with books.log.database.read() as tx:
        for table in schema.metadata.sorted_tables:
            cells = (cell for row in tx.execute(select(table)) for cell in row)
            found.update(table.name for cell in cells if text.lower() in opened(cell).lower())
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    if (path := books.log.database.path) and "documents" not in found:
        files += path.parent.glob(f"{path.name}*")
    return found | {
        file.name for file in files if text.lower() in opened(file.read_bytes()).lower()
    }
