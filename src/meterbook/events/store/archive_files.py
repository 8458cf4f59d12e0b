"""Files of events outside the database, on a disk or S3, such as the stream's archive."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from meterbook.core.errors import Unavailable
from meterbook.core.runtime.new_files import write_whole

_S3 = "s3://"
_BYTES_SENT_AT_ONCE = 32 << 20


def is_on_s3(place: str) -> bool:
    return place.startswith(_S3)


@cache
def file_system(root: str) -> tuple[fs.FileSystem, str]:
    """S3's address and keys come from the usual AWS_ variables."""
    if is_on_s3(root):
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


def write(root: str, name: str, content: bytes) -> None:
    """Whole or not at all, and durably. It replaces a file of that name."""
    files, folder = file_system(root)
    try:
        if is_on_s3(root):
            with files.open_output_stream(f"{folder}/{name}", compression=None) as file:
                file.write(content)
        else:
            _write_on_disk(folder, name, content)
    except OSError as error:
        raise Unavailable(f"{root}/{name} cannot be written: {error}") from None


def _write_on_disk(folder: str, name: str, content: bytes | IO[bytes]) -> None:
    """A new folder is as private as the books are. One that is there keeps its permissions."""
    Path(folder).mkdir(0o700, parents=True, exist_ok=True)
    write_whole(Path(folder, name), content)


def upload(root: str, name: str, source: Path) -> None:
    """As `write`, for what may not fit in memory. It may leave a file named .NAME.partial."""
    if source.stat().st_size <= _BYTES_SENT_AT_ONCE:
        return write(root, name, source.read_bytes())
    files, folder = file_system(root)
    try:
        with source.open("rb") as content:
            if not is_on_s3(root):
                return _write_on_disk(folder, name, content)
            # A stream that is interrupted still completes its object, with what it has so far.
            within, _, base = f"{folder}/{name}".rpartition("/")
            partial = f"{within}/.{base}.partial"
            with files.open_output_stream(partial, compression=None) as file:
                while part := content.read(_BYTES_SENT_AT_ONCE):
                    file.write(part)
                    file.flush()  # or parts would queue in memory
            files.move(partial, f"{folder}/{name}")
    except OSError as error:
        raise Unavailable(f"{root}/{name} cannot be written: {error}") from None


def names_in(root: str, within: str) -> list[str]:
    return sorted(sizes_in(root, within))


def sizes_in(root: str, within: str) -> dict[str, int]:
    """Of the files in a folder, which need not exist."""
    files, folder = file_system(root)
    selector = fs.FileSelector(f"{folder}/{within}".rstrip("/"), allow_not_found=True)
    try:
        return {its.base_name: its.size for its in files.get_file_info(selector) if its.is_file}
    except OSError as error:
        raise Unavailable(f"{root}/{within} cannot be listed: {error}") from None


def remove(root: str, name: str) -> None:
    files, folder = file_system(root)
    try:
        with suppress(FileNotFoundError):
            files.delete_file(f"{folder}/{name}")
    except OSError as error:
        raise Unavailable(f"{root}/{name} cannot be deleted: {error}") from None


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
