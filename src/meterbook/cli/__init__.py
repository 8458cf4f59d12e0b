"""The command line: a thin skin on `Books`. The engine is imported only when a command runs."""

import io
import sys
from importlib import import_module

from meterbook.cli.frame import app

__all__ = ["app", "main"]

# Each adds its commands as it is imported.
_TOPICS = [
    *("billing", "books", "terms", "events", "sources", "backfills", "contracts"),
    *("commitments", "audit", "finance", "monitor", "server", "sync", "kafka", "flink", "checks"),
    *("payments", "data", "shadow"),
]
for _topic in _TOPICS:
    import_module(f"meterbook.cli.commands.{_topic}")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    app(prog_name="meterbook")
