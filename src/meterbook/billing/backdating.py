"""Whether an edit would have periods that are already over invoiced for the first time."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from meterbook.catalog.account import Account, Subscription
from meterbook.catalog.model import Catalog
from meterbook.catalog.terms import open_periods
from meterbook.display import some
from meterbook.errors import RetroactiveEdit


def refuse_backdating(
    catalog: Catalog, old: Mapping[str, Account], new: Mapping[str, Account], now: datetime
) -> None:
    """Such a past was mostly billed by another biller, or is a slip; and invoices are for ever."""
    past = [name for name, one in new.items() if any(_backdated(catalog, old.get(name), one, now))]
    if past:
        raise RetroactiveEdit(
            f"this would invoice periods that have ended, for {some(past)}. Give each a bill_from,"
            " the start of the first period to invoice; or confirm it with --retroactive"
        )


def _backdated(
    catalog: Catalog, old: Account | None, new: Account, now: datetime
) -> Iterator[Subscription]:
    for one in new.subscriptions:
        if one.progress or one.bill_from:
            continue
        earlier = (it for it in (old.subscriptions if old else ()) if _is_same(it, one))
        if any(it.open_span.start <= one.start for it in earlier):
            continue
        first = next(open_periods(catalog, new.customer, one, now), None)
        if first and first.period.end <= now:
            yield one


def _is_same(old: Subscription, new: Subscription) -> bool:
    return old.id == new.id and bool(new.id or (old.default_start and new.default_start))
