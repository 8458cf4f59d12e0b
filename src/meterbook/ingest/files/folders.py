"""The files of usage in a folder, on a disk or S3."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct
from pyarrow import fs

from meterbook.core.errors import InvalidFile, quoted
from meterbook.events.store.archive_files import is_on_s3
from meterbook.ingest.files import s3_files
from meterbook.ingest.files.input_files import FilePath, printable_name
from meterbook.storage.database import Database

# Names that programs give to their own files, and to those that they are still writing.
_is_passed_over = re.compile(
    r"[._~].*|.*(~|\.(tmp|temp|part|partial|filepart|crdownload|inprogress|_copying_))",
    re.IGNORECASE | re.DOTALL,
).fullmatch


class Listed(Struct, frozen=True):
    """One version of a file."""

    path: str
    size: int
    modified: int  # in nanoseconds
    identity: str  # the same while it grows, and after it is renamed


def place_of(folder: FilePath) -> str:
    """One spelling for each folder."""
    given = os.fspath(folder)
    return re.sub(r"(?<=[^:/])/+$", "", given) if is_on_s3(given) else str(Path(given).resolve())


def expanded(paths: Iterable[FilePath], match: str | None, books: Database) -> Iterator[str]:
    """With each folder's files in its place."""
    for path in (os.fspath(path) for path in paths):
        if not (s3_files.is_folder(path) if is_on_s3(path) else path != "-" and _is_dir(path)):
            yield path
        elif found := files_in(path, match, books):
            yield from (file.path for file in found)
        else:
            which = f" that matches {quoted(match)}" if match else ""
            raise InvalidFile(f"{printable_name(path)}: has no file{which} to read")


def _is_dir(path: str) -> bool:
    with suppress(OSError):  # opening it as a file will name the cause
        return Path(path).is_dir()
    return False


def files_in(folder: str, match: str | None, books: Database) -> list[Listed]:
    """With those of the folders inside it, in the order of their names."""
    try:
        found = [*(_on_s3(folder) if is_on_s3(folder) else _on_disk(folder, frozenset()))]
    except OSError as error:
        name = printable_name(error.filename or folder)
        raise InvalidFile(f"{name}: {error.strerror or error}") from error
    wanted = (its for its in found if not match or fnmatchcase(Path(its.path).name, match))
    return sorted(
        (its for its in wanted if not books.has_file(its.path)), key=lambda file: file.path
    )


def is_unchanged(file: Listed) -> bool:
    if is_on_s3(file.path):
        found = s3_files.about(file.path)
        return bool(found.is_file) and _of_object(found) == file
    with suppress(OSError):
        return _of_file(file.path, Path(file.path).stat()) == file
    return False


def _on_disk(folder: str, above: frozenset[Path]) -> Iterator[Listed]:
    if (real := Path(folder).resolve()) in above:  # a link that leads back up
        return
    with os.scandir(folder) as entries:
        named = [entry for entry in entries if not _is_passed_over(entry.name)]
    for entry in named:
        with suppress(FileNotFoundError):  # it has just been moved away
            if entry.is_dir():
                yield from _on_disk(entry.path, above | {real})
            elif entry.is_file():
                yield _of_file(entry.path, Path(entry.path).stat())


def _of_file(path: str, status: os.stat_result) -> Listed:
    return Listed(path, status.st_size, status.st_mtime_ns, str(status.st_ino))


def _on_s3(folder: str) -> Iterator[Listed]:
    for file in map(_of_object, s3_files.under(folder)):
        if not any(map(_is_passed_over, file.path[len(folder.rstrip("/")) + 1 :].split("/"))):
            yield file


def _of_object(found: fs.FileInfo) -> Listed:
    # A listing may give fractions of a second, which a look at one object does not.
    return Listed(f"s3://{found.path}", found.size, found.mtime_ns // 10**9 * 10**9, found.path)
