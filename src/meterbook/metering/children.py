"""A parent's usage is measured one customer at a time, and then put together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from meterbook.metering.queries import Measurement, UsageQuery
from meterbook.rating.usage import Cell, Usage


class ChildQuery(NamedTuple):
    query: UsageQuery
    places: Sequence[int]  # of its slices, among the parent's


def child_queries(query: UsageQuery) -> Iterator[ChildQuery]:
    for membership in query.children:
        slices = {
            place: span.within(membership.span)
            for place, span in enumerate(query.slices)
            if span.overlaps(membership.span)
        }
        if slices:
            own = replace(query, customer=membership.child, slices=[*slices.values()], children=())
            yield ChildQuery(replace(own, places=()), [*slices])


def each_customer(query: UsageQuery) -> list[UsageQuery]:
    """The parent's own first."""
    return [replace(query, children=()), *(child.query for child in child_queries(query))]


def add_usage(parents: Usage, childs: Usage, child: ChildQuery) -> None:
    name = child.query.customer

    def placed(cell: Cell) -> Cell:
        return child.places[cell[0]], (*cell[1], name)

    for meter, usage in childs.items():
        whole = parents[meter]
        whole.child_at = len(child.query.meters[meter].dimensions)
        for cell, tally in usage.tallies.items():
            whole.add(placed(cell), tally)
        for cells, count in usage.distinct.items():
            key = frozenset(map(placed, cells))
            whole.distinct[key] = whole.distinct.get(key, 0) + count
        if usage.first_unreadable and not whole.first_unreadable:
            whole.first_unreadable, whole.unreadable_child = usage.first_unreadable, name
        whole.unreadable += usage.unreadable


def add_measurement(parents: Measurement, childs: Measurement, child: ChildQuery) -> None:
    add_usage(parents.usage, childs.usage, child)
    parents.gave_up |= childs.gave_up
    parents.events = dict(Counter(parents.events) + Counter(childs.events))
    parents.events_by_child.setdefault(child.query.customer, Counter()).update(childs.events)
    parents.recent += childs.recent
    parents.first_at = min(filter(None, [parents.first_at, childs.first_at]), default=None)
    events, seqs, squares = map(sum, zip(parents.signature, childs.signature, strict=True))
    parents.signature = events, seqs, squares
