"""Reads and lists what is at s3:// addresses."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
from pyarrow import fs

from meterbook.core.errors import InvalidFile, Unavailable
from meterbook.core.runtime import temporary
from meterbook.events.store.archive_files import file_system

_BYTES_IN_A_REQUEST = 16 << 20


@contextmanager
def _reaching(address: str) -> Iterator[tuple[fs.FileSystem, str]]:
    path = address.removeprefix("s3://").rstrip("/")
    if not (bucket := path.partition("/")[0]):
        raise InvalidFile(f"{address}: names no bucket; write one like s3://bucket/usage.csv")
    try:
        yield file_system(f"s3://{bucket}")[0], path
    except FileNotFoundError:
        raise InvalidFile(f"{address}: there is no such file or folder") from None
    except pa.ArrowInvalid as error:
        raise InvalidFile(f"{address}: {error}") from None
    except OSError as error:
        if temporary.is_out_of_room(error):
            raise
        kind = InvalidFile if "ACCESS_DENIED" in str(error) else Unavailable
        raise kind(f"{address}: cannot be read: {error}") from None


def about(address: str) -> fs.FileInfo:
    with _reaching(address) as (files, path):
        return files.get_file_info(path)


def is_folder(address: str) -> bool:
    return address.endswith("/") or about(address).type == fs.FileType.Directory


def under(address: str) -> list[fs.FileInfo]:
    """A prefix exists only while it has objects, so one that has none is an empty folder."""
    with _reaching(address) as (files, path):
        found = files.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
        if not found:
            if files.get_file_info(bucket := path.partition("/")[0]).type == fs.FileType.NotFound:
                raise InvalidFile(f"{address}: there is no bucket {bucket}")
            if files.get_file_info(path).is_file:
                raise InvalidFile(f"{address}: is a file, not a folder")
        return [its for its in found if its.is_file]


def download(address: str, into: IO[bytes]) -> None:
    with _reaching(address) as (files, path), files.open_input_file(path) as stream:
        shutil.copyfileobj(stream, into, _BYTES_IN_A_REQUEST)
