"""Listens, serves until told to stop, and then finishes what it has begun."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import closing

import structlog
import uvicorn

from meterbook.api import app
from meterbook.api.calls import Service
from meterbook.api.front import Front
from meterbook.api.helpers import Whereabouts
from meterbook.api.shortcuts import Shortcuts
from meterbook.console import site
from meterbook.core.addresses import is_loopback
from meterbook.core.errors import Refused
from meterbook.server import logs, routine
from meterbook.server.scheduler import Scheduler

_DRAIN_SECONDS = 25
_KEEP_ALIVE_SECONDS = 75  # longer than a proxy's usual 60, so that it is the one to hang up
_logger = structlog.get_logger()


def serve(
    where: Whereabouts,
    host: str,
    port: int,
    scheduled: bool,
    kafka_settings: Mapping[str, str] = {},
) -> str:
    """Gives the address that it listened on."""
    service = Service(where, kafka_settings)
    with closing(service), _listener(host, port) as listener:
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        logs.configure()
        server = server_of(service)
        # Once drained, uvicorn sends itself the signal again, which must not cut the rest short.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        gc.freeze()  # what has been imported need not be looked through at each collection
        sys.setswitchinterval(0.001)  # a commit takes the interpreter's lock back hundreds of times
        lanes = routine.lanes(os.environ) if scheduled else []
        scheduler = Scheduler(where, service.books.log.database, lanes)
        _logger.info("listening", address=address, books=service.books.log.database.name)
        if not is_loopback(host):
            _logger.warning("other machines can connect, in plain HTTP; put a TLS proxy in front")
        service.checker.start()
        scheduler.start()
        try:
            server.run([listener])
        finally:
            scheduler.stop()
    _logger.info("stopped")
    return address


def server_of(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        Front(Shortcuts(app.build(service, site.routes(), site.not_found)), service),
        interface="asgi3",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return uvicorn.Server(config)


def _listener(host: str, port: int) -> socket.socket:
    if not host.strip():  # to a socket, that is every address
        raise Refused("--host is blank")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2_048)
    except OSError as error:
        raise Refused(f"cannot listen on {host}, port {port}: {error.strerror}") from error
