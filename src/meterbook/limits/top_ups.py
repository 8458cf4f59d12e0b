"""Credit that is sold by itself when a customer's balance is low."""

from decimal import Decimal
from fractions import Fraction
from math import ceil, floor

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core.decimals import EXACT, ZERO, minus, plain, total
from meterbook.credits.grants import Grant
from meterbook.credits.prepaid import GrantOptions, grant_credit, new_grant
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents.standalone import UnitOfWork
from meterbook.limits.payers import Payer
from meterbook.limits.periods import RunningPeriod


class LowBalance(Struct, frozen=True):
    period: RunningPeriod
    balance: Decimal
    sold: Decimal  # in the period so far
    to_sell: Decimal  # nothing, if the cap has been reached


def low_balance(payer: Payer) -> LowBalance | None:
    """It sells as many top-ups at once as bring the balance back, usage beyond it included."""
    if not (rule := payer.customer.top_up):
        return None
    running = (its for _, its in payer.current if rule.currency in (None, its.terms.currency.code))
    if not (period := next(running, None)):
        return None
    currency, since = period.terms.currency, period.terms.whole_period.start
    if (balance := payer.standing.least_balance(payer.customer.id, currency)) >= rule.below:
        return None
    if any(
        its.is_automatic and its.awaits_payment and its.balance for its in payer.grants_for(period)
    ):
        return None  # another would only be one more invoice that they have not paid
    added = (its for its in payer.grants_for(period) if its.added_at >= since)
    sold = total(grant.amount for grant in added if grant.is_automatic)
    periods = (its for its in payer.begun if its.terms.currency == currency)
    owed = total(max(payer.unpaid(its), ZERO) for its in periods)
    if "credit" in period.terms.unpooled:  # then it may be their children's, which this cannot pay
        owed = ZERO
    each = max(currency.round(rule.amount), currency.from_minor_units(1))
    needed = ceil(Fraction(total([minus(rule.below, balance), owed])) / Fraction(each))
    allowed = floor(Fraction(minus(rule.cap, sold)) / Fraction(each))
    return LowBalance(period, balance, sold, EXACT.multiply(each, max(min(needed, allowed), 0)))


def top_up(log: Log, unit: UnitOfWork, low: LowBalance) -> Grant:
    currency = low.period.terms.currency
    reason = f"the balance was down to {plain(currency.round(low.balance))} {currency.code}"
    rule = unit.account.customer.top_up
    how: GrantOptions = {"currency": currency.code, "when_paid": bool(rule and rule.when_paid)}
    grant = new_grant(unit, low.to_sell, reason, how)
    return grant_credit(log, unit, replace(grant, is_automatic=True), "Automatic top-up")
