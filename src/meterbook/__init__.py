"""Usage metering and billing that stays right when events are late, repeated or out of order."""

from importlib import import_module
from typing import TYPE_CHECKING

from meterbook.core.errors import (
    Damaged,
    InvalidFile,
    InvalidTerms,
    MeterbookError,
    NotFound,
    Refused,
    RetroactiveEdit,
    Unavailable,
)

if TYPE_CHECKING:
    from meterbook.accounts.editing.edits import Manner
    from meterbook.accounts.tax_services import TaxQuery
    from meterbook.audit.evidence import verify_bundle
    from meterbook.books import Books
    from meterbook.core.tax import TaxRate
    from meterbook.ingest.options import FileOptions
    from meterbook.ingest.watching import Watch
    from meterbook.integrations.brokers import Topic
    from meterbook.integrations.flink.options import RunOptions
    from meterbook.replay.bill import bill

__all__ = [
    "Books",
    "Damaged",
    "FileOptions",
    "InvalidFile",
    "InvalidTerms",
    "Manner",
    "MeterbookError",
    "NotFound",
    "Refused",
    "RetroactiveEdit",
    "RunOptions",
    "TaxQuery",
    "TaxRate",
    "Topic",
    "Unavailable",
    "Watch",
    "bill",
    "verify_bundle",
]

# Imported on first use, so that `meterbook --help` loads none of the engine.
_HOMES = {
    "Books": "books",
    "FileOptions": "ingest.options",
    "Manner": "accounts.editing.edits",
    "RunOptions": "integrations.flink.options",
    "TaxQuery": "accounts.tax_services",
    "TaxRate": "core.tax",
    "Topic": "integrations.brokers",
    "Watch": "ingest.watching",
    "bill": "replay.bill",
    "verify_bundle": "audit.evidence",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'meterbook' has no attribute {name!r}")
    return getattr(import_module(f"meterbook.{_HOMES[name]}"), name)
