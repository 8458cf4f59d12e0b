"""Whether an edit would have periods that are already over invoiced for the first time."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from meterbook.accounts.account import Account, Customer, Subscription
from meterbook.accounts.terms import open_periods
from meterbook.catalog.model import Catalog
from meterbook.core.display import some
from meterbook.core.errors import Fields, RetroactiveEdit
from meterbook.core.instants import in_zone
from meterbook.invoicing.default_subscription import offered

# A `bill_from` says that the past is meant, unless it is this far back.
_A_SLIP_IN_THE_YEAR = timedelta(days=3 * 366)


def refuse_earlier_default(old: Catalog, new: Catalog, now: datetime) -> None:
    """One misdated event would begin a subscription back there, and bill every period since."""
    if not (default := new.default_subscription):
        return
    was, nobody = old.default_subscription, Customer("")
    if was and in_zone(was.start) <= in_zone(default.start):
        return
    first = next(open_periods(new, nobody, offered(default, nobody), now), None)
    if first and first.period.end <= now:
        raise RetroactiveEdit(
            "the default subscription could invoice periods that have ended. Start it with the"
            " present period, or confirm it with ",
            Fields("retroactive"),
        )


def refuse_backdating(
    catalog: Catalog, old: Mapping[str, Account], new: Mapping[str, Account], now: datetime
) -> None:
    """Such a past was mostly billed by another biller, or is a slip; and invoices are for ever."""
    past = [
        name
        for name, account in new.items()
        if any(_backdated(catalog, old.get(name), account, now))
    ]
    if past:
        raise RetroactiveEdit(
            f"this would invoice periods that have ended, for {some(past)}. Give each a bill_from,"
            " the start of the first period to invoice; or confirm it with ",
            Fields("retroactive"),
        )


def _backdated(
    catalog: Catalog, old: Account | None, new: Account, now: datetime
) -> Iterator[Subscription]:
    for subscription in new.subscriptions:
        if subscription.progress or (
            subscription.bill_from and now - subscription.bill_from < _A_SLIP_IN_THE_YEAR
        ):
            continue
        earlier = (
            held for held in (old.subscriptions if old else ()) if _is_same(held, subscription)
        )
        if any(held.open_span.start <= subscription.open_span.start for held in earlier):
            continue
        first = next(open_periods(catalog, new.customer, subscription, now), None)
        if first and first.period.end <= now:
            yield subscription


def _is_same(old: Subscription, new: Subscription) -> bool:
    return old.id == new.id and bool(new.id or (old.default_start and new.default_start))
