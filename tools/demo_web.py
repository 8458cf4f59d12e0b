"""Serves the console on throwaway books, and prints a link that signs in."""

import os
import socket
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path

import demo_books
from meterbook import Books
from meterbook.access.passes import sign_in_link
from meterbook.api.helpers import Whereabouts
from meterbook.core.instants import StoppedClock
from meterbook.server.serving import serve


def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, clock = f"http://127.0.0.1:{port}", StoppedClock(demo_books.NOW)
    with tempfile.TemporaryDirectory(prefix="meterbook-demo-") as folder:
        demo_books.make(location := os.fspath(Path(folder, "demo.db")))
        with Books(location, clock=clock, actor="demo") as books:
            printed, opened = (sign_in_link(books.log, "demo", url) for _ in range(2))
            portal = url + books.portal.create("acme").path
        print(f"\nSign in, once:\n  {printed}\nA customer's portal:\n  {portal}")
        print("Ctrl-C stops the server, and deletes its books.\n", flush=True)
        if sys.stdout.isatty():
            threading.Timer(1.5, webbrowser.open, [opened]).start()
        serve(Whereabouts(location, clock), "127.0.0.1", port, scheduled=True)


if __name__ == "__main__":
    main()
