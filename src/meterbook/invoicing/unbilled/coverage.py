"""Which meters bill a customer at each time: by frozen terms where a period has closed."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account, Membership
from meterbook.accounts.terms import Terms, has_backlog, reported_periods
from meterbook.catalog.model import Catalog, Meter
from meterbook.core import codec
from meterbook.core.periods import Span
from meterbook.events.store.view import View
from meterbook.invoicing import closed_periods
from meterbook.storage.schema import periods


class Cover(Struct, frozen=True):
    """A span in which the same meters bill a customer."""

    span: Span
    meters: Mapping[str, Meter] = {}
    period: tuple[datetime, str] | None = None  # the start and name of the latest that holds it
    billed_elsewhere: bool = False  # some subscription has started, and its `bill_from` is to come


def coverage(
    view: View,
    catalog: Catalog,
    accounts: Mapping[str, Account],
    within: Span,
    only: Collection[str] | None,
) -> dict[str, list[Cover]]:
    """For each of the accounts, all of `within` in order. It must not reach far into the future."""
    covers, seen = defaultdict(list), dict[bytes, Mapping[str, Meter]]()

    def add(terms: Terms) -> None:
        for part in terms.slices:
            meters = {name: terms.meters[name] for name in part.plan.meters}
            # Years of periods have the same few sets of meters, and one copy of each will do.
            shared = seen.setdefault(codec.encode_sorted(meters), meters)
            cover = Cover(part.span, shared, (terms.period.start, terms.label))
            add_for_all(terms.customer, terms.children, cover)

    def add_for_all(payer: str, children: Sequence[Membership], cover: Cover) -> None:
        covers[payer].append(cover)
        for membership in (its for its in children if its.span.overlaps(cover.span)):
            covers[membership.child].append(replace(cover, span=cover.span.within(membership.span)))

    with view.database.read() as tx:
        theirs = [] if only is None else [periods.c.customer.in_(only)]
        for period in closed_periods.each(tx, periods.c.ends_at > within.start, *theirs):
            add(period.terms)
    for name, account in accounts.items():
        children = account.customer.children
        for subscription in account.subscriptions:
            for terms in reported_periods(catalog, account.customer, subscription, within.end):
                add(terms)
            if has_backlog(catalog, account.customer, subscription, within.end):
                add_for_all(name, children, replace(covers[name][-1], span=subscription.open_span))
            if subscription.bill_from:
                elsewhere = Span(
                    subscription.start, min(subscription.bill_from, subscription.span.end)
                )
                add_for_all(name, children, Cover(elsewhere, billed_elsewhere=True))
    return {name: list(_flattened(covers[name], within)) for name in accounts}


def _flattened(covers: Sequence[Cover], within: Span) -> Iterator[Cover]:
    edges = {edge for cover in covers for edge in (cover.span.start, cover.span.end)}
    coming, running = sorted(covers, key=lambda cover: cover.span, reverse=True), list[Cover]()
    for start, end in pairwise(sorted({within.start, *filter(within.holds, edges), within.end})):
        while coming and coming[-1].span.start <= start:
            running.append(coming.pop())
        running = [cover for cover in running if start < cover.span.end]
        yield Cover(
            Span(start, end),
            {name: meter for cover in running for name, meter in cover.meters.items()},
            max(filter(None, (cover.period for cover in running)), default=None),
            any(cover.billed_elsewhere for cover in running),
        )
