"""The command line: a thin skin on `Books`. The engine is imported only when a command runs."""

import io
import sys

from meterbook.cli import (
    audit,
    billing,
    books,
    contracts,
    events,
    finance,
    monitor,
    payments,
    server,
    streams,
    terms,
)
from meterbook.cli.frame import app

__all__ = [
    "app",
    "audit",
    "billing",
    "books",
    "contracts",
    "events",
    "finance",
    "main",
    "monitor",
    "payments",
    "server",
    "streams",
    "terms",
]


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    app(prog_name="meterbook")
