"""Reads from the log the seats that are billed in advance."""

from collections.abc import Mapping, Sequence

from meterbook.accounts.account import Customer, Membership, Subscription
from meterbook.accounts.terms import Terms, slices_of
from meterbook.catalog.model import Catalog, Meter
from meterbook.metering.levels import histories
from meterbook.metering.queries import EventReader
from meterbook.rating.advance import fees_ahead
from meterbook.rating.seats import LevelHistory, while_a_child


def seat_meters(
    catalog: Catalog, customer: Customer, subscription: Subscription
) -> dict[str, Meter]:
    """Those that it has yet to bill in advance, under any of its plans."""
    span = subscription.open_span
    if not catalog.has_seats_in_advance or span.start >= span.end:
        return {}
    slices = slices_of(catalog, customer, subscription, span)
    return {name: catalog.meters[name] for part in slices for name in part.plan.in_advance}


def with_seats(view: EventReader, periods: Sequence[Terms | None]) -> list[Terms | None]:
    """What each period bills in advance, with its seats as the log has them."""
    ahead = [fees_ahead(terms) for terms in periods]
    wanted = [
        (terms.customer, terms.children, terms.meters) if terms else ("", (), {}) for terms in ahead
    ]
    return [*map(fees_ahead, ahead, seat_histories(view, wanted))]


def seat_histories(
    view: EventReader, wanted: Sequence[tuple[str, Sequence[Membership], Mapping[str, Meter]]]
) -> list[LevelHistory]:
    """For each customer, their children and their meters."""
    everyone = [
        (name, meters)
        for customer, children, meters in wanted
        for name in (customer, *(membership.child for membership in children))
    ]
    found, joined = iter(histories(view, everyone)), list[LevelHistory]()
    for _, children, _ in wanted:
        history = {meter: [*levels] for meter, levels in next(found).items()}
        theirs = [level for its in children for level in while_a_child(next(found), its)]
        # A child who comes back has two spans, and each series must stay in one piece.
        for level in sorted(theirs, key=lambda level: (repr(level.dimensions), level.since)):
            history.setdefault(level.meter, []).append(level)
        joined.append(history)
    return joined
