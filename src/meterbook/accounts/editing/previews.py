"""What an edit of one customer's subscriptions would do to their documents."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import NO_SUBSCRIPTION, Account, Subscription
from meterbook.accounts.terms import calendar_of
from meterbook.core import codec
from meterbook.core.decimals import minus, summed
from meterbook.core.errors import Refused, RetroactiveEdit, TooLarge
from meterbook.core.instants import FOREVER, MICROSECOND, from_micros, to_micros
from meterbook.core.money import Currency
from meterbook.core.periods import usual_length
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.close.forecast import Forecast, forecast
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.snapshot import Snapshot

HOLDS_FOR = timedelta(minutes=15)
CLOCKS_DIFFER = timedelta(seconds=2)
_MOST_PERIODS = 2_500
_TAX = "Tax"  # its own description has an amount in it, and so would never meet the other side's
_SUPPOSED_IDS = 2**31 - 1_000  # above any that is stored


class Amounts(Struct, frozen=True):
    """None is for a side that has no such document or line."""

    currency: str
    before: Decimal | None
    after: Decimal | None

    @property
    def difference(self) -> Decimal:
        nothing = Currency.of(self.currency).total([])
        return minus(self.after or nothing, self.before or nothing)


class DocumentChange(Struct, frozen=True):
    document: Invoice  # as it would be after the edit; or as it is, if there would be none
    total: Amounts
    lines: Mapping[str, Amounts]  # by description


class MoneyPreview(Struct, frozen=True):
    id: str  # with it, the edit is made exactly as it was previewed, or not at all
    at: datetime  # what "now" means in it
    since: datetime | None  # when the terms first differ; None if the edit changes nothing
    changes_the_past: bool
    invoiced_through: datetime | None  # if it reaches into time that is invoiced, and stays so
    documents: Sequence[DocumentChange]
    blocked: Sequence[Blocked]  # from the first of these on, no document can be worked out
    falls_back_to: str | None = None  # the default plan, if it would take over some of their usage

    @property
    def differences(self) -> dict[str, Decimal]:
        return summed(*({its.total.currency: its.total.difference} for its in self.documents))


def preview(
    snapshot: Snapshot, name: str, edited: Mapping[str, Account], reprices: bool
) -> MoneyPreview:
    now, sides = snapshot.now, _sides(snapshot, name, edited)
    preview_id, times = _id_of(snapshot, edited), _times_changed(sides, name)
    if not times:
        return MoneyPreview(preview_id, now, None, False, None, (), ())
    since, horizon = min(times), _horizon(sides, name, max(now, *times))
    before, after = (forecast(side, horizon) for side in sides)
    blocked = list(dict.fromkeys([*before.blocked, *after.blocked]))
    known_until = min((its.period_start or now for its in blocked), default=FOREVER)
    invoiced = _account(sides[0], name).closed_through
    return MoneyPreview(
        preview_id,
        now,
        since,
        reprices or since < now,
        invoiced if since < invoiced else None,
        [its for its in _compared(before, after, now) if _is_known(its.document, known_until)],
        blocked,
        _falls_back_to(sides, name),
    )


def _falls_back_to(sides: Sequence[Snapshot], name: str) -> str | None:
    old, new = (
        {own.start: own.plan for own in _account(side, name).subscriptions if own.default_start}
        for side in sides
    )
    return next((plan for start, plan in new.items() if start not in old), None)


def _is_known(document: Invoice, until: datetime) -> bool:
    """The seats that it bills in advance may be just what blocks the next period."""
    seats = (line.advance_for_period for line in document.lines if line.meter)
    return all(start < until for start in (document.period_start, *filter(None, seats)))


def time_of(preview_id: str, now: datetime) -> datetime:
    """A fee is prorated to the microsecond, so only the preview's own time gives its amounts."""
    micros = preview_id.partition(".")[0]
    earliest, latest = to_micros(now - HOLDS_FOR), to_micros(now + CLOCKS_DIFFER)
    if not (micros.isdecimal() and len(micros) < 19 and earliest <= int(micros) <= latest):
        raise Refused("the preview is too old; look at the new one")
    return from_micros(int(micros))


def check(
    preview_id: str, snapshot: Snapshot, name: str, edited: Mapping[str, Account], retroactive: bool
) -> None:
    if preview_id != _id_of(snapshot, edited):
        raise Refused("their terms or invoices have changed since the preview; look at the new one")
    times = _times_changed(_sides(snapshot, name, edited), name)
    if times and min(times) < snapshot.now and not retroactive:
        raise RetroactiveEdit("this changes time that has passed; confirm that you mean to")


