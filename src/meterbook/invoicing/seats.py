"""Reads from the log the seats that are billed in advance."""

from collections.abc import Sequence

from meterbook.accounts.account import Customer, Subscription
from meterbook.accounts.terms import Terms, slices_of
from meterbook.catalog.model import Catalog, Meter
from meterbook.metering.levels import histories
from meterbook.metering.queries import EventReader
from meterbook.rating.advance import fees_ahead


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
    wanted = [(terms.customer, terms.meters) if terms else ("", {}) for terms in ahead]
    return [*map(fees_ahead, ahead, histories(view, wanted))]
