"""The tables and the names of their files. docs/warehouse.md explains each column."""

import re
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from itertools import islice
from typing import Any

import pyarrow as pa
from msgspec import Struct

from meterbook.core.instants import EPOCH
from meterbook.events.event import EXPORTED

_TEXT, _WHOLE, _FLAG, _DATE = pa.string(), pa.int64(), pa.bool_(), pa.date32()
_INSTANT, _EXACT = pa.timestamp("us", "UTC"), pa.decimal128(38, 12)
_DAY, _PART = r"\d{4}-\d\d-\d\d", r"\d{6}"
_ROWS_AT_ONCE = 20_000


class Table(Struct, frozen=True):
    name: str
    stems: str  # a pattern for the names of its files
    schema: pa.Schema

    def file(self, stem: object) -> str:
        return f"{self.name}/{stem}.parquet"

    def file_of_day(self, day: int) -> str:
        return self.file(date_of(day))

    def has(self, file: str) -> bool:
        return bool(re.fullmatch(rf"{self.name}/{self.stems}\.parquet", file))

    def days_of(self, files: Iterable[str]) -> set[int]:
        stems = (file[len(self.name) + 1 :].partition(".")[0] for file in filter(self.has, files))
        return {(date.fromisoformat(stem) - EPOCH.date()).days for stem in stems}

    def in_parts(self, rows: Iterable[dict[str, Any]]) -> Iterator[pa.Table]:
        """A decimal that does not fit is an error, and is never rounded here."""
        remaining = iter(rows)
        while part := list(islice(remaining, _ROWS_AT_ONCE)):
            yield pa.Table.from_pylist(part, self.schema)


def date_of(day: int) -> date:
    """Days are counted from the epoch, in UTC."""
    return EPOCH.date() + timedelta(days=day)


def _columns(**kinds: pa.DataType) -> pa.Schema:
    return pa.schema(kinds.items())


EVENTS = Table("events", _DAY, EXPORTED)
DAILY_USAGE = Table(
    "daily_usage",
    _DAY,
    _columns(
        day=_DATE,
        customer=_TEXT,
        meter=_TEXT,
        aggregation=_TEXT,
        dimensions=_TEXT,
        events=_WHOLE,
        quantity=_EXACT,
        day_value=_EXACT,
        closing_level=_EXACT,
    ),
)

INVOICE_LINES = Table(
    "invoice_lines",
    _PART,
    _columns(
        document=_TEXT,
        line=_WHOLE,
        document_kind=_TEXT,
        purpose=_TEXT,
        customer=_TEXT,
        subscription_id=_WHOLE,
        issued_at=_INSTANT,
        issue_date=_DATE,
        period_start=_INSTANT,
        period_end=_INSTANT,
        amends=_TEXT,
        cancels=_TEXT,
        replaces=_TEXT,
        kind=_TEXT,
        description=_TEXT,
        plan=_TEXT,
        meter=_TEXT,
        quantity=_EXACT,
        unit_price=_TEXT,
        per=_EXACT,
        currency=_TEXT,
        amount=_EXACT,
        tax_rate=_EXACT,
        adjustment_for_period=_INSTANT,
        advance_for_period=_INSTANT,
        grant_id=_WHOLE,
    ),
)

LEDGER_ENTRIES = Table(
    "ledger_entries",
    _PART,
    _columns(
        id=_WHOLE,
        document=_TEXT,
        booked_at=_INSTANT,
        customer=_TEXT,
        subscription_id=_WHOLE,
        account=_TEXT,
        account_code=_TEXT,
        origin=_TEXT,
        currency=_TEXT,
        amount=_EXACT,
        period_start=_INSTANT,
        period_end=_INSTANT,
        adjustment_for_period=_INSTANT,
        usage_month=_TEXT,
        month=_TEXT,
        tax_rate=_TEXT,
    ),
)

BALANCES = Table(
    "balances",
    "current",
    _columns(
        grant_id=_WHOLE,
        customer=_TEXT,
        subscription_id=_WHOLE,
        commitment=_TEXT,
        invoice=_TEXT,
        free=_FLAG,
        postpaid=_FLAG,
        state=_TEXT,
        starts_at=_INSTANT,
        expires_at=_INSTANT,
        unit=_TEXT,
        amount=_EXACT,
        drawn=_EXACT,
        expired=_EXACT,
        revoked=_EXACT,
        refunded=_EXACT,
        rolled_over=_EXACT,
        balance=_EXACT,
        unbilled=_EXACT,
        available=_EXACT,
    ),
)

TABLES = EVENTS, DAILY_USAGE, INVOICE_LINES, LEDGER_ENTRIES, BALANCES
