"""What a document's draws on grants do to revenue and to deferred revenue."""

from collections.abc import Iterator
from decimal import Decimal
from zoneinfo import ZoneInfo

from msgspec import Struct

from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.periods import Span, month_of
from meterbook.credits.wallet import Allocation, Wallet
from meterbook.invoicing.documents.inputs import InvoiceInputs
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
    own, heading = inputs.subscription_id, inputs.heading
    for draw in (draw for draw in inputs.draws if not draw.grant.free):
        yield Move("grant", own, draw.charge.period, minus(ZERO, draw.amount))
    yield from _given_away(inputs, before)
    if back := minus(_expired(before), _expired(inputs.wallet_after)):
        today = month_of(inputs.issued_at, ZoneInfo(heading.timezone))
        yield Move("expiry", own, heading.period, minus(ZERO, back), today)
        yield Move("expiry", own, heading.period, back)


def _expired(wallet: Wallet) -> Decimal:
    return total(grant.expired for grant in wallet.grants if not grant.free)


def _given_away(inputs: InvoiceInputs, before: Wallet) -> Iterator[Move]:
    """Nobody paid for a free grant, so what it covers comes off the months that earned it.

    Until its period closes it has no month, and comes off the fee that is deferred.
    """
    free = {grant.id for grant in before.grants if grant.free}

    def by_month(allocation: Allocation | None) -> Months:
        if not (allocation and (given := total(allocation.drawn.get(key, ZERO) for key in free))):
            return {}
        return spread(given, allocation.charge.months or {"": given}, inputs.heading.currency)

    earlier = {allocation.charge.key: allocation for allocation in before.allocations}
    for allocation in inputs.wallet_after.allocations:
        charge = allocation.charge
        for month, amount in added(by_month(allocation), by_month(earlier.get(charge.key))).items():
            yield Move("free_grant", charge.subscription_id, charge.period, amount, month)
