"""Compares a file that came as bytes, and keeps the result."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core.errors import InvalidFile, Refused
from meterbook.core.runtime import temporary
from meterbook.events.store.chain import Log
from meterbook.ingest.options import FileOptions
from meterbook.shadowing import kept
from meterbook.shadowing.report import shadow

EVENTS_KEPT = 100  # for each cause
_SUFFIXES = re.compile(r"(\.[a-z]{1,8})?(\.gz)?$")


class Upload(Struct, frozen=True):
    name: str  # the sender's word, so it is never part of a path
    content: bytes


def compare(
    log: Log, id: str, upload: Upload, options: FileOptions, customers: Sequence[str]
) -> None:
    name = "".join(filter(str.isprintable, upload.name))[-200:] or "the file"
    suffixes = _SUFFIXES.search(name.lower())
    erasure = kept.last_erasure(log)
    with temporary.folder() as folder:
        path = folder / f"upload{suffixes[0] if suffixes else ''}"
        with temporary.room_needed():
            path.write_bytes(upload.content)
        try:
            found = shadow(log, path, options, customers or None, EVENTS_KEPT)
        except Refused as error:
            if str(path) not in str(error):
                raise
            raise InvalidFile(str(error).replace(str(path), name)) from None
    kept.keep(log, id, replace(found, file=name), customers, erasure)
