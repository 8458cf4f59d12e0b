"""The stream's archive: files on a disk or S3, which Flink writes and the books only read."""

import os
from collections.abc import Sequence
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from meterbook.core.errors import Unavailable

_S3 = "s3://"


@cache
def file_system(root: str) -> tuple[fs.FileSystem, str]:
    """S3's address and keys come from the usual AWS_ variables."""
    if root.startswith(_S3):
        return fs.S3FileSystem(
            endpoint_override=os.environ.get("AWS_ENDPOINT_URL")
        ), root.removeprefix(_S3)
    return fs.LocalFileSystem(), root


def fetch(root: str, name: str) -> pa.Buffer | None:
    """None if there is no such file."""
    files, folder = file_system(root)
    try:
        with files.open_input_file(f"{folder}/{name}") as file:
            return file.read_buffer()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Unavailable(f"the archive at {root} cannot be read: {error}") from None


def messages_in(parquet: pa.Buffer, columns: Sequence[str] | None = None) -> pa.Table:
    """With times as numbers: an event's in microseconds, and Kafka's in milliseconds."""
    messages = pq.ParquetFile(pa.BufferReader(parquet)).read(columns, use_threads=False)
    fields = (
        field.with_type(pa.int64()) if pa.types.is_timestamp(field.type) else field
        for field in messages.schema
    )
    return messages.cast(pa.schema(fields))


def with_senders(messages: pa.Table, topic: str) -> pa.Table:
    """A message that the books did not pass on has its partition as its sender and its source."""
    partition = pc.binary_join_element_wise(topic, messages["partition"].cast(pa.string()), "/")
    is_direct = pc.is_null(messages["sender"])
    for name in ("sender", "source"):
        column = pc.if_else(is_direct, partition, messages[name])
        messages = messages.set_column(messages.schema.get_field_index(name), name, column)
    return messages
