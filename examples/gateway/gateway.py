"""A gateway that checks before each request, and reports the usage after it."""

import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

from meterbook import MeterbookError
from meterbook.client import Client

meterbook = Client(
    os.environ["METERBOOK_URL"], os.environ["METERBOOK_KEY"], spool=os.environ["SPOOL"]
)


def complete(customer: str, tokens: int) -> tuple[int, str]:
    request_id = str(uuid4())  # never the caller's, who could use one reservation again and again
    check = meterbook.check(
        customer, reserve="1.00", request_id=request_id, when_unreachable="deny"
    )
    if not check.allowed:
        return 503 if check.reason == "unreachable" else 402, str(check.reason)
    # The real work goes here. If it fails, call meterbook.release(customer, request_id).
    meterbook.track(customer, "llm.call", {"tokens": tokens}, request_id=request_id)
    return 200, "done"


class Handler(BaseHTTPRequestHandler):
    timeout = 10  # or an idle connection would hold up the shutdown

    def do_POST(self) -> None:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        customer, tokens = query.get("customer"), query.get("tokens", "")
        status, text = 400, "POST /complete?customer=C&tokens=N"
        if url.path == "/complete" and customer and tokens.isdecimal():
            try:
                status, text = complete(customer, int(tokens))
            except MeterbookError as error:
                self.log_error("%s", error)
                status, text = 500, "billing failed"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


class Server(ThreadingHTTPServer):
    daemon_threads = False  # requests finish, and track their usage, before the client closes
    request_queue_size = 128


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
with meterbook, Server(("127.0.0.1", int(os.environ.get("PORT", 0))), Handler) as server:
    print(f"listening on {server.server_port}", flush=True)
    server.serve_forever()
