"""The client's log. Its exceptions name no cause, such as a bad certificate, and only this does.

It is a file, since a Python logger would make the client's threads wait for the interpreter's lock.
The client has one log for the whole process.
"""

import atexit
import os
from functools import cache
from pathlib import Path
from tempfile import mkstemp
from typing import Any

import pulsar


@cache
def _path() -> Path:
    descriptor, name = mkstemp(prefix="meterbook-pulsar-")
    os.close(descriptor)
    atexit.register((path := Path(name)).unlink, missing_ok=True)
    return path


def logger() -> Any:
    return pulsar.FileLogger(pulsar.LoggerLevel.Error, str(_path()))


def clear() -> None:
    _path().write_bytes(b"")


def first_error() -> str:
    """Since it was cleared, without its time and place."""
    line = _path().read_text(errors="replace").partition("\n")[0]
    return line.partition(" | ")[2].rpartition("] ")[2]
