"""Recomputes documents from events and their frozen terms, and lists what differs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.core.reports import as_plain
from meterbook.events.store.integrity import Mismatch
from meterbook.invoicing.documents.inputs import InvoiceInputs, RatedPeriod
from meterbook.invoicing.documents.invoice import Invoice, compose
from meterbook.invoicing.seats import with_seats
from meterbook.invoicing.stand_ins import ByPayer, with_stand_ins
from meterbook.metering.measure import measure
from meterbook.metering.queries import EventReader
from meterbook.rating.period import rate

# Wording may improve between versions; the document's checksum guards it instead.
_NOT_RECOMPUTED = {
    "number",
    "description",
    "group",
    "adjusted_period",
    "advance_period",
    "checksums",
}


_FROM_EVENTS = ("rated", "months", "earned", "fees", "scoped")


class Verification(Struct, frozen=True, omit_defaults=True):
    checked: int  # documents
    events: int
    mismatches: Sequence[Mismatch]
    # Documents with a period whose events are deleted. Its quantities were taken as issued.
    not_recomputed: Sequence[str] = ()
    deleted: int = 0  # events, which are not among `events`


def periods_of(inputs: InvoiceInputs) -> list[Terms]:
    """Those whose events a document rests on."""
    rated = (own.terms for section in inputs.sections for own in section.rated_periods)
    return [*rated, *filter(None, (section.seats_ahead for section in inputs.sections))]


def replayed(
    events: EventReader,
    documents: Sequence[tuple[Invoice, InvoiceInputs]],
    stand_ins: ByPayer,
    is_sealed: Callable[[Terms], bool] = lambda terms: False,
) -> Iterator[Mismatch]:
    sections = [section for _, inputs in documents for section in inputs.sections]
    periods = (rated for section in sections for rated in section.rated_periods)
    queries = [rated.query() for rated in periods if not is_sealed(rated.terms)]
    ahead = [section.seats_ahead for section in sections]
    try:
        measured = iter(measure(events, queries))
        seats = iter(with_seats(events, [None if its and is_sealed(its) else its for its in ahead]))
    except Damaged:
        for invoice, _ in documents:
            yield Mismatch(str(invoice.number), "it cannot be recomputed from a damaged log")
        return

    def rated_again(old: RatedPeriod) -> RatedPeriod:
        if is_sealed(old.terms):
            return old
        rating = rate(old.terms, (measurement := next(measured)).usage)
        new = RatedPeriod.of(old.terms, old.bounds, measurement, rating)
        return replace(old, **{name: getattr(new, name) for name in _FROM_EVENTS})

    def from_events(section: InvoiceInputs) -> InvoiceInputs:
        rated_periods = tuple(map(rated_again, section.rated_periods))
        ahead = next(seats) or section.advance_after
        return replace(section, rated_periods=rated_periods, advance_after=ahead)

    for invoice, inputs in documents:
        erased = partial(with_stand_ins, stand_in_for=stand_ins.get(invoice.customer))
        again = erased(inputs.with_each(from_events))
        issued = as_plain(erased(invoice)) | _splits(inputs)
        recomputed = as_plain(erased(compose(again))) | _splits(again)
        for path, was, now in _differences(issued, recomputed, ""):
            problem = f"issued as {was}, recomputed as {now}"
            yield Mismatch(f"{invoice.number}, {path}", problem, invoice.number, path, was, now)


def _splits(inputs: InvoiceInputs) -> dict[str, Any]:
    rated_periods = [rated for section in inputs.sections for rated in section.rated_periods]
    return {
        "months": as_plain([rated.months for rated in rated_periods]),
        "earned": as_plain([list(rated.earned.values()) for rated in rated_periods]),
        "fees": [codec.encode(rated.fees) for rated in rated_periods],
        "scoped": [codec.encode(rated.scoped) for rated in rated_periods],
    }


def _differences(issued: Any, again: Any, path: str) -> Iterator[tuple[str, object, object]]:
    if isinstance(issued, dict) and isinstance(again, dict):
        for key in (key for key in issued if key not in _NOT_RECOMPUTED):
            yield from _differences(issued[key], again.get(key), f"{path}.{key}" if path else key)
    elif isinstance(issued, list) and isinstance(again, list):
        for place, pair in enumerate(zip_longest(issued, again)):
            yield from _differences(*pair, f"{path}[{place}]")
    elif issued != again:
        yield path, issued, again
