"""Recomputes documents from events and their frozen terms, and lists what differs."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.core.reports import as_plain
from meterbook.events.store.integrity import Mismatch
from meterbook.invoicing.documents.inputs import Basis, Posting
from meterbook.invoicing.documents.invoice import Invoice, compose
from meterbook.metering.jobs import Events
from meterbook.metering.measure import measure
from meterbook.rating.period import rate

# Wording may improve between versions; the document's checksum guards it instead.
_NOT_RECOMPUTED = {"number", "description", "adjusted_period", "advance_period", "checksums"}


class Verification(Struct, frozen=True):
    checked: int  # documents
    events: int
    mismatches: Sequence[Mismatch]


def replayed(events: Events, documents: Sequence[tuple[Invoice, Basis]]) -> Iterator[Mismatch]:
    jobs = [one.job() for _, basis in documents for one in basis.postings]
    try:
        measured = iter(measure(events, jobs))
    except Damaged:
        for invoice, _ in documents:
            yield Mismatch(str(invoice.number), "it cannot be recomputed from a damaged log")
        return
    for invoice, basis in documents:
        postings = []
        for old in basis.postings:
            new = Posting.of(
                old.terms, old.bounds, one := next(measured), rate(old.terms, one.usage)
            )
            postings.append(
                replace(
                    old,
                    rated=new.rated,
                    months=new.months,
                    earned=new.earned,
                    fees=new.fees,
                )
            )
        again = compose(replace(basis, postings=tuple(postings)))
        issued = as_plain(invoice) | _splits(basis.postings)
        recomputed = as_plain(again) | _splits(postings)
        for path, was, now in _differences(issued, recomputed, ""):
            problem = f"issued as {was}, recomputed as {now}"
            yield Mismatch(f"{invoice.number}, {path}", problem, invoice.number, path, was, now)


def _splits(postings: Sequence[Posting]) -> dict[str, Any]:
    return {
        "months": as_plain([one.months for one in postings]),
        "earned": as_plain([list(one.earned.values()) for one in postings]),
        "fees": [codec.encode(one.fees) for one in postings],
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
