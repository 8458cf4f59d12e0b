"""The comparisons that `reconcile` makes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from decimal import Decimal
from functools import cache, partial
from random import Random
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import select

from meterbook.audit.verify import verify
from meterbook.catalog import catalog_store
from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.instants import DAY, from_micros
from meterbook.core.reports import as_plain
from meterbook.credits import grants
from meterbook.credits.expiry import expiries
from meterbook.events import imports, producers, set_aside, sources, staging
from meterbook.events.store import chain
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.invoicing.documents import invoices
from meterbook.ledger import journal, releases
from meterbook.ledger.document_entries import postings_of
from meterbook.ledger.locks import Locks, load_locks
from meterbook.metering import rollups
from meterbook.metering.queries import key_of
from meterbook.metering.summaries import Piece, summarize
from meterbook.payments import payment, receivables
from meterbook.storage import schema
from meterbook.storage.database import Database

_MOST_SAMPLED = 50_000_000  # events


class Difference(Struct, frozen=True, kw_only=True):
    kind: Literal[
        "rollup", "log", "document", "ledger", "counts", "producer", "restore", "processor"
    ]
    where: str
    stored: Any
    recomputed: Any
    document: str | None = None
    amount: Decimal | None = None  # recomputed less stored, where it is money
    done: str | None = None  # what the run did about it


def of_documents(database: Database, raw: bool) -> Iterator[Difference]:
    for mismatch in verify(database, raw=raw).mismatches:
        if mismatch.document is None:
            yield Difference(
                kind="log", where=mismatch.where, stored=mismatch.problem, recomputed=None
            )
            continue
        amount = (
            minus(Decimal(mismatch.recomputed), Decimal(mismatch.issued))
            if mismatch.field == "total"
            else None
        )
        yield Difference(
            kind="document",
            where=mismatch.where,
            stored=mismatch.issued,
            recomputed=mismatch.recomputed,
            document=mismatch.document,
            amount=amount,
        )


def of_ledger(database: Database) -> Iterator[Difference]:
    with database.read() as tx:
        locks_at = cache(partial(Locks, load_locks(tx)))
        booked = defaultdict(list)
        for entry in journal.booked(tx):
            booked[entry.document].append(entry)
        for document in invoices.each(tx):
            number = str(document.invoice.number)
            found = booked.pop(number, [])
            due = [*postings_of(document.inputs, document.invoice, locks_at(document.seq))]
            if found != due:
                yield from _entries_apart(number, found, due)
        entries = (
            *(entry for seq, expiry in expiries(tx) for entry in expiry.entries(locks_at(seq))),
            *(entry for grant in grants.as_granted(tx) for entry in grant.opening_entries()),
            *(entry for its in payment.as_recorded(tx) for entry in its.entries()),
        )
        decided = defaultdict(list)
        for posting in (
            *(leg for entry in entries for leg in entry.postings),
            *releases.decided(tx),
        ):
            decided[posting.document].append(posting)
    for number in booked | decided:
        yield from _entries_apart(number, booked.get(number, []), decided.get(number, []))


def of_receivables(database: Database, now: datetime) -> Iterator[Difference]:
    """The open documents and the payments, each against its account in the ledger."""
    sides = defaultdict[tuple[str, str, str], list[Decimal]](lambda: [ZERO, ZERO])

    def add(side: int, account: str, record: Any, amount: Decimal) -> None:
        amounts = sides[account, record.customer, record.currency]
        amounts[side] = total([amounts[side], amount])

    with database.read() as tx:
        for entry in journal.booked(tx, schema.entries.c.account.in_(["receivable", "cash"])):
            add(0, entry.account, entry, entry.amount)
        for owed in receivables.still_open(tx, now):
            add(1, "receivable", owed, owed.open)
        for paid in payment.load(tx):
            add(1, "cash", paid, paid.amount)
    for (account, customer, currency), (booked, due) in sides.items():
        if booked != due:
            what = "the payments" if account == "cash" else "the open documents"
            where = f"{account} of {customer} in {currency}, against {what}"
            yield Difference(kind="ledger", where=where, stored=booked, recomputed=due)


def _entries_apart(
    number: str, found: list[journal.Posting], due: list[journal.Posting]
) -> Iterator[Difference]:
    sides: list[dict[journal.Posting, list[Decimal]]] = [defaultdict(list), defaultdict(list)]
    for side, entries in zip(sides, (found, due), strict=True):
        for entry in entries:
            side[replace(entry, amount=ZERO)].append(entry.amount)
    for entry in sides[0] | sides[1]:
        stored, recomputed = (total(side[entry]) if entry in side else None for side in sides)
        if stored != recomputed:
            where = f"{number}, {entry.account}" + (f" in {entry.month}" if entry.month else "")
            amount = minus(recomputed or ZERO, stored or ZERO)
            yield Difference(
                kind="ledger",
                where=where,
                stored=stored,
                recomputed=recomputed,
                document=number,
                amount=amount,
            )


def of_counts(database: Database) -> Iterator[Difference]:
    with database.read() as tx:
        view, listed = View(database, chain.head_of(tx).seq), imports.listed(tx)
        rejects = set_aside.rejects_by_import(tx)
        waiting = {backfill.name for backfill in staging.listed(tx) if backfill.state != "approved"}
    stored = Counter[int]()
    for batch in view.archived(Scope()):
        for number, size in zip(batch.import_ids, batch.sizes, strict=True):
            stored[number] += size
    for part in view.in_books(Scope(), ["import_id"]):
        stored.update(
            {
                count["values"]: count["counts"]
                for count in part["import_id"].value_counts().to_pylist()
            }
        )
    for record in listed:
        counts = record.counts
        outcomes = (
            counts.accepted
            + counts.duplicate
            + counts.conflict
            + counts.corrected
            + counts.rejected
        )
        pairs = {
            "rows received, against their outcomes": (
                record.received,
                record.received if record.backfill in waiting else outcomes,
            ),
            "events taken, against those in the log": (
                counts.accepted + counts.corrected - (record.deleted or 0),
                stored[record.id],
            ),
            "rows rejected, against those kept": (counts.rejected, rejects.get(record.id, 0)),
        }
        for what, (said, found) in pairs.items():
            if said != found:
                yield Difference(
                    kind="counts",
                    where=f"import {record.id} ({record.file}): {what}",
                    stored=said,
                    recomputed=found,
                )


def of_summaries(database: Database, seed: int) -> Iterator[Difference]:
    """Some archived batches' files against their checksums, and their summaries against them."""
    with database.read() as tx:
        view, meters = (
            View(database, chain.head_of(tx).seq),
            catalog_store.current_catalog(tx).meters,
        )
    batches, customers, events = view.archived(Scope()), view.streams(), 0
    Random(seed).shuffle(batches)
    for batch in batches:
        if (events := events + batch.events) > max(_MOST_SAMPLED, batch.events):
            return
        views = [View(database, batch.last_seq, batch.first_seq - 1, raw) for raw in (False, True)]
        days = rollups.changed_days(views[0], customers, batch.first_seq - 1)
        summed, read = (summarize(its, meters, days) for its in views)
        for name, (customer, start, end) in sorted(summed.keys() | read.keys()):
            stored, fresh = (
                _plain(its.get((name, (customer, start, end)))) for its in (summed, read)
            )
            if stored != fresh:
                where = f"{name} of {customer}, in seq {batch.first_seq} to {batch.last_seq}"
                yield Difference(kind="log", where=where, stored=stored, recomputed=fresh)


