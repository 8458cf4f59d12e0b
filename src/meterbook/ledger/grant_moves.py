"""What a document's draws on grants do to revenue and to deferred revenue."""

from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from zoneinfo import ZoneInfo

from msgspec import Struct

from meterbook.accounts.account import NO_SUBSCRIPTION
from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.instants import MICROSECOND
from meterbook.core.money import Currency
from meterbook.core.periods import Span, month_of
from meterbook.credits.wallet import Allocation, Charge, CreditGrant, Wallet
from meterbook.invoicing.documents.inputs import Heading, InvoiceInputs
from meterbook.ledger.journal import Origin
from meterbook.rating.months import Months, added, spread


class Move(Struct, frozen=True):
    """An amount to credit: to a month's revenue, or with no month to deferred revenue."""

    origin: Origin
    subscription_id: int
    period: Span
    amount: Decimal
    month: str = ""


def grant_moves(inputs: InvoiceInputs) -> Iterator[Move]:
    if not (before := inputs.wallet):
        return
    own, heading, after = inputs.subscription_id, inputs.heading, inputs.wallet_after
    at_par = (draw for draw in inputs.draws if not draw.grant.free and draw.grant.cost is None)
    released = [Move("grant", own, draw.charge.period, minus(ZERO, draw.amount)) for draw in at_par]
    released += _released_at_cost(before, after, heading.currency)
    yield from released
    yield from given_away(before, after, heading.currency)
    yield from overage(before, after, heading.currency)
    yield from _true_ups(before, after, heading)
    # Late usage may draw what had expired into revenue. Rounding each draw may leave a cent, too.
    earned = minus(*(_earned(wallet, heading.currency) for wallet in (after, before)))
    if rest := total((move.amount for move in released), earned):
        yield Move("expiry", own, heading.period, rest, inputs.month_of_issue)
        yield Move("expiry", own, heading.period, minus(ZERO, rest))


def _earned(wallet: Wallet, currency: Currency) -> Decimal:
    """Of all that was paid for the grants, what is no longer deferred."""
    return total(
        amount
        for grant in wallet.grants
        for amount in (grant.worth(grant.drawn, currency), grant.expired_worth(currency))
    )


def _changes(
    before: Wallet,
    after: Wallet,
    measure: Callable[[Allocation, Mapping[int, CreditGrant]], Months],
) -> Iterator[tuple[Charge, str, Decimal]]:
    """How a measure of each allocation changes, by month."""
    old, new = ({grant.id: grant for grant in wallet.grants} for wallet in (before, after))
    earlier = {allocation.charge.key: allocation for allocation in before.allocations}
    for allocation in after.allocations:
        was = earlier.get(allocation.charge.key)
        for month, amount in added(
            measure(was, old) if was else {}, measure(allocation, new)
        ).items():
            yield allocation.charge, month, amount


def _released_at_cost(before: Wallet, after: Wallet, currency: Currency) -> Iterator[Move]:
    def worth(allocation: Allocation, grants: Mapping[int, CreditGrant]) -> Months:
        drawn = ((grants[key], amount) for key, amount in allocation.drawn.items())
        return {"": total(grant.worth(n, currency) for grant, n in drawn if grant.cost is not None)}

    for charge, _, amount in _changes(before, after, worth):
        yield Move("grant", charge.subscription_id, charge.period, minus(ZERO, amount))


def given_away(before: Wallet, after: Wallet, currency: Currency) -> Iterator[Move]:
    """What a grant pays beyond what the customer paid for it comes off the months that earned it.

    Until its period closes it has no month, and comes off the fee that is deferred.
    """

    def by_month(allocation: Allocation, grants: Mapping[int, CreditGrant]) -> Months:
        given = total(
            minus(grants[key].worth(drawn, currency), allocation.paid_by(key))
            for key, drawn in allocation.drawn.items()
        )
        return spread(given, allocation.charge.months or {"": given}, currency) if given else {}

    for charge, month, amount in _changes(before, after, by_month):
        yield Move("free_grant", charge.subscription_id, charge.period, amount, month)


def overage(before: Wallet, after: Wallet, currency: Currency) -> Iterator[Move]:
    def by_month(allocation: Allocation, _: Mapping[int, CreditGrant]) -> Months:
        extra = total(allocation.overage.values())
        return spread(extra, allocation.charge.months, currency) if extra else {}

    for charge, month, amount in _changes(before, after, by_month):
        yield Move("overage", charge.subscription_id, charge.period, amount, month)


def _true_ups(before: Wallet, after: Wallet, heading: Heading) -> Iterator[Move]:
    """A shortfall is earned in the last month in which it could have been made up."""

    def by_month(grant: CreditGrant) -> Months:
        return {month_of(grant.valid.end - MICROSECOND, ZoneInfo(heading.timezone)): grant.expired}

    old = {grant.id: grant for grant in before.grants}
    for grant in (grant for grant in after.grants if grant.is_postpaid):
        for month, amount in added(by_month(old[grant.id]), by_month(grant)).items():
            yield Move("true_up", NO_SUBSCRIPTION, grant.valid, amount, month)
