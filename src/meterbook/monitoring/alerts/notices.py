"""Announces states that last: spend past a threshold, and periods that wait for a person."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from functools import partial

from msgspec import Struct

from meterbook.accounts import account_store
from meterbook.core import codec
from meterbook.core.decimals import ZERO, total, trimmed
from meterbook.events import outbox
from meterbook.events.store import chain, changes
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.invoicing.close import schedule
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.isolation import isolated
from meterbook.invoicing.close.run import Closing, close
from meterbook.invoicing.spend import in_open_periods


class SpendReached(Struct, frozen=True):
    customer: str
    period_start: datetime
    period_end: datetime
    currency: str
    threshold: Decimal
    spend: Decimal


class SpendChecked(Struct, frozen=True):
    cut: int
    at: datetime


def announce_spend(log: Log, last: SpendChecked | None) -> SpendChecked:
    """Each of a customer's thresholds is announced once a period."""
    now = log.now()
    with log.database.read() as tx:
        cut, watching = chain.head_of(tx).seq, set(account_store.with_thresholds(tx))
    if watching and last and (moved := _whose_spend_may_differ(log, last, cut, now)) is not None:
        watching &= moved
    facts, _blocked = isolated(log, watching, partial(_thresholds_reached, log))
    _announce(log, "spend.reached", facts)
    return SpendChecked(cut, now)


def _whose_spend_may_differ(
    log: Log, last: SpendChecked, cut: int, now: datetime
) -> set[str] | None:
    """Those with new events or a new period. None is everyone: a decision can change any terms."""
    with log.database.read() as tx:
        if chain.events_in(tx, last.cut, cut) != cut - last.cut:
            return None
        renewed = schedule.with_periods_begun_between(tx, last.at, now)
    if renewed is None:
        return None
    return renewed | changes.earliest_by_customer(View(log.database, cut), last.cut).keys()


def _thresholds_reached(log: Log, customers: Collection[str] | None) -> dict[str, SpendReached]:
    with log.database.read() as tx:
        thresholds = {
            name: account.customer.spend_thresholds
            for name, account in account_store.load_accounts(tx, customers).items()
            if account.customer.spend_thresholds
        }
    spends: dict[tuple[str, datetime, datetime, str], list[Decimal]] = defaultdict(list)
    for period_use in in_open_periods(log, thresholds) if thresholds else ():
        period = (
            period_use.customer,
            period_use.period_start,
            period_use.period_end,
            period_use.currency or "",
        )
        spends[period].append(period_use.spend or ZERO)
    reached = [
        SpendReached(*period, threshold, total(amounts))
        for period, amounts in spends.items()
        for threshold in thresholds[period[0]]
        if total(amounts) >= threshold
    ]
    return {
        _subject(fact.customer, fact.period_start, fact.currency, trimmed(fact.threshold)): fact
        for fact in reached
    }


def announce_waiting(log: Log, closing: Closing) -> None:
    """After a scheduled close: what is blocked, and a preview of what only a person may issue."""
    _announce(
        log,
        "invoice.blocked",
        _by_period(closing.blocked),
    )
    left = {_subject(*period): period[0] for period in closing.left_to_a_person}
    with log.database.read() as tx:
        new = outbox.unannounced(tx, "invoice.ready", left)
    if new:
        preview = close(
            log, CloseOptions(dry_run=True, customers={left[subject] for subject in new})
        )
        _announce(log, "invoice.ready", dict(_previews(preview)))
        _announce(log, "invoice.blocked", _by_period(preview.blocked))


def _by_period(blocked: Sequence[Blocked]) -> dict[str, Blocked]:
    return {
        _subject(block.customer, block.period_start, block.subscription): block for block in blocked
    }


def _previews(preview: Closing) -> Iterator[tuple[str, object]]:
    for invoice, subscription in zip(preview.issued, preview.issued_for, strict=True):
        if invoice.purpose == "period":
            yield _subject(invoice.customer, invoice.period_start, subscription), invoice


def _subject(*parts: object) -> str:
    return codec.encode(parts)


def _announce(log: Log, topic: outbox.Topic, facts: Mapping[str, object]) -> int:
    with log.database.read() as tx:
        if not outbox.unannounced(tx, topic, facts):
            return 0
    with log.database.write() as tx:
        return outbox.announce_once(tx, topic, facts, log.now())