def _id_of(snapshot: Snapshot, edited: Mapping[str, Account]) -> str:
    terms = [(its.revision, its.customer, its.subscriptions) for its in edited.values()]
    return f"{to_micros(snapshot.now)}.{codec.checksum(snapshot.version, terms)}"


def _sides(snapshot: Snapshot, name: str, edited: Mapping[str, Account]) -> list[Snapshot]:
    """Before and after. A hold only delays documents, so both are without it."""
    old = snapshot.stored_account(name)
    alone, sides = replace(snapshot, customers=[name]), []
    for account in (old, edited.get(name, old)):
        as_saved = tuple(
            replace(own, id=own.id or _SUPPOSED_IDS + place)
            for place, own in enumerate(account.subscriptions)
        )
        released = replace(account.customer, hold=False)
        supposed = replace(account, customer=released, subscriptions=as_saved)
        sides.append(alone.supposing(snapshot.catalog, {name: supposed}))
    return sides


def _account(side: Snapshot, name: str) -> Account:
    return side.accounts()[name]


def _times_changed(sides: Sequence[Snapshot], name: str) -> list[datetime]:
    old, new = (
        Counter(step for own in _account(side, name).subscriptions for step in _steps(own))
        for side in sides
    )
    return [at for at, _ in (old - new) + (new - old)]


def _steps(own: Subscription) -> Iterator[tuple[datetime, object]]:
    yield own.bill_from or own.start, (own.plan, own.align, own.discount, own.credit_rate)
    yield from ((change.at, change) for change in own.changes)
    if own.end:
        yield own.end, "end"


def _horizon(sides: Sequence[Snapshot], name: str, last: datetime) -> datetime:
    """The start of the first whole period after the last change: later ones go on like it."""
    catalog, (old, new) = sides[0].catalog, (_account(side, name) for side in sides)
    starts = []
    for side, other in ((new, old), (old, new)):
        for own in side.subscriptions:
            if own not in other.subscriptions and own.open_span.holds(last):
                period = calendar_of(catalog, side.customer, own).period_at(last)
                starts.append(last if period.start == last else period.end)
        if starts:
            break
    horizon = max(starts, default=last)
    for own in (own for own in (*old.subscriptions, *new.subscriptions) if not own.finished):
        interval = calendar_of(catalog, new.customer, own).interval
        length = min(horizon + MICROSECOND, own.span.end) - own.open_span.start
        if length > _MOST_PERIODS * usual_length(interval):
            raise TooLarge(f"a preview covers at most {_MOST_PERIODS:,} periods; check the date")
    return horizon


def _compared(before: Forecast, after: Forecast, now: datetime) -> Iterator[DocumentChange]:
    """Those that differ, and the invoice of the running period even if it does not."""
    old, new = _by_key(before), _by_key(after)
    for key, document in sorted((old | new).items(), key=lambda pair: pair[1].issued_at):
        was, will_be = old.get(key), new.get(key)
        first, second = _by_description(was), _by_description(will_be)
        is_running = document.period_start <= now < document.period_end
        if first != second or not (was and will_be) or (is_running and was.purpose == "period"):
            code = document.currency
            total = Amounts(code, was.total if was else None, will_be.total if will_be else None)
            words = sorted(first | second, key=lambda its: its == _TAX)
            lines = {its: Amounts(code, first.get(its), second.get(its)) for its in words}
            yield DocumentChange(document, total, lines)


def _by_key(side: Forecast) -> dict[tuple[object, ...], Invoice]:
    """So that a document meets the one that it takes the place of."""
    found, seen = dict[tuple[object, ...], Invoice](), Counter[object]()
    for draft in side.drafts:
        its, subscription = draft.invoice, draft.inputs.subscription_id
        subscription = NO_SUBSCRIPTION if subscription >= _SUPPOSED_IDS else subscription
        issued = None if its.purpose == "period" else its.issued_at
        key = its.currency, its.purpose, its.period_start, subscription, issued
        seen[key] += 1
        found[*key, seen[key]] = its
    return found


def _by_description(document: Invoice | None) -> dict[str, Decimal]:
    if not document:
        return {}
    found: dict[str, list[Decimal]] = {}
    for line in document.lines:
        found.setdefault(_TAX if line.kind == "tax" else line.description, []).append(line.amount)
    return {words: Currency.of(document.currency).total(its) for words, its in found.items()}
