"""The check that the books and a processor agree."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from fractions import Fraction

from sqlalchemy import Connection

from meterbook.core.decimals import plain
from meterbook.core.errors import NotFound
from meterbook.core.money import Currency
from meterbook.events.store.chain import Log
from meterbook.integrations.payments.positions import Documents, Position, Positions, exact
from meterbook.integrations.payments.processor import ProcessorLink, Remote, Snapshot
from meterbook.invoicing.documents import invoices, sync_queue
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.sync_queue import InvoiceSync
from meterbook.payments.payment import Payment
from meterbook.storage import schema

Apart = tuple[str, str | None, str]  # the place, ours, and theirs

_OVERDUE = timedelta(days=1)


def differences(log: Log, link: ProcessorLink) -> Iterator[Apart]:
    live, now, database = link.is_live(), log.now(), log.database
    with database.read() as tx:
        queued = sync_queue.load(tx, schema.invoice_syncs.c.processor == link.name)
        first = [invoices.find(tx, sync.number).invoice.issued_at for sync in queued[:1]]
    snapshot = link.processor.read_all(link.real(min([now, *first])))
    syncs, remotes = defaultdict[str, list[InvoiceSync]](list), defaultdict[str, list[Remote]](list)
    for sync in (its for its in queued if its.live in (None, live)):
        syncs[sync.customer].append(sync)
    strangers, changes = defaultdict[str, list[Remote]](list), defaultdict(list)
    with database.read() as tx:
        for remote in snapshot.remotes:
            if original := Documents().original_of(tx, remote):
                remotes[original.customer].append(remote)
            elif remote.stands:
                strangers[remote.number].append(remote)
    for change in snapshot.balance_changes:
        changes[change.customer].append(change)
    for customer in dict.fromkeys([*syncs, *remotes]):
        accounts = {remote.customer for remote in remotes[customer]}
        own = Snapshot(remotes[customer], [its for there in accounts for its in changes[there]])
        with database.read() as tx:
            found = list(_of_customer(tx, link, customer, syncs[customer], own, now))
        yield from ((f"{where} at {link.name}", ours, theirs) for where, ours, theirs in found)
    for number, there in strangers.items():
        with database.read() as tx:
            try:
                issued: str | None = _total(invoices.find(tx, number).invoice)
            except NotFound:
                issued = None
        yield f"{number} at {link.name}", issued, _listed(there)


def _of_customer(
    tx: Connection,
    link: ProcessorLink,
    customer: str,
    syncs: Sequence[InvoiceSync],
    snapshot: Snapshot,
    now: datetime,
) -> Iterator[Apart]:
    documents = Documents()
    positions = Positions(tx, link.name, customer, syncs, snapshot, documents, now)
    for position in positions.all:
        ours = {sync.number: sync for sync in position.syncs}
        found = []
        for number in dict.fromkeys([*ours, *(remote.number for remote in position.remotes)]):
            invoice = documents.find(tx, number)
            if theirs := _of_document(invoice, ours.get(number), position, now):
                found.append((number, _total(invoice), theirs))
        yield from found
        if link.books_money() and position.unbooked:
            booked, collected = (
                _money(amount, position.currency)
                for amount in (position.booked, position.collected)
            )
            yield f"the cash for {position.receivable.number}", booked, f"{collected} collected"
        if link.books_money() and not found:  # which would only be told twice
            yield from _of_open_amount(position)
    for code, change in positions.unexplained.items():
        if change:
            size = _money(abs(change), Currency.of(code))
            what = f"a {'debit' if change > 0 else 'credit'} of {size}"
            yield f"the balance of {customer}", None, f"{what} that no document here explains"


def _of_document(
    invoice: Invoice, ours: InvoiceSync | None, position: Position, now: datetime
) -> str | None:
    if ours and ours.state == "waiting":
        is_late = now - ours.queued_at > _OVERDUE
        return f"not sent: {ours.error or 'no run has tried'}" if is_late else None
    there = position.of(invoice.number)
    if not (standing := [remote for remote in there if remote.stands]):
        if not ours or ours.state == "skipped":
            return None
        return ("void" if position.gap() else None) if there else "missing"
    if ours and ours.state == "skipped":
        return f"skipped here, but {standing[0].state} there as {standing[0].id}"
    amount = exact(remote.total for remote in standing)
    if invoice.total < 0:  # it may have gone in parts, and only as far as it was due
        return None if Fraction(invoice.total) <= amount < 0 else _listed(standing)
    is_made_good = standing[0].is_by_hand and not position.gap()
    return (
        None
        if len(standing) == 1 and (amount == invoice.total or is_made_good)
        else _listed(standing)
    )


def _of_open_amount(position: Position) -> Iterator[Apart]:
    gap, number = position.gap(), position.receivable.number
    is_collected_there = position.invoices and not any(
        sync.number == number and sync.state == "skipped" for sync in position.syncs
    )
    if not gap or not (is_collected_there or position.asked):
        return
    by_hand = [its for its in position.standing if its.kind == "credit_note" and its.is_by_hand]
    # Only a person knows whether the customer had the money once or twice.
    twice = position.refunded_both_ways if gap < 0 else None
    # A refund or a lost dispute opens the invoice in the books, while the processor leaves it paid.
    if not (by_hand or twice) and position.in_balance >= 0 and 0 < -gap <= position.refunded:
        return
    theirs = f"{_money(position.asked, position.currency)} open"
    if by_hand:
        theirs += f", with a credit note made by hand: {_listed(by_hand)}"
    if twice:
        here, there = (_refunds(its) for its in twice)
        theirs += f"; the refund of {there} may be the one recorded by hand, of {here}"
    yield number, f"{_money(position.owed(), position.currency)} open", theirs


def _refunds(refunds: Sequence[Payment]) -> str:
    return " and ".join(
        f"{plain(its.amount.copy_abs())} {its.currency} (payment {its.id})" for its in refunds
    )


def _money(amount: Fraction, currency: Currency) -> str:
    return f"{plain(currency.round(amount))} {currency.code}"


def _total(invoice: Invoice) -> str:
    return f"{plain(invoice.total)} {invoice.currency}"


def _listed(remotes: Sequence[Remote]) -> str:
    return ", and ".join(f"{plain(its.total)} {its.currency} as {its.id}" for its in remotes)
