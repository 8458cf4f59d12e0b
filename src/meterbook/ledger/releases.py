"""A fee that was billed in advance becomes revenue month by month, before its period closes.

When the period closes, its releases are reversed, and its invoice books what it really earned.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.accounts.account import Account
from meterbook.accounts.terms import Terms
from meterbook.core import codec
from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.instants import FOREVER, MICROSECOND
from meterbook.core.periods import month_of
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.closed_periods import PeriodKey
from meterbook.invoicing.documents import advances
from meterbook.invoicing.documents.inputs import InvoiceInputs
from meterbook.ledger import journal
from meterbook.ledger.journal import JournalEntry, Origin, Posting
from meterbook.ledger.locks import Locks, load_locks
from meterbook.rating.advance import fees_ahead, months_of
from meterbook.rating.months import Months, spread
from meterbook.storage.schema import decisions, entries

_RELEASE = "ledger.release"


class Deferral(Struct):
    """What the ledger holds of one period's fee in advance."""

    billed: Decimal = ZERO
    given_away: Decimal = ZERO  # paid by free grants
    credited: Decimal = ZERO  # by credit notes against its invoice
    included_tax: Decimal = ZERO  # in what the customer pays of it
    released: Months = {}
    first_month: str = ""  # in which it was first billed, in UTC

    @property
    def _never_earned(self) -> Decimal:
        return total([self.given_away, self.credited, self.included_tax])

    def not_accruing(self, fees: Terms | None) -> Months:
        """Of what `fees` rate by month, the part that is released already or will never be paid."""
        months = dict(self.released)
        if fees and self.billed and (unpaid := self._never_earned):
            for month, amount in months_of(fees).items():
                part = fees.currency.round(
                    Fraction(amount) * Fraction(unpaid) / Fraction(self.billed)
                )
                months[month] = total([part], months.get(month, ZERO))
        return months

    def due(self, fees: Terms) -> Months:
        """What each month with no release yet has earned. `fees` may be for part of its time."""
        net = Fraction(minus(self.billed, self._never_earned))
        earned, booked, due = ZERO, total(self.released.values()), {}
        for month, amount in months_of(fees).items() if self.billed else ():
            earned = min(total([amount], earned), self.billed)
            if month > max(self.released, default=""):
                so_far = fees.currency.round(net * Fraction(earned) / Fraction(self.billed))
                due[month], booked = minus(so_far, booked), so_far
        return due


def is_about_a_fee(entry: Posting) -> bool:
    return entry.origin == "advance" or (
        entry.account == "deferred" and entry.origin in ("free_grant", "one_off", "included_tax")
    )


def deferrals(booked: Iterable[Posting]) -> dict[PeriodKey, Deferral]:
    found: dict[PeriodKey, Deferral] = defaultdict(Deferral)
    for entry in filter(is_about_a_fee, booked):
        deferral = found[entry.subscription_id, entry.period_start]
        deferral.first_month = deferral.first_month or month_of(entry.booked_at, UTC)
        if entry.account == "revenue":
            month = entry.usage_month or ""
            deferral.released[month] = minus(deferral.released.get(month, ZERO), entry.amount)
        elif entry.origin == "free_grant":
            deferral.given_away = total([entry.amount], deferral.given_away)
        elif entry.origin == "one_off":
            deferral.credited = total([entry.amount], deferral.credited)
        elif entry.origin == "included_tax":
            deferral.included_tax = total([entry.amount], deferral.included_tax)
        elif entry.document != _name(entry.subscription_id, entry.period_start):
            deferral.billed = minus(deferral.billed, entry.amount)
    return found


def release(
    log: Log,
    tx: Connection,
    accounts: Mapping[str, Account],
    issued: Sequence[InvoiceInputs],
    now: datetime,
) -> None:
    """After a close run's documents, or before a lock. Months that had ended by `now` are due."""
    standing = {
        (key, terms.period.start): terms
        for theirs in advances.load(tx, accounts).values()
        for key, terms in theirs.items()
    }
    ended = {
        key: inputs
        for inputs in issued
        if (terms := _deferring(inputs))
        and (key := (inputs.subscription_id, terms.period.start)) not in standing
    }
    running = {
        key: (terms, month)
        for key, terms in standing.items()
        if (month := _first_month_to_come(terms, accounts[terms.customer], key[0], now))
    }
    if not (keys := ended.keys() | running.keys()):
        return
    which = (
        entries.c.subscription_id.in_({key for key, _ in keys}),
        entries.c.period_start >= min(start for _, start in keys),
        entries.c.origin != "rating",
    )
    held = deferrals(journal.booked(tx, *which))
    transfers = [
        transfer for key, inputs in ended.items() for transfer in _reversed(key, inputs, held[key])
    ]
    for key, (terms, coming) in running.items():
        due = held[key].due(terms).items()
        transfers += (
            _Transfer(key[0], terms, "advance", *month_due)
            for month_due in due
            if month_due[0] < coming
        )
    _book(log, tx, transfers)


def catch_up(log: Log, tx: Connection, closing: Sequence[InvoiceInputs], now: datetime) -> None:
    """Before a close run's documents: the months that its periods have earned and not released.

    An invoice takes its fee out of deferred revenue in one month, which is too late for those.
    """
    transfers = list[_Transfer]()
    for inputs in closing:
        if not ((ahead := inputs.advance_before) and inputs.purpose == "period"):
            continue
        zone = ZoneInfo(ahead.timezone)
        last = month_of(min(now, ahead.period.end - MICROSECOND), zone)
        seats = {name: [its for its in ahead.levels if its.meter == name] for name in ahead.meters}
        if last > month_of(ahead.period.start, zone) and (
            earned := fees_ahead(inputs.rated_periods[0].terms, seats)
        ):
            due = _held(tx, (key := inputs.subscription_id, ahead.period.start)).due(earned)
            transfers += (_Transfer(key, ahead, "advance", *n) for n in due.items() if n[0] < last)
    _book(log, tx, transfers)


