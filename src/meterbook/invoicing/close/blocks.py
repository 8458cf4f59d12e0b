"""Why a period cannot close, and what to do about it."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec import Struct

from meterbook.accounts.terms import MOST_OPEN_PERIODS, Level, Terms
from meterbook.core.instants import rfc3339, to_micros
from meterbook.events.store.view import View
from meterbook.invoicing.close.charge_bound import LargeCharge
from meterbook.metering import unreadable
from meterbook.metering.unreadable import Unreadable
from meterbook.rating.period import Rating
from meterbook.rating.usage import Usage

# The most combinations of dimensions that one meter may have when a period first closes.
MOST_COMBINATIONS = 250_000
_MOST_SHOWN = 5


class Blocked(Struct, frozen=True):
    customer: str
    period_start: datetime | None  # None if the customer's own record cannot be read
    reason: str
    subscription: int | None = None  # None for a default subscription with no invoice yet


class BadUsage(Struct, frozen=True):
    """A period with unpriced or unreadable usage, not yet put into words."""

    terms: Terms
    usage: Usage
    rating: Rating
    subscription: int | None

    @classmethod
    def find(
        cls, terms: Terms, usage: Usage, rating: Rating, subscription: int | None
    ) -> "BadUsage | None":
        is_bad = rating.unpriced or any(
            meter_usage.first_unreadable for meter_usage in usage.values()
        )
        return cls(terms, usage, rating, subscription) if is_bad else None

    @property
    def first_unreadable(self) -> dict[str, Unreadable]:
        """By meter."""
        terms = self.terms
        start, end = to_micros(terms.period.start), to_micros(terms.period.end)
        return {
            name: Unreadable(
                seq,
                meter,
                self.usage[name].unreadable_child or terms.customer,
                0 if meter.carries_over else start,
                end,
            )
            for name, meter in terms.meters.items()
            if (seq := self.usage[name].first_unreadable)
        }


def _blocked(terms: Terms, subscription: int | None, reason: str) -> Blocked:
    return Blocked(terms.customer, terms.period.start, reason, subscription)


def on_hold(terms: Terms, subscription: int | None) -> Blocked:
    remedy = f"release it with `meterbook customers change {shlex.quote(terms.customer)} --no-hold`"
    return _blocked(terms, subscription, f"the customer is on hold; {remedy}")


def by_size(large: LargeCharge) -> Blocked:
    terms = large.terms
    return _blocked(
        terms,
        large.subscription_id or None,
        f"held for review: it comes to {large.rating.amount:,f} {terms.currency.code}, and its"
        f" usage is above the bound of {large.limit:,f}. Void or correct the events that are wrong,"
        " or approve it; see `meterbook reviews list`.",
    )


def by_negative_seats(terms: Terms, level: Level, subscription: int | None) -> Blocked:
    return _blocked(
        terms,
        subscription,
        f"{level.meter} would be {level.value:,f} from {rfc3339(level.since)}, so nothing is billed"
        " ahead. Send the event that is missing, or void or correct the one that is wrong.",
    )


def by_backlog(first: Terms, subscription: int | None) -> Blocked:
    return _blocked(
        first,
        subscription,
        f"more than {MOST_OPEN_PERIODS:,} periods are due. If its start is a slip, mend that or"
        " give the subscription a bill_from, as a retroactive edit; if not, catch up in steps with"
        " `meterbook close --through`.",
    )


def by_combinations(terms: Terms, usage: Usage, subscription: int | None) -> Blocked:
    name = max(usage, key=lambda meter: len(usage[meter].tallies))
    return _blocked(
        terms,
        subscription,
        f"the meter {name} has more than {MOST_COMBINATIONS:,} combinations of"
        f" {', '.join(terms.meters[name].dimensions)}. Take a dimension off the meter and apply the"
        " catalog, or void the events.",
    )


def by_usage(view: View, found: Sequence[BadUsage]) -> Iterator[Blocked]:
    """All at once, since one renamed field can block every customer."""
    examples = [bad.first_unreadable for bad in found]
    why = iter(unreadable.causes(view, [event for its in examples for event in its.values()]))
    for bad, meters in zip(found, examples, strict=True):
        causes = list(_unpriced(bad.terms, bad.rating))
        causes += (
            f"unreadable events: {bad.usage[name].unreadable:,} for the meter {name}; {next(why)}."
            " Correct or void them, or change the meter and apply the catalog."
            for name in meters
        )
        yield _blocked(bad.terms, bad.subscription, " ".join(causes))


def _unpriced(terms: Terms, rating: Rating) -> Iterator[str]:
    for name, cells in rating.unpriced.items():
        meter = terms.meters[name]
        described = {
            ", ".join(f"{k} = {v or '(none)'}" for k, v in meter.named(values).items())
            for _, values in cells
        }
        which = "; ".join(sorted(described)[:_MOST_SHOWN])
        plan = terms.slices[terms.steps[cells[0][0]][0]].plan.name
        yield (
            f"unpriced usage: the plan {plan} has no price for {name} where {which}."
            " Add a price for it and apply the catalog, or void the events."
        )
