"""The accounts of the ledger."""

from typing import Literal

LedgerAccount = Literal[
    "receivable", "cash", "deferred", "revenue", "tax", "bad_debt", "rounding", "carried_over"
]
