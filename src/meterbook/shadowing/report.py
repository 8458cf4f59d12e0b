"""Compares a file of another biller's invoices with ours. It changes nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from msgspec import Struct

from meterbook.accounts.external_ids import Directory
from meterbook.core.decimals import ZERO, minus, summed, total
from meterbook.core.display import some
from meterbook.core.errors import Refused, did_you_mean
from meterbook.core.instants import format_duration, in_zone
from meterbook.core.money import Currency
from meterbook.credits import grants
from meterbook.events.known import check_known
from meterbook.events.store.chain import Log
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.options import FileOptions
from meterbook.invoicing.snapshot import Snapshot, VersionConflict, retry_on_conflict
from meterbook.rating.lines import total_of
from meterbook.shadowing import their_invoices
from meterbook.shadowing.causes import Cause, causes, unexplained
from meterbook.shadowing.lines import LinePair, side_by_side
from meterbook.shadowing.our_bills import OurBills, State, our_bills
from meterbook.shadowing.pairing import Pair, pairs
from meterbook.shadowing.their_invoices import TheirInvoice

_MOST_HINTS = 100  # each is a search through every customer


class Difference(Struct, frozen=True, kw_only=True):
    customer: str
    period_start: datetime
    period: str | None
    currency: str | None
    ours: Decimal | None  # None where only one side has a bill
    theirs: Decimal | None
    difference: Decimal  # ours less theirs, so what they lose is positive
    causes: Sequence[Cause]
    unexplained: Decimal
    note: str | None
    state: State | None  # of ours
    documents: Sequence[str]
    their_invoices: Sequence[str]
    lines: Sequence[LinePair]

    def due_to(self, reason: str) -> Decimal | None:
        amounts = [cause.amount for cause in self.causes if cause.reason == reason]
        return total(amounts) if amounts else None


class Totals(Struct, frozen=True):
    currency: str | None
    ours: Decimal
    theirs: Decimal
    underbilled: Decimal  # by the other biller
    overbilled: Decimal
    by_cause: dict[str, Decimal]  # also only_ours, only_theirs and unexplained


class Shadowed(Struct, frozen=True):
    file: str
    compared: int
    agree: int
    skipped: int  # drafts, and void invoices
    differences: Sequence[Difference]  # the largest first
    totals: Sequence[Totals]


def shadow(
    log: Log, path: FilePath, options: FileOptions, only: Collection[str] | None, most_events: int
) -> Shadowed:
    if only:
        with log.database.read() as tx:
            directory = Directory(tx, only)
        only = [owner for name in only for owner in directory.owners(name, "stripe")]
    for name in only or ():
        check_known(log, name)
    file = their_invoices.read(path, options)
    since = min(in_zone(invoice.start, UTC) for invoice in file.invoices) - timedelta(days=2)

    def ours() -> tuple[Snapshot, OurBills]:
        bills = our_bills(log, snapshot := Snapshot.take(log, only), since)
        with log.database.read() as tx:  # or a period that closed meanwhile would count twice
            if snapshot.in_conflict(tx, only):
                raise VersionConflict
        return snapshot, bills

    snapshot, bills = retry_on_conflict(ours)
    theirs = _by_customer(snapshot, file.invoices)
    found = pairs(
        {k: its for k, its in theirs.items() if not only or k in only}, bills, snapshot.now
    )
    if only and (absent := sorted({*only} - {pair.customer for pair in found})):
        raise Refused(f"{file.name} has no invoice for {some(absent)}")
    if len(codes := {pair.currency for pair in found} - {None}) == 1:
        for pair in found:
            pair.currency = min(filter(None, codes))
    differing = [pair for pair in found if _differs(pair)]
    explained = causes(snapshot, differing, bills.periods, most_events)
    notes = _notes(snapshot, differing)
    differences = [*map(_difference, differing, explained, notes)]
    differences.sort(key=lambda its: (its.difference.copy_abs().copy_negate(), its.customer))
    totals = [*_totals(found, differences)]
    return Shadowed(
        file.name, len(found), len(found) - len(differing), file.skipped, differences, totals
    )


def _by_customer(
    snapshot: Snapshot, invoices: Sequence[TheirInvoice]
) -> dict[str, list[TheirInvoice]]:
    """By our id, which the file may give as an external id, or only by an email address."""
    with snapshot.view.database.read() as tx:
        directory = Directory(tx, names := {invoice.customer for invoice in invoices})
    known = {*snapshot.stored_accounts, *snapshot.view.streams(names)}
    by_email, grouped = defaultdict(list), defaultdict(list)
    for name, account in snapshot.stored_accounts.items():
        by_email[(account.customer.email or "").casefold()].append(name)
    for invoice in invoices:
        owners = directory.owners(invoice.customer, "stripe")
        if not known.issuperset(owners) and invoice.email:
            owners = by_email[str(invoice.email).casefold()]
        grouped[owners[0] if len(owners) == 1 else invoice.customer].append(invoice)
    return grouped


def _rounded(pair: Pair, amount: Decimal) -> Decimal:
    return Currency.of(pair.currency).round(amount) if pair.currency else amount


def _lines(pair: Pair) -> list[LinePair]:
    ours = pair.our_lines
    tax = minus(pair.our_total, total_of(ours))
    return side_by_side(ours, tax, (line for invoice in pair.theirs for line in invoice.lines))


def _differs(pair: Pair) -> bool:
    """Lines that offset one another are a difference too, if every one has its partner."""
    if _rounded(pair, pair.difference):
        return True
    lines = _lines(pair) if any(invoice.lines for invoice in pair.theirs) else []
    are_paired = all(its.theirs is not None for its in lines if its.ours) and all(
        its.ours is not None for its in lines if its.theirs
    )
    return are_paired and any(its.differs for its in lines)


def _notes(snapshot: Snapshot, differing: Sequence[Pair]) -> Iterator[str | None]:
    streams = snapshot.view.streams({pair.customer for pair in differing})
    with snapshot.view.database.read() as tx:
        holding = {its.customer for its in grants.load(tx, customers=snapshot.customers)}
    for place, pair in enumerate(differing):
        account = snapshot.stored_accounts.get(pair.customer)
        if not pair.theirs:
            yield "The file has no invoice for this period."
        elif pair.periods and pair.our_total and pair.their_total == total([pair.our_total] * 100):
            yield "Their total is 100 times ours, so the file may be in minor units."
        elif pair.periods:
            yield " ".join(_about_periods(snapshot, pair, pair.customer in holding)) or None
        elif pair.parts:
            yield None
        elif not (account or pair.customer in streams):
            hint = did_you_mean(pair.customer, snapshot.stored_accounts) * (place < _MOST_HINTS)
            yield f"No customer has this id, or has it among their external_ids{hint or '.'}"
        elif account and (parent := account.customer.parent_at(pair.start)):
            yield f"We bill their usage to their parent, {parent}."
        elif pair.theirs[0].has_no_period:
            yield "It is for no period, as a one-off or a first fee is, and we have none like it."
        else:
            yield "No subscription of theirs has a period then, in that currency."


def _about_periods(snapshot: Snapshot, pair: Pair, has_grants: bool) -> Iterator[str]:
    for period in pair.periods:
        span = period.terms.period
        if period.note:
            yield f"Our close is blocked: {period.note.removesuffix('.')}."
        if period.state == "estimate" and has_grants and pair.difference > 0:
            yield "Our estimate draws on none of their prepaid credit."
        if period.is_sealed:
            yield "The retention period has deleted its events."
        if span.end > snapshot.now:
            yield "The period is still running."
    for invoice in pair.theirs[:1]:
        if timedelta(minutes=1) < (apart := abs(invoice.start - pair.start)):
            way = "earlier" if invoice.start < pair.start else "later"
            yield f"Their period starts {format_duration(apart)} {way} than ours."
    if len(pair.theirs) > 1:
        yield f"They have {len(pair.theirs)} invoices for it."


def _difference(pair: Pair, found: Sequence[Cause], note: str | None) -> Difference:
    difference, documents = _rounded(pair, pair.difference), [its.document for its in pair.parts]
    first = next(iter(pair.periods), None)
    return Difference(
        customer=pair.customer,
        period_start=pair.start,
        period=first.terms.label if first else None,
        currency=pair.currency,
        ours=_rounded(pair, pair.our_total) if pair.parts or first else None,
        theirs=_rounded(pair, pair.their_total) if pair.theirs else None,
        difference=difference,
        causes=found,
        unexplained=_rounded(pair, unexplained(difference, found)),
        note=note,
        state=first.state if first else None,
        documents=sorted({its.number for its in documents if its and its.number}),
        their_invoices=[invoice.name for invoice in pair.theirs],
        lines=_lines(pair),
    )


def _totals(found: Sequence[Pair], differences: Sequence[Difference]) -> Iterator[Totals]:
    for code in sorted({pair.currency for pair in found}, key=lambda code: code or "~"):
        same = [pair for pair in found if pair.currency == code]
        sizes = [its.difference for its in differences if its.currency == code]
        parts: list[Mapping[str, Decimal]] = []
        for its in (its for its in differences if its.currency == code):
            parts += ({cause.reason: cause.amount} for cause in its.causes)
            is_one_sided = None in (its.ours, its.theirs)
            rest = "only_" + ("ours" if its.theirs is None else "theirs")
            parts.append({rest if is_one_sided else "unexplained": its.unexplained})
        figures = (
            total(pair.our_total for pair in same),
            total(pair.their_total for pair in same),
            total(size for size in sizes if size > 0),
            minus(ZERO, total(size for size in sizes if size < 0)),
        )
        ours, theirs, under, over = (_rounded(same[0], figure) for figure in figures)
        by_cause = {reason: amount for reason, amount in summed(*parts).items() if amount}
        yield Totals(code, ours, theirs, under, over, by_cause)
