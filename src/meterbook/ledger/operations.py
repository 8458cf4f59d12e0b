"""What a person does with the ledger: read its journal, and lock a month."""

import re
from collections.abc import Sequence
from datetime import UTC

from msgspec.structs import asdict
from sqlalchemy import Connection

from meterbook.accounts import account_store
from meterbook.accounts.terms import open_periods
from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog
from meterbook.core import names
from meterbook.core.display import some
from meterbook.core.errors import Fields, Refused, quoted
from meterbook.core.instants import MICROSECOND, When, instant_of
from meterbook.core.periods import month_of
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents import advances
from meterbook.invoicing.snapshot import Snapshot
from meterbook.ledger import journal, locks, releases
from meterbook.ledger.journal import Posting
from meterbook.ledger.locks import Locks
from meterbook.ledger.revenue import unlocked_accruals
from meterbook.ledger.tax_report import TaxRow, tax_report
from meterbook.storage import rows
from meterbook.storage.schema import entries


class CodedPosting(Posting, frozen=True, kw_only=True):
    account_code: str  # in the seller's own ledger; the account's name, where the catalog has none


def coded(posting: Posting, catalog: Catalog) -> CodedPosting:
    rate = catalog.tax_rates.get(posting.tax_rate or "")
    code = (rate and rate.account_code) or catalog.account_codes.get(posting.account)
    return CodedPosting(**asdict(posting), account_code=code or posting.account)


class Ledger:
    def __init__(self, log: Log) -> None:
        self._log = log

    def journal(self, start: When | None = None, end: When | None = None) -> Sequence[CodedPosting]:
        """The entries that were booked from `start` up to `end`."""
        within = [entries.c.booked_at >= instant_of(start)] if start else []
        within += [entries.c.booked_at < instant_of(end)] if end else []
        with self._log.database.read() as tx:
            catalog = catalog_store.current_catalog(tx)
            return [coded(posting, catalog) for posting in journal.booked(tx, *within)]

    def tax_report(self, start: When | None = None, end: When | None = None) -> Sequence[TaxRow]:
        """Of the documents that were issued from `start` up to `end`."""
        return tax_report(self._log.database, start, end)

    def lock(self, month: str, reason: str, *, force: bool = False) -> None:
        """Fix the revenue of a month and all before it. Later changes go to the month after."""
        reason, snapshot = names.reason(reason), Snapshot.take(self._log)
        if not re.fullmatch(r"20[0-9]{2}-(0[1-9]|1[0-2])", month):
            raise Refused(f"{quoted(month)} is not a month; write one like 2026-03")
        if month >= month_of(snapshot.now, UTC):
            raise Refused(f"{month} has not ended")
        if not force and (waiting := sorted(_not_closed(snapshot, month))):
            raise Refused(
                f"periods that ended by then have not closed, for {some(waiting)}, and a lock"
                " cannot be undone. Close them; or lock what they have accrued, with ",
                Fields("force"),
            )
        with self._log.database.write() as tx:
            before = _locks_before(tx, month)
            # Or a later correction of a fee in advance would change the month after all.
            for some_of in rows.in_parts(list(advances.load(tx, None))):
                accounts = account_store.load_accounts(tx, some_of)
                releases.release(self._log, tx, accounts, (), snapshot.now)
        accruals = unlocked_accruals(Snapshot.take(self._log), before)
        with self._log.database.write() as tx:
            if _locks_before(tx, month).through != before.through:
                raise Refused("another month has just been locked; try again")
            fixed = [accrual for accrual in accruals if accrual.month <= month]
            summary = f"locked revenue through {month}"
            self._log.decide(
                tx, locks.LOCK, summary, reason, month=month, accruals=fixed, with_releases=True
            )


def _locks_before(tx: Connection, month: str) -> Locks:
    found = Locks(locks.load_locks(tx), chain.head_of(tx).seq)
    if month <= found.through:
        raise Refused(f"revenue is already locked through {found.through}")
    return found


def _not_closed(snapshot: Snapshot, month: str) -> set[str]:
    catalog, now = snapshot.catalog, snapshot.now
    return {
        name
        for name, account in snapshot.accounts(now).items()
        for subscription in account.subscriptions
        if (first := next(open_periods(catalog, account.customer, subscription, now), None))
        and month_of(first.period.end - MICROSECOND, account.customer.zone) <= month
    }
