"""What metering is asked, and what it answers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Protocol

import pyarrow as pa
from msgspec import Struct

from meterbook.accounts.account import Membership
from meterbook.accounts.terms import Terms
from meterbook.catalog.model import LONGEST_TEXT, Meter
from meterbook.core import codec
from meterbook.core.instants import FOREVER, from_micros, to_micros
from meterbook.core.periods import Span
from meterbook.events.store.scope import Scope
from meterbook.metering.billability import (
    Billability,
    Bounds,
)
from meterbook.rating.months import finer_slices
from meterbook.rating.usage import MeterUsage, Usage

SIGNED_BITS = (1 << 31) - 1  # of a seq: those that are squared for a measurement's signature


class EventReader(Protocol):
    """What metering reads: the log at a cut, or an evidence bundle."""

    def standing(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]: ...


def key_of(meter: Meter) -> str:
    """What a meter computes, whatever it is called. A changed meter is a new one."""
    return codec.checksum(meter.computation)[:24]


class FilteredOut(Meter, frozen=True, omit_defaults=True):
    """Counts the events of a type that none of some meters reads, by their filters' fields."""

    meters: tuple[Meter, ...] = ()

    @classmethod
    def by(cls, meters: Sequence[Meter]) -> "FilteredOut":
        fields = tuple(dict.fromkeys(name for meter in meters for name in meter.filter_fields))
        return cls(
            meters[0].event,
            "count",
            dimensions=fields,
            longest_text=LONGEST_TEXT,
            meters=tuple(meters),
        )


class UsageQuery(Struct, frozen=True):
    customer: str
    slices: Sequence[Span]
    meters: Mapping[str, Meter]
    bounds: Bounds = Bounds()
    up_to: Billability = Billability.BILLABLE  # the last billability that is measured
    since: int = 0  # billable events after this seq are counted as recent
    carry: bool = True  # whether time-weighted levels carry in from before
    # If slices were split again, at months' ends and `boundaries`: the one that each is part of.
    places: Sequence[int] = ()
    boundaries: Sequence[datetime] = ()
    # Past this many combinations of slice and dimensions in one meter, measuring gives up.
    most_cells: int | None = None
    children: Sequence[Membership] = ()  # whose usage is measured beside the customer's own
    is_of_a_period: bool = False  # it is then refused, if some of the events have been deleted

    @classmethod
    def of(
        cls,
        terms: Terms,
        bounds: Bounds | None = None,
        since: int = 0,
        boundaries: Iterable[datetime] = (),
    ) -> "UsageQuery":
        places, slices = zip(*finer_slices(terms, inside := terms.inside(boundaries)), strict=True)
        spans = [part.span for part in slices]
        return cls(
            terms.customer,
            spans,
            terms.meters,
            bounds or Bounds(),
            since=since,
            places=places,
            boundaries=inside,
            children=terms.children,
            is_of_a_period=True,
        )

    @classmethod
    def over(
        cls,
        terms: Terms,
        spans: Sequence[Span],
        meters: Mapping[str, Meter],
        bounds: Bounds,
    ) -> "UsageQuery":
        """A period's usage, cut in some other way."""
        return cls(
            terms.customer, spans, meters, bounds, children=terms.children, is_of_a_period=True
        )

    @property
    def cuts(self) -> set[int]:
        """The seqs on each side of which it counts events differently."""
        waived = ((its.after, its.through, its.age_cut) for its in self.bounds.waivers)
        return set(filter(None, chain([self.since, self.bounds.age_cut], *waived)))

    @property
    def edges(self) -> list[int]:
        """Where its slices begin and end, if each follows the last."""
        return [to_micros(self.slices[0].start), *(to_micros(span.end) for span in self.slices)]


class Measurement(Struct):
    usage: Usage
    finer: Usage = {}  # the same, before slices that were cut again are joined
    boundaries: Sequence[datetime] = ()  # its query's
    gave_up: bool = False  # for the query's `most_cells`; its usage is then only a part
    # The rest is about the events in the query's time that any of its meters reads.
    events: dict[Billability, int] = {}
    recent: int = 0
    events_by_child: dict[str, Counter[Billability]] = {}  # their part of `events`
    first_at: datetime | None = None
    # The count, sum and sum of squares of the billable seqs. It changes when they do.
    signature: tuple[int, int, int] = (0, 0, 0)

    def count(
        self,
        billability: Billability,
        events: int,
        first: int,
        recent: int,
        seqs: int,
        squares: int,
    ) -> None:
        self.events[billability] = self.events.get(billability, 0) + events
        self.first_at = min(from_micros(first), self.first_at or FOREVER)
        if billability == Billability.BILLABLE:
            before = self.signature
            self.signature = before[0] + events, before[1] + seqs, before[2] + squares
            self.recent += recent


# A meter, and the usage that it fills for each query. A query may have it under several names.
Shared = tuple[Meter, dict[int, list[MeterUsage]]]
