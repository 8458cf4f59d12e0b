"""Why a period cannot close, and what to do about it."""

import shlex
from datetime import datetime

from msgspec import Struct

from meterbook.billing.charge_bound import LargeCharge
from meterbook.catalog.terms import Terms
from meterbook.log.view import View
from meterbook.metering.values import why_unreadable
from meterbook.pricing.rating import Rating
from meterbook.pricing.usage import Usage

_MOST_SHOWN = 5


class Blocked(Struct, frozen=True):
    customer: str
    period_start: datetime
    reason: str
    subscription: int | None = None  # None for a default subscription with no invoice yet


def on_hold(terms: Terms) -> Blocked:
    remedy = f"release it with `meterbook customers change {shlex.quote(terms.customer)} --no-hold`"
    return Blocked(terms.customer, terms.period.start, f"the customer is on hold; {remedy}")


def by_size(large: LargeCharge) -> Blocked:
    terms = large.terms
    return Blocked(
        terms.customer,
        terms.period.start,
        f"held for review: it comes to {large.rating.amount:,f} {terms.currency.code}, and its"
        f" usage is above the bound of {large.limit:,f}. Void or correct the events that are wrong,"
        " or approve it; see `meterbook reviews list`.",
    )


def by_usage(view: View, terms: Terms, usage: Usage, rating: Rating) -> Blocked | None:
    causes = []
    for name, cells in rating.unpriced.items():
        meter = terms.meters[name]
        described = {
            ", ".join(
                f"{k} = {v or '(none)'}" for k, v in zip(meter.dimensions, values, strict=True)
            )
            for _, values in cells
        }
        which = "; ".join(sorted(described)[:_MOST_SHOWN])
        plan = terms.slices[cells[0][0]].plan.name
        causes.append(
            f"unpriced usage: the plan {plan} has no price for {name} where {which}."
            " Add a price for it and apply the catalog, or void the events."
        )
    for name, one in usage.items():
        if one.first_unreadable:
            why = why_unreadable(view, one.first_unreadable, terms.meters[name])
            causes.append(
                f"unreadable events: {one.unreadable:,} for the meter {name}; {why}."
                " Correct or void them, or change the meter and apply the catalog."
            )
    return Blocked(terms.customer, terms.period.start, " ".join(causes)) if causes else None
