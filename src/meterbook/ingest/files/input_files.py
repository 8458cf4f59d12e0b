"""Opens a file so that it can be read more than once, and tells which format it has."""

import codecs
import gzip
import io
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Literal, cast

from meterbook.core.errors import InvalidFile
from meterbook.core.runtime import temporary
from meterbook.events.store.archive_files import is_on_s3
from meterbook.ingest.files import s3_files

FilePath = str | PathLike[str]
Format = Literal["json", "parquet", "sheet", "csv"]

_MAGIC: dict[bytes, Format] = {
    b"PAR1": "parquet",
    b"PK\x03\x04": "sheet",
    b"\xd0\xcf\x11\xe0": "sheet",
}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}


class InputFile:
    def __init__(self, name: str, raw: IO[bytes], stack: ExitStack, encoding: str | None) -> None:
        self.name, self._raw, self._encoding = name, raw, encoding or "utf-8"
        self.size = raw.seek(0, io.SEEK_END)
        self._content, self._stack = raw, stack
        self.is_gzipped = self.binary().read(2) == b"\x1f\x8b"
        if self.is_gzipped:
            self._content = cast(IO[bytes], gzip.GzipFile(fileobj=self.binary(), mode="rb"))
        self.format = _MAGIC.get(self.binary().read(4)) or self._text_format()
        if self.format == "parquet" and self._content is not raw:
            self._content = self.kept(self.binary())  # it is read out of order

    @property
    def position(self) -> int:
        return self._raw.tell()

    def binary(self) -> IO[bytes]:
        self._content.seek(0)
        return self._content

    def kept(self, stream: IO[bytes]) -> IO[bytes]:
        """A copy of the stream, which lasts as long as this file is open."""
        return _copied(stream, self._stack)

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[IO[str]]:
        encoding = "utf-8-sig" if codecs.lookup(self._encoding).name == "utf-8" else self._encoding
        stream = io.TextIOWrapper(self.binary(), encoding, newline=newline)
        try:
            yield stream
        finally:
            if not stream.closed:
                stream.detach()

    def _text_format(self) -> Format:
        suffix = Path(self.name.lower().removesuffix(".gz")).suffix
        if suffix in _JSON_SUFFIXES | _TABLE_SUFFIXES:
            return "json" if suffix in _JSON_SUFFIXES else "csv"
        with self.text() as text:
            lines = text.read(65_536).lstrip().splitlines()
        return "json" if any(line.startswith(("{", "[")) for line in lines[:2]) else "csv"


def printable_name(path: str) -> str:
    return path.encode(errors="replace").decode()


@contextmanager
def opened(path: FilePath, encoding: str | None) -> Iterator[InputFile]:
    """The file, or standard input for `-`. Any failure to read it becomes an InvalidFile."""
    given = fspath(path)
    name = "standard input" if given == "-" else printable_name(given)
    try:
        with temporary.room_needed(), ExitStack() as stack:
            yield InputFile(name, _seekable(given, stack), stack, encoding)
    except UnicodeError as error:
        raise InvalidFile(
            f"{name}: is not {encoding or 'UTF-8'} text; name its encoding with --encoding,"
            " as in --encoding cp1252 or --encoding utf-16"
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidFile(f"{name}: is a damaged or incomplete gzip file: {error}") from error
    except OSError as error:
        raise InvalidFile(f"{name}: {error.strerror or error}") from error


def _seekable(given: str, stack: ExitStack) -> IO[bytes]:
    if is_on_s3(given):
        s3_files.download(given, copy := stack.enter_context(TemporaryFile()))  # noqa: SIM115
        return copy
    raw = sys.stdin.buffer if given == "-" else stack.enter_context(Path(given).open("rb"))  # noqa: SIM115
    return _copied(raw, stack) if given == "-" or not raw.seekable() else raw


def _copied(stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    return copy
