"""What we have billed for each period, or would: its documents, a preview or an estimate."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import select

from meterbook.accounts.account import Account, Subscription
from meterbook.accounts.terms import Terms, reported_periods
from meterbook.core import codec
from meterbook.core.decimals import minus
from meterbook.core.instants import MICROSECOND
from meterbook.core.money import Currency
from meterbook.events import deletions
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.close.run import preview
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.late_usage.rerating import rerate
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.billability import Bounds
from meterbook.rating.advance import with_taxes
from meterbook.rating.lines import Line
from meterbook.shadowing.estimates import add_estimates
from meterbook.shadowing.parts import Key, Part, key_of, with_tax
from meterbook.storage import rows
from meterbook.storage.schema import documents, periods

State = Literal["issued", "preview", "estimate"]

_LONGEST_AHEAD = timedelta(days=400)  # between a fee's invoice and the period that it is for


class OurPeriod(Struct, frozen=True):
    terms: Terms  # with its taxes
    state: State
    bounds: Bounds = Bounds()
    is_sealed: bool = False
    note: str | None = None

    @property
    def key(self) -> Key:
        return key_of(self.terms)


class OurBills(Struct, frozen=True):
    periods: dict[str, list[OurPeriod]]  # by customer
    parts: dict[str, list[Part]]


def our_bills(log: Log, snapshot: Snapshot, since: datetime) -> OurBills:
    """Of the periods that have begun, and that end after `since`."""
    previewed = preview(log, snapshot.customers)
    begun = [*_closed(snapshot, since)]
    issued = _issued(snapshot, min([since, *(its.terms.period.start for its in begun)]))
    has_preview = {(its.customer, its.period_end) for its in previewed.issued if _is_of_period(its)}
    reasons = {blocked.customer: blocked.reason for blocked in previewed.blocked}
    estimated = []
    for account in snapshot.accounts().values():
        for own, terms, is_ours in _not_closed(snapshot, account):
            if terms.period.end > since:
                is_shown = is_ours and (terms.customer, terms.period.end) in has_preview
                note = None if is_shown or not is_ours else reasons.get(terms.customer)
                taxed = snapshot.taxes.on(terms, account.customer)
                begun.append(OurPeriod(taxed, "preview" if is_shown else "estimate", note=note))
                estimated += [] if is_shown else [(account.customer, own, taxed)]
    bills = OurBills(defaultdict(list), defaultdict(list))
    for period in begun:
        bills.periods[period.terms.customer].append(period)
    for invoice in (*issued, *previewed.issued):
        own_parts = bills.parts[invoice.customer]
        own_parts += [*_parts(invoice, bills.periods[invoice.customer], own_parts)]
    add_estimates(snapshot, estimated, bills.parts)
    for part in _not_previewed(snapshot, bills):
        bills.parts[part.customer].append(part)
    return bills


def _is_of_period(invoice: Invoice) -> bool:
    return invoice.purpose == "period"


def _closed(snapshot: Snapshot, since: datetime) -> Iterator[OurPeriod]:
    with snapshot.view.database.read() as tx:
        found = closed_periods.load(tx, periods.c.ends_at > since, customers=snapshot.customers)
        deleted = deletions.of_periods(tx, (period.terms for period in found.values()))
    closed = [*found.values()]
    for period, bounds in zip(closed, closed_periods.bounds_of(snapshot.view, closed), strict=True):
        yield OurPeriod(period.terms, "issued", bounds, deleted.seals(period.terms))


def _not_closed(snapshot: Snapshot, account: Account) -> Iterator[tuple[Subscription, Terms, bool]]:
    """Each with whether it is ours to invoice. One before a `bill_from` is the other biller's."""
    catalog, customer, until = snapshot.catalog, account.customer, snapshot.now + MICROSECOND
    for own in account.subscriptions:
        yield from ((own, its, True) for its in reported_periods(catalog, customer, own, until))
        if own.bill_from:
            end = min(own.bill_from, own.span.end)
            earlier = replace(own, bill_from=None, progress=None, end=end)
            yield from (
                (own, its, False) for its in reported_periods(catalog, customer, earlier, until)
            )


def _issued(snapshot: Snapshot, since: datetime) -> list[Invoice]:
    """Those that stand: none that was voided or reissued, and none that cancels another."""
    query = select(documents.c.body).where(documents.c.month >= f"{since - _LONGEST_AHEAD:%Y-%m}")
    with snapshot.view.database.read() as tx:
        found = rows.among(tx, query, documents.c.customer, snapshot.customers)
        every = [codec.decode(row.body, Invoice) for row in found]
    cancelled = {invoice.cancels for invoice in every}
    standing = (its for its in every if not its.cancels and its.number not in cancelled)
    return [invoice for invoice in standing if invoice.purpose != "write_off"]


def _parts(invoice: Invoice, theirs: Sequence[OurPeriod], so_far: Sequence[Part]) -> Iterator[Part]:
    holder, currency = (invoice.customer, invoice.currency), Currency.of(invoice.currency)
    charges, at = [line for line in invoice.lines if line.is_a_charge], invoice.period_start
    kind: Any = "within" if invoice.purpose in ("advance", "interim") else "other"
    if invoice.purpose not in ("period", "amendment"):
        starts_of = (its.terms.period.start for its in theirs if its.terms.period.holds(at))
        key = *holder, max(starts_of, default=at)
        is_billed = any(its.period == key and its.kind in ("advance", "opening") for its in so_far)
        kind = "opening" if invoice.purpose == "advance" and not is_billed else kind
        yield Part(kind, key, charges, invoice.total, at, invoice)
        return
    starts = {period.terms.label: period.terms.period.start for period in theirs}
    grouped = defaultdict[tuple[str, datetime], list[Line]](list)
    for line in charges:
        if start := line.adjustment_for_period:
            grouped["adjustment", start].append(line)
        elif start := line.advance_for_period:
            grouped["advance", start].append(line)
        else:
            grouped["own", starts.get(line.period or "", invoice.period_start)].append(line)
    own, rest = grouped.pop(("own", invoice.period_start), []), invoice.total
    for (kind, start), lines in grouped.items():
        rest = minus(rest, amount := with_tax(currency, lines))
        yield Part(kind, (*holder, start), lines, amount, at, invoice)
    yield Part("own", (*holder, invoice.period_start), own, rest, at, invoice)


def _not_previewed(snapshot: Snapshot, bills: OurBills) -> list[Part]:
    """Late usage that is held for review, or whose next invoice is blocked."""
    stale = snapshot.touched_periods()
    with snapshot.view.database.read() as tx:
        stale |= closed_periods.load(tx, periods.c.pending, customers=snapshot.customers)
    previewed = {
        part.period
        for parts in bills.parts.values()
        for part in parts
        if part.kind == "adjustment" and part.document and not part.document.number
    }
    due = (
        Part.of("adjustment", late.period.terms, with_taxes(late.period.terms, late.changes))
        for late in rerate(snapshot.view, [*stale.values()])
        if late.due
    )
    return [part for part in due if part.period not in previewed]