def restate(log: Log, tx: Connection, customer: str, issued: Sequence[InvoiceInputs]) -> None:
    """After a void or a change of tax, each month that was released has what it now earns."""
    billed = {
        (section.subscription_id, fees.period.start): fees
        for its in issued
        for section in its.sections
        for fees in (section.advance_before, section.advance_after)
        if fees
    }
    items = (item for its in issued for item in its.items)
    keys = [*billed, *((n.against.id, n.deferred.start) for n in items if n.against and n.deferred)]
    standing = advances.load(tx, [customer])[customer]
    closed, transfers = closed_periods.load(tx, customers=[customer]), list[_Transfer]()
    for key in dict.fromkeys(keys):
        held, fees = _held(tx, key), standing.get(key[0])
        if fees and fees.period.start == key[1]:
            earned = replace(held, released={}).due(fees)
            transfers += (
                _Transfer(key[0], fees, "advance", month, change, is_restated=True)
                for month, its in held.released.items()
                if (change := minus(earned.get(month, ZERO), its))
            )
        elif period := closed.get(key):
            transfers += _never_earned(key, period.terms, held, period.billed_months, log.now())
        elif key in billed:  # its period was taken away
            transfers += _never_earned(key, billed[key], held, {}, log.now())
    _book(log, tx, transfers)


def _held(tx: Connection, key: PeriodKey) -> Deferral:
    which = entries.c.subscription_id == key[0], entries.c.period_start == key[1]
    return deferrals(journal.booked(tx, *which))[key]


def _book(log: Log, tx: Connection, transfers: Sequence["_Transfer"]) -> None:
    if transfers := [transfer for transfer in transfers if transfer.amount]:
        locks = Locks(load_locks(tx), chain.head_of(tx).seq)
        made = [transfer.entry(locks, log.now()) for transfer in transfers]
        postings = [posting for entry in made for posting in entry.postings]
        summary = f"released fees in advance; periods: {len({leg.document for leg in postings}):,}"
        log.decide(tx, _RELEASE, summary, entries=postings)
        journal.book(tx, made)


def _deferring(inputs: InvoiceInputs) -> Terms | None:
    """The period that it may end a deferral of. An interim invoice defers its included tax."""
    own = inputs.rated_periods[0].terms if inputs.purpose == "period" else None
    return inputs.advance_before or (own if own and own.prices_include_tax else None)


def _first_month_to_come(
    terms: Terms, account: Account, subscription_id: int, now: datetime
) -> str | None:
    """None while no month is due. A period's last month is left to its invoice."""
    ends = (
        subscription.span.end
        for subscription in account.subscriptions
        if subscription.id == subscription_id
    )
    zone, last = ZoneInfo(terms.timezone), min(terms.period.end, next(ends, FOREVER)) - MICROSECOND
    month = month_of(min(now, last), zone)
    return month if month > month_of(terms.period.start, zone) else None


class _Transfer(Struct, frozen=True):
    """From deferred revenue to a month's revenue; or back, if it is negative."""

    subscription_id: int
    fees: Terms
    origin: Origin
    month: str
    amount: Decimal
    is_final: bool = False
    is_restated: bool = False  # so a month that was locked has not shown it

    def entry(self, locks: Locks, now: datetime) -> JournalEntry:
        month, fees = locks.recognizing(self.month), self.fees
        dated = None if self.is_final else month if self.is_restated else self.month
        taken = Posting(
            document=_name(self.subscription_id, fees.period.start),
            booked_at=now,
            customer=fees.customer,
            subscription_id=self.subscription_id,
            account="deferred",
            origin=self.origin,
            currency=fees.currency.code,
            amount=self.amount,
            period_start=fees.period.start,
            period_end=fees.period.end,
            usage_month=dated,
            month=dated,
        )
        return JournalEntry.transfer(taken, "revenue", usage_month=self.month, month=month)


def _reversed(key: PeriodKey, inputs: InvoiceInputs, held: Deferral) -> Iterator[_Transfer]:
    """Nothing stays deferred for a period that has closed, or that has been taken away."""
    if not (fees := _deferring(inputs)):
        return
    for month, amount in held.released.items():
        yield _Transfer(key[0], fees, "advance", month, minus(ZERO, amount), is_final=True)
    earned = inputs.rated_periods[0].months if inputs.rated_periods else {}
    yield from _never_earned(key, fees, held, earned, inputs.issued_at)


def _never_earned(
    key: PeriodKey, fees: Terms, held: Deferral, earned: Months, now: datetime
) -> Iterator[_Transfer]:
    today = {month_of(now, ZoneInfo(fees.timezone)): Decimal(1)}
    over = earned if any(amount > 0 for amount in earned.values()) else today
    taken_off: dict[Origin, Decimal] = {"one_off": held.credited, "included_tax": held.included_tax}
    for origin, whole in taken_off.items():
        for month, amount in spread(minus(ZERO, whole), over, fees.currency).items():
            yield _Transfer(key[0], fees, origin, month, amount, is_final=True)


def _name(subscription_id: int, start: datetime) -> str:
    return f"release for subscription {subscription_id} from {start:%Y-%m-%d %H:%M}"


def decided(tx: Connection) -> Iterator[Posting]:
    """The postings of every release, from the history."""
    for detail in tx.scalars(select(decisions.c.detail).where(decisions.c.kind == _RELEASE)).all():
        yield from codec.decode(detail, dict[str, list[Posting]])["entries"]
