"""Imports a bank statement: reads all of it, and then records it in short transactions."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import PurePath

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.core.decimals import summed
from meterbook.core.display import some
from meterbook.core.errors import Fields, InvalidFile
from meterbook.events.store.chain import Log
from meterbook.ingest.files import statement_rows
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.files.statement_rows import Statement
from meterbook.ingest.options import FileOptions
from meterbook.payments import receivables
from meterbook.payments.batches import BatchRecorder
from meterbook.payments.matching import Matcher, RowResult
from meterbook.payments.named_invoices import named_in
from meterbook.payments.position import Position
from meterbook.payments.receivables import Receivable
from meterbook.payments.transfers import Transfer, transfers_of
from meterbook.storage import schema

_ROWS_AT_ONCE = 50
_PAUSE_SECONDS = 0.005  # in which a writer that is waiting gets the lock
_MOST_HINTS = 3


class ImportedPayments(Struct, frozen=True, kw_only=True):
    file: str
    dry_run: bool
    recorded: int  # rows, as are the next three
    repeats: int
    skipped: int
    needs_a_person: int
    totals: dict[str, Decimal]  # of what was recorded, by currency
    rows: Sequence[RowResult]


def import_file(log: Log, path: FilePath, options: FileOptions, dry_run: bool) -> ImportedPayments:
    statement = statement_rows.read(path, options)
    with log.database.read() as tx:
        _check_currency_is_known(tx, statement)
        every = transfers_of(statement, named_in(tx, statement.rows, log.now()))
    transfers = [its for its in every if its.row.kind != "note" or its.named.invoices]
    matcher = Matcher(transfers, log.now())
    if dry_run:
        with log.database.read() as tx:
            position = Position(tx, transfers, log.now())
        results = [matcher.match(position, transfer)[0] for transfer in transfers]
    else:
        results = list(_record(log, matcher, transfers, PurePath(statement.name).name))
    counts = Counter(result.outcome for result in results)
    recorded = (its for its in results if its.outcome == "recorded")
    return ImportedPayments(
        file=statement.name,
        dry_run=dry_run,
        recorded=counts["recorded"],
        repeats=counts["repeat"],
        skipped=counts["skipped"],
        needs_a_person=counts["needs_a_person"],
        totals=summed(*({str(its.currency): its.amount} for its in recorded if its.amount)),
        rows=_with_hints(log, transfers, results),
    )


def _check_currency_is_known(tx: Connection, statement: Statement) -> None:
    """Or euros that arrive for an invoice in dollars would be booked as dollars."""
    said = {row.currencies: row.row for row in reversed(statement.rows) if row.kind == "booked"}
    if statement.is_plain or all(codes and len(codes) == 1 for codes in said):
        return
    billed = set(tx.scalars(select(schema.receivables.c.currency).distinct()))
    for codes, row in said.items():
        if len(could := billed & (codes or billed)) > 1:
            what = f"the amount in row {row}" if len(said) > 1 else "its amounts"
            raise InvalidFile(
                f"{statement.name}: {what} could be in {' or '.join(sorted(could))}; give the"
                " account's currency with ",
                Fields("currency"),
            )


def _record(
    log: Log, matcher: Matcher, transfers: Sequence[Transfer], file: str
) -> Iterator[RowResult]:
    """Each part is decided under the lock, so two imports at once record a row only once."""
    start, size = 0, _ROWS_AT_ONCE
    while part := transfers[start : start + size]:
        with log.database.write() as tx:
            position = Position(tx, part, log.now())
            before = dict(position.owed)
            matched = [matcher.match(position, transfer) for transfer in part]
            if new := [its for _, own in matched for its in own]:
                BatchRecorder(log, tx).pay_all(new, before, file)
        yield from (result for result, _ in matched)
        # Each part reads all its invoices' payments. Where they are many, it must do more for it.
        start, size = start + size, max(_ROWS_AT_ONCE, position.size // 8)
        time.sleep(_PAUSE_SECONDS)


def _with_hints(
    log: Log, transfers: Sequence[Transfer], results: Sequence[RowResult]
) -> Sequence[RowResult]:
    def wants_one(transfer: Transfer, result: RowResult) -> bool:
        is_unmatched = transfer.named.problem or not transfer.named.invoices
        return result.outcome == "needs_a_person" and bool(is_unmatched)

    if not any(map(wants_one, transfers, results)):
        return results
    left = {its.invoice: its.open for row in results for its in row.parts if its.open is not None}
    by_amount = defaultdict[tuple[Decimal | None, str | None], list[Receivable]](list)
    with log.database.read() as tx:
        for owed in receivables.still_open(tx, log.now()):
            if (amount := left.get(owed.number, owed.open)) > 0:
                by_amount[amount, owed.currency].append(owed)
                by_amount[amount, None].append(owed)

    def hinted(transfer: Transfer, result: RowResult) -> RowResult:
        hints = [f"it may mean {some(transfer.named.doubtful)}"] if transfer.named.doubtful else []
        if 0 < len(equal := by_amount[result.amount, result.currency]) <= _MOST_HINTS:
            numbers = " or ".join(f"{its.number} ({its.customer})" for its in equal)
            hints.append(f"the amount equals what is open of {numbers}")
        return replace(result, reason="; ".join([str(result.reason), *hints]))

    pairs = zip(transfers, results, strict=True)
    return [hinted(*pair) if wants_one(*pair) else pair[1] for pair in pairs]
