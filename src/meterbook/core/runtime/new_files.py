"""Writes a file that must be whole or absent."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from meterbook.core.errors import Refused
from meterbook.core.runtime import temporary


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A place to write, readable only by its owner, that becomes `path` once it is on disk."""
    if path.exists():
        raise Refused(f"{path} exists; name a new file")
    temporary.remove_abandoned(path.parent)
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(temporary.folder(temporary.new_name(path.parent)))
        except OSError as error:
            raise Refused(f"{path}: {error.strerror or error}") from error
        (partial := folder / "partial").touch(mode=0o600)
        try:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
        except OSError as error:
            if temporary.is_out_of_room(error):
                raise Refused(f"there is no room for {path} on its disk") from error
            raise
        partial.rename(path)


def write_whole(path: Path, content: bytes | IO[bytes]) -> None:
    """It replaces any file that is there. Readers of a folder pass over names with a dot."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        shutil.copyfileobj(io.BytesIO(content) if isinstance(content, bytes) else content, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