def of_producers(database: Database) -> Iterator[Difference]:
    with database.read() as tx:
        short = producers.listed(tx, schema.producers.c.missing > 0)
        gap = sources.open_gap(tx)
    if gap:
        yield Difference(kind="restore", where=str(gap), stored="missing", recomputed=None)
    for producer in short:
        yield Difference(
            kind="producer",
            where=f"producer {producer.id} of {producer.source}:"
            " events sent, against those that arrived",
            stored=producer.sent,
            recomputed=producer.sent - producer.missing,
        )


def of_rollups(
    database: Database, only: Collection[Piece] | None = None, raw: bool = True
) -> Iterator[tuple[Piece, Difference]]:
    """Stored rollups against the log, for every day or only some."""
    table = schema.rollups
    with database.read() as tx:
        catalog, reached = catalog_store.current_catalog(tx), rollups.positions(tx)
        days = select(table.c.customer, table.c.day).distinct()
        pieces = (
            set(only) if only is not None else {rollups.whole_day(*row) for row in tx.execute(days)}
        )
        view = View(database, chain.head_of(tx).seq)
    named = {key_of(meter): name for name, meter in catalog.meters.items()}
    meters = {key: catalog.meters[name] for key, name in named.items() if reached.get(key)}
    customers = view.streams()
    pieces |= rollups.changed_days(view, customers, 0) if only is None else set()
    for batch in rollups.in_batches(pieces):
        within = (
            table.c.day.between(batch[0][1] // DAY, batch[-1][1] // DAY),
            table.c.meter.in_(meters),
        )
        with database.read() as tx:
            stored = {bucket: rest for bucket, *rest in rollups.stored(tx, *within)}
            view, reached = View(database, chain.head_of(tx).seq, raw=raw), rollups.positions(tx)
        # A day that has changed since the last refresh is not yet meant to be right.
        behind = min((reached.get(key, 0) for key in meters), default=view.cut)
        settled = set(batch) - rollups.changed_days(view, customers, behind)
        fresh = summarize(view, meters, settled)
        for bucket in sorted(stored.keys() | fresh.keys()):
            summary, sound = stored.get(bucket, (None, True))
            if bucket[1] in settled and (not sound or _plain(summary) != _plain(fresh.get(bucket))):
                key, (customer, start, _) = bucket
                where = f"{named[key]} of {customer} on {from_micros(start):%Y-%m-%d}"
                where += "" if sound else " (its checksum fails)"
                yield (
                    bucket[1],
                    Difference(
                        kind="rollup",
                        where=where,
                        stored=_plain(summary),
                        recomputed=_plain(fresh.get(bucket)),
                    ),
                )


def _plain(summary: Any) -> dict[str, Any] | None:
    if summary is None:
        return None
    series = [
        {k: v for k, v in asdict(series).items() if v or k == "value"} for series in summary.series
    ]
    return {"series": as_plain(series), "unreadable": summary.unreadable}
