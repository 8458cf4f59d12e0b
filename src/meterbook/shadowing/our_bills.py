"""What we have billed for each period, or would: its documents, a preview or an estimate."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import select

from meterbook.accounts.account import Account
from meterbook.accounts.terms import Terms, reported_periods
from meterbook.core import codec
from meterbook.core.decimals import minus, summed, total
from meterbook.core.instants import MICROSECOND
from meterbook.core.money import Currency
from meterbook.core.tax import apportioned
from meterbook.events import deletions
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.close.run import preview
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.late_usage.rerating import rerate
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.billability import Bounds
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery
from meterbook.rating.advance import with_taxes
from meterbook.rating.lines import Line, total_of
from meterbook.rating.period import rate
from meterbook.storage import rows
from meterbook.storage.schema import documents, periods

State = Literal["issued", "preview", "estimate"]
# A customer, a currency's code, and the start of a period.
Key = tuple[str, str, datetime]

_LONGEST_AHEAD = timedelta(days=400)  # between a fee's invoice and the period that it is for


class OurPeriod(Struct, frozen=True):
    terms: Terms  # with its taxes
    state: State
    bounds: Bounds = Bounds()
    is_sealed: bool = False
    note: str | None = None

    @property
    def key(self) -> Key:
        return self.terms.customer, self.terms.currency.code, self.terms.period.start


class Part(Struct, frozen=True):
    """The lines of one document that are for one period, and what they come to with tax."""

    kind: Literal["own", "adjustment", "advance", "apart"]  # the last is a whole other document
    period: Key
    lines: Sequence[Line]
    total: Decimal
    document: Invoice | None = None  # None if nothing previews it

    @property
    def billed_with(self) -> Key:
        start = self.document.period_start if self.document else self.period[2]
        return *self.period[:2], start


class OurBills(Struct, frozen=True):
    periods: dict[str, list[OurPeriod]]  # by customer
    parts: dict[str, list[Part]]


def tax_added(currency: Currency, lines: Iterable[Line]) -> Decimal:
    by_tax = summed(*({line.tax: line.amount} for line in lines if line.tax_rate is not None))
    rounded = apportioned(currency, {tax: (amount, tax) for tax, amount in by_tax.items()})
    rates = summed(*rounded.values()).items()
    return currency.total(amount for its, amount in rates if not its.is_included)


def with_tax(currency: Currency, lines: Sequence[Line]) -> Decimal:
    return currency.total([total_of(lines), tax_added(currency, lines)])


def our_bills(log: Log, snapshot: Snapshot, since: datetime) -> OurBills:
    """Of the periods that have begun, and that end after `since`."""
    previewed = preview(log, snapshot.customers)
    begun = [*_closed(snapshot, since)]
    issued = _issued(snapshot, min([since, *(its.terms.period.start for its in begun)]))
    has_preview = {(its.customer, its.period_end) for its in previewed.issued if _is_of_period(its)}
    reasons = {blocked.customer: blocked.reason for blocked in previewed.blocked}
    for account in snapshot.accounts().values():
        for terms, is_ours in _not_closed(snapshot, account):
            if terms.period.end > since:
                is_shown = is_ours and (terms.customer, terms.period.end) in has_preview
                note = None if is_shown or not is_ours else reasons.get(terms.customer)
                taxed = snapshot.taxes.on(terms, account.customer)
                begun.append(OurPeriod(taxed, "preview" if is_shown else "estimate", note=note))
    bills = OurBills(defaultdict(list), defaultdict(list))
    for period in begun:
        bills.periods[period.terms.customer].append(period)
    estimated = [period for period in begun if period.state == "estimate"]
    whole = {period.key for period in estimated}  # an estimate has the fee in advance in it
    for invoice in (*issued, *previewed.issued):
        parts = _parts(invoice, bills.periods[invoice.customer])
        bills.parts[invoice.customer] += (
            part for part in parts if part.kind == "own" or part.period not in whole
        )
    for part in (*_estimates(snapshot, estimated), *_not_previewed(snapshot, bills)):
        bills.parts[part.period[0]].append(part)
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


def _not_closed(snapshot: Snapshot, account: Account) -> Iterator[tuple[Terms, bool]]:
    """Each with whether it is ours to invoice. One before a `bill_from` is the other biller's."""
    catalog, customer, until = snapshot.catalog, account.customer, snapshot.now + MICROSECOND
    for own in account.subscriptions:
        yield from ((terms, True) for terms in reported_periods(catalog, customer, own, until))
        if own.bill_from:
            end = min(own.bill_from, own.span.end)
            earlier = replace(own, bill_from=None, progress=None, end=end)
            yield from ((its, False) for its in reported_periods(catalog, customer, earlier, until))


def _issued(snapshot: Snapshot, since: datetime) -> list[Invoice]:
    """Those that stand: none that was voided or reissued, and none that cancels another."""
    query = select(documents.c.body).where(documents.c.month >= f"{since - _LONGEST_AHEAD:%Y-%m}")
    with snapshot.view.database.read() as tx:
        found = rows.among(tx, query, documents.c.customer, snapshot.customers)
        every = [codec.decode(row.body, Invoice) for row in found]
    cancelled = {invoice.cancels for invoice in every}
    standing = (its for its in every if not its.cancels and its.number not in cancelled)
    return [invoice for invoice in standing if invoice.purpose != "write_off"]


def _parts(invoice: Invoice, theirs: Sequence[OurPeriod]) -> Iterator[Part]:
    holder, currency = (invoice.customer, invoice.currency), Currency.of(invoice.currency)
    charges = [line for line in invoice.lines if line.is_a_charge]
    if invoice.purpose not in ("period", "amendment"):
        holding = (its.key for its in theirs if its.terms.period.holds(invoice.period_start))
        period = max(holding, default=(*holder, invoice.period_start))
        yield Part("apart", (*holder, period[2]), charges, invoice.total, invoice)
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
        yield Part(kind, (*holder, start), lines, amount, invoice)  # type: ignore[arg-type]
    yield Part("own", (*holder, invoice.period_start), own, rest, invoice)


def _unbilled(terms: Terms, kind: Literal["own", "adjustment"], lines: Iterable[Line]) -> Part:
    key, taxed = (terms.customer, terms.currency.code, terms.period.start), with_taxes(terms, lines)
    return Part(kind, key, taxed, with_tax(terms.currency, taxed))


def _estimates(snapshot: Snapshot, estimated: Collection[OurPeriod]) -> Iterator[Part]:
    every = [period.terms for period in estimated]
    for terms, its in zip(every, measure(snapshot.view, [*map(UsageQuery.of, every)]), strict=True):
        yield _unbilled(terms, "own", rate(terms, its.usage).lines)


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
        _unbilled(late.period.terms, "adjustment", late.changes)
        for late in rerate(snapshot.view, [*stale.values()])
        if late.due
    )
    return [part for part in due if part.period not in previewed]


def sum_of(parts: Iterable[Part]) -> Decimal:
    return total(part.total for part in parts)
