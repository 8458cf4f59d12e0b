"""A producer for the chaos test, which goes on where it was killed: URL KEY FOLDER NAME."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from time import sleep

from meterbook.client import Client

IN_MARCH = 300  # events; the rest are April's


def event(number):
    """Its customer, month and units."""
    return f"c{number % 7}", 3 if number < IN_MARCH else 4, 1 + number % 13


def main(url, key, folder, name):
    progress = Path(folder, f"{name}.tracked")
    number = progress.stat().st_size if progress.exists() else 0

    def now():
        is_done = Path(folder, f"{name}.done").exists()
        return datetime(2026, 5 if is_done else event(number)[1], 2, tzinfo=UTC)

    client = Client(url, key, spool=Path(folder, name), clock=now, heartbeat_seconds=1)
    while not Path(folder, "go").exists():
        sleep(0.05)
    with progress.open("ab", buffering=0) as tracked:
        while not Path(folder, "stop").exists():
            customer, _, units = event(number)
            client.track(customer, "use", {"units": units}, id=f"{name}-{number}")
            number += tracked.write(b".")
            sleep(0.03)
    Path(folder, f"{name}.done").touch()
    client.flush(120)
    sys.exit(not client.close())


if __name__ == "__main__":
    main(*sys.argv[1:])
