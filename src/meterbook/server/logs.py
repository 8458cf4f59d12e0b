"""The server's log: one JSON object a line, on standard error."""

import logging

import structlog
from structlog.stdlib import ProcessorFormatter


def configure() -> None:
    structlog.configure(
        processors=[ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        ProcessorFormatter(
            processors=[
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper(fmt="iso", key="at"),
                ProcessorFormatter.remove_processors_meta,
                structlog.processors.format_exc_info,  # a traceback with no variables in it
                structlog.processors.JSONRenderer(),
            ]
        )
    )
    # Others' lesser messages hold addresses, and an address may hold a secret.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("meterbook").setLevel(logging.INFO)
    logging.captureWarnings(True)
