"""The double-entry ledger. Its entries are written with each document, and never change."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, select

from meterbook.core import decimals
from meterbook.core.decimals import ZERO, minus, plain
from meterbook.core.errors import Damaged, quoted
from meterbook.core.ledger_accounts import LedgerAccount
from meterbook.storage import rows
from meterbook.storage.schema import entries

# Why revenue was earned, or was deferred.
Origin = Literal[
    "rating",
    "one_off",
    "advance",
    "grant",
    "free_grant",
    "expiry",
    "carried_over",
    "overage",
    "true_up",
    "interim",
    "included_tax",
    "void",
    "payment",
    "refund",
    "chargeback",
    "reversal",
]

_WORDS = {
    "one_off": "one-off",
    "advance": "fee in advance",
    "grant": "prepaid",
    "free_grant": "free grant",
    "carried_over": "prepaid elsewhere",
    "expiry": "prepaid expired",
    "overage": "overage",
    "true_up": "true-up",
    "interim": "interim invoice",
    "included_tax": "tax in the price",
}


class Posting(Struct, frozen=True, kw_only=True):
    """One leg of a journal entry: a debit or a credit to one account."""

    document: str
    booked_at: datetime
    customer: str
    subscription_id: int
    account: LedgerAccount
    origin: Origin | None = None
    currency: str
    amount: Decimal  # a debit; negative for a credit
    period_start: datetime
    period_end: datetime
    adjustment_for_period: datetime | None = None
    # On revenue: the month of the usage, and the month that recognizes it. They differ in a
    # catch-up, which is revenue for a month that was already locked.
    usage_month: str | None = None
    month: str | None = None
    tax_rate: str | None = None  # on tax: the name of its rate, if that has one

    @property
    def debit(self) -> Decimal | None:
        return self.amount if self.amount >= 0 else None

    @property
    def credit(self) -> Decimal | None:
        return self.amount.copy_abs() if self.amount < 0 else None

    @property
    def label(self) -> str:
        if self.month != self.usage_month:
            return f"catch-up in {self.month} for {self.usage_month}"
        if self.origin != "rating":
            return _WORDS.get(self.origin or "", self.origin or self.tax_rate or "")
        return f"{'adjustment' if self.adjustment_for_period else 'usage'} for {self.month}"


class JournalEntry(Struct, frozen=True):
    """Postings of one document, in one currency. One that does not balance cannot be made."""

    postings: tuple[Posting, ...]

    def __post_init__(self) -> None:
        (document, currency), *others = {(leg.document, leg.currency) for leg in self.postings}
        if others:
            raise ValueError(f"the journal entry for {document} mixes documents or currencies")
        if off := decimals.total(posting.amount for posting in self.postings):
            raise Damaged(
                f"the journal entry for {document} is out of balance by {plain(off)} {currency},"
                " so nothing was written; run `meterbook verify`"
            )

    @classmethod
    def transfer(cls, debit: Posting, to: LedgerAccount, **differences: Any) -> "JournalEntry":
        """The debit, and the same amount credited to another account."""
        credit = replace(debit, account=to, amount=minus(ZERO, debit.amount), **differences)
        return cls((debit, credit))


def book(tx: Connection, made: Iterable[JournalEntry]) -> None:
    postings = (posting for entry in made for posting in entry.postings)
    stored = [asdict(posting) | {"amount": plain(posting.amount)} for posting in postings]
    rows.add_numbered(tx, entries, stored)


def booked(tx: Connection, *conditions: Any) -> Iterator[Posting]:
    columns = [entries.c[name] for name in Posting.__struct_fields__]
    query = select(*columns).where(*conditions).order_by(entries.c.id)
    with tx.execute(query.execution_options(yield_per=5_000)) as found:
        for row in found.mappings():
            if (amount := decimals.parse(row["amount"])) is None:
                what = f"{row['document']}, {row['account']}"
                raise Damaged(f"the amount for {what} cannot be read: {quoted(row['amount'])}")
            yield Posting(**{**row, "amount": amount})
