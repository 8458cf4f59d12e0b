"""Sets each of the other biller's invoices beside what we bill for the same period."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core.decimals import minus, total
from meterbook.core.instants import in_zone
from meterbook.rating.lines import Line, LineRef
from meterbook.shadowing.our_bills import OurBills, OurPeriod
from meterbook.shadowing.parts import Key, Part, sum_of
from meterbook.shadowing.their_invoices import TheirInvoice

_A_ZONE_APART = timedelta(hours=26)
_A_DOCUMENT_APART = timedelta(days=32)
# Which kinds of part stay on the invoice that we put them on. The first that agrees most is taken.
_WAYS = ({"advance"}, set[str](), {"advance", "adjustment"}, {"adjustment"})
_CREDIT = re.compile(r"(?i)credit|prepaid|balance").search


class Pair(Struct, kw_only=True):
    customer: str
    currency: str | None
    start: datetime
    theirs: Sequence[TheirInvoice] = ()
    periods: Sequence[OurPeriod] = ()  # several, if subscriptions begin them together
    parts: Sequence[Part] = ()

    @property
    def our_lines(self) -> list[Line]:
        return [line for part in self.parts for line in part.lines]

    @property
    def our_total(self) -> Decimal:
        return sum_of(self.parts)

    @property
    def their_total(self) -> Decimal:
        return total(invoice.total for invoice in self.theirs)

    @property
    def difference(self) -> Decimal:
        return minus(self.our_total, self.their_total)

    @property
    def end(self) -> datetime:
        """Of the longest of our periods, if it has any."""
        return max(period.terms.period.end for period in self.periods)


def pairs(
    by_customer: Mapping[str, Sequence[TheirInvoice]], ours: OurBills, now: datetime
) -> list[Pair]:
    """With our periods that the file leaves out, if they end in the time that it covers."""
    found = [
        pair
        for name, theirs in by_customer.items()
        for pair in _of_customer(name, theirs, ours.periods[name], ours.parts[name], now)
    ]
    ends = [period.terms.period.end for pair in found for period in pair.periods]
    if not (ends := [end for end in ends if end <= now] or ends):
        return found
    first, last = min(ends) - _A_ZONE_APART, max(ends) + _A_ZONE_APART
    listed = {period.key for pair in found for period in pair.periods}
    for name, periods in ours.periods.items():
        for key, same in _by_key(periods).items():
            within = [its for its in same if first <= its.terms.period.end <= last]
            within = [its for its in within if its.terms.period.end <= now or max(ends) > now]
            parts = [its for its in ours.parts[name] if its.period == key and _is_billed(its)]
            if within and key not in listed and sum_of(parts):
                found.append(
                    Pair(customer=name, currency=key[1], start=key[2], periods=within, parts=parts)
                )
    return found


def _by_key(periods: Iterable[OurPeriod]) -> dict[Key, list[OurPeriod]]:
    grouped = defaultdict(list)
    for period in periods:
        grouped[period.key].append(period)
    return grouped


def _is_billed(part: Part) -> bool:
    return part.kind != "other" and not part.is_billed_again


def _of_customer(
    name: str,
    theirs: Sequence[TheirInvoice],
    periods: Sequence[OurPeriod],
    parts: Sequence[Part],
    now: datetime,
) -> Iterator[Pair]:
    zone = ZoneInfo(periods[-1].terms.timezone) if periods else UTC
    theirs = [_on_the_clock(invoice, zone) for invoice in theirs]
    grouped = defaultdict[Key | None, list[TheirInvoice]](list)
    for invoice in theirs:
        grouped[None if invoice.has_no_period else _period_of(invoice, periods)].append(invoice)
    left, strays = [*parts], grouped.pop(None, [])
    for invoices in (*grouped.values(), strays):
        for invoice in [*invoices]:
            is_free = invoices is strays or len(invoices) > 1
            if is_free and (part := _same_document(invoice, left, is_exact=True)):
                invoices.remove(invoice)
                left.remove(part)
                yield _alone(name, invoice, part)
    for invoice in strays:
        if part := _same_document(invoice, left, is_exact=False):
            left.remove(part)
        yield _alone(name, invoice, part)
    by_key = _by_key(periods)
    chosen = {key: _meant(by_key[key], its, now) for key, its in grouped.items() if key}
    others = [its for key, same in chosen.items() for its in by_key[key] if its not in same]
    left = [part for part in left if part.kind != "other" and not _is_own_of(part, others)]
    left += (part for key, same in chosen.items() for part in _their_credit(same[0], grouped[key]))

    def paired(staying: Set[str]) -> list[Pair]:
        placed = defaultdict(list)
        for part in left:
            placed[_place_of(part, staying, chosen.keys())].append(part)
        return [
            Pair(
                customer=name,
                currency=key[1],
                start=key[2],
                theirs=grouped[key],
                periods=same,
                parts=placed[key],
            )
            for key, same in chosen.items()
        ]

    yield from min(map(paired, _WAYS), key=lambda found: sum(bool(its.difference) for its in found))


def _their_credit(period: OurPeriod, theirs: Sequence[TheirInvoice]) -> Iterator[Part]:
    """While the other biller keeps the balances, an estimate takes its word for what they paid."""
    lines = (line for invoice in theirs for line in invoice.lines if period.state == "estimate")
    drawn = [
        Line(kind="prepaid", description=line.label, amount=line.amount, ref=LineRef("draw").text)
        for line in lines
        if line.amount and line.amount < 0 and _CREDIT(line.label)
    ]
    if drawn:
        yield Part.of("own", period.terms, [line.with_tax(period.terms.tax) for line in drawn])


def _on_the_clock(invoice: TheirInvoice, zone: tzinfo) -> TheirInvoice:
    times = {name: getattr(invoice, name) for name in ("start", "end", "issued_at")}
    return replace(invoice, **{name: in_zone(at, zone) for name, at in times.items() if at})


def _period_of(invoice: TheirInvoice, periods: Sequence[OurPeriod]) -> Key | None:
    def distance(period: OurPeriod) -> timedelta:
        span = period.terms.period
        return abs(span.start - invoice.start) + abs(span.end - (invoice.end or span.end))

    near = [
        period
        for period in periods
        if invoice.could_be_in(period.key[1])
        and (
            period.terms.whole_period.holds(invoice.start)
            or abs(period.key[2] - invoice.start) < _A_ZONE_APART
        )
    ]
    return min(near, key=distance).key if near else None


def _meant(
    same: Sequence[OurPeriod], theirs: Sequence[TheirInvoice], now: datetime
) -> Sequence[OurPeriod]:
    """Of a month and a year that begin together, an invoice is mostly for just one."""
    ends = [invoice.end for invoice in theirs if invoice.end]
    ending = [
        p for p in same if any(abs(p.terms.period.end - at) < 2 * _A_ZONE_APART for at in ends)
    ]
    return ending or [period for period in same if period.terms.period.end <= now] or same


def _is_own_of(part: Part, periods: Sequence[OurPeriod]) -> bool:
    end = part.document and part.document.period_end
    return any((its.key, its.terms.period.end) == (part.period, end) for its in periods)


def _same_document(invoice: TheirInvoice, parts: Sequence[Part], is_exact: bool) -> Part | None:
    """Ours that is of no period's usage: with the same total, or else the same fee in advance."""
    for part in (part for part in parts if part.kind in ("opening", "within", "other")):
        if invoice.could_be_in(part.period[1]):
            apart = abs(part.billed_at - invoice.start)
            if is_exact and part.total == invoice.total and apart < _A_DOCUMENT_APART:
                return part
            if not is_exact and part.kind == "opening" and apart < _A_ZONE_APART:
                return part
    return None


def _alone(name: str, invoice: TheirInvoice, part: Part | None) -> Pair:
    said = min(codes) if (codes := invoice.currencies) and len(codes) == 1 else None
    return Pair(
        customer=name,
        currency=part.period[1] if part else said,
        start=invoice.start,
        theirs=[invoice],
        parts=[part] if part else [],
    )


def _place_of(part: Part, staying: Set[str], listed: Set[Key]) -> Key | None:
    if part.kind == "adjustment" and part.kind in staying and part.billed_with in listed:
        return part.billed_with
    if part.kind == "advance" and "advance" in staying:
        return part.billed_with
    # Their invoice for a first fee would have been paired with it, if it were in the file.
    is_elsewhere = part.is_billed_again or (part.kind == "opening" and "advance" in staying)
    return None if is_elsewhere else part.period
