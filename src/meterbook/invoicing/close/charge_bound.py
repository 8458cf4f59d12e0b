"""The charge bound: a limit on a period's own usage, so that nonsense never becomes an invoice."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from meterbook.accounts.terms import Terms
from meterbook.core import codec
from meterbook.core.decimals import total
from meterbook.core.money import Currency
from meterbook.events.store.view import View
from meterbook.invoicing import closed_periods
from meterbook.metering.queries import Measurement
from meterbook.rating.period import Rating

_TIMES_HISTORY = 1_000
# In US dollars, roughly: the least that the bound can be, and the bound where there is no history.
_LEAST, _WITH_NO_HISTORY = 100_000, 100_000_000
# How many of each currency make a US dollar, to the nearest power of ten.
_TO_A_DOLLAR = {
    1: "USD EUR GBP CHF CAD AUD NZD SGD BGN BHD BMD BND BSD JOD KWD KYD OMR PAB",
    10: "AED BRL CNY CZK DKK GEL GHS HKD ILS MAD MXN MYR NOK PEN PLN QAR RON SAR SEK TND ZAR",
    100: "BDT DOP DZD EGP INR ISK JPY KES LKR NPR PHP PKR RSD RUB THB TRY TWD UAH UYU",
    1_000: "ARS CLP CRC HUF IQD KRW KZT NGN XAF XOF",
    1_000_000: "IRR LBP",
}
_ANY_OTHER = 10_000  # as for IDR and VND

# A period, and what it came to.
History = Sequence[tuple[Terms, Decimal]]


class LargeCharge(Struct, frozen=True):
    subscription_id: int
    terms: Terms
    rating: Rating
    limit: Decimal
    events: int
    signature: str


def over_the_bound(
    view: View,
    subscription_id: int,
    terms: Terms,
    measured: Measurement,
    rating: Rating,
    closing: History = (),
) -> LargeCharge | None:
    """`closing` has the customer's periods that the same run closes before this one."""
    policy, currency = terms.policy, terms.currency
    # Fees and minimums are what a person wrote. Only usage comes from outside.
    used = total(line.amount.copy_abs() for line in rating.lines if line.kind == "usage")
    limit = policy.review_charge_above
    if not policy.reviews_charge or (limit is None and used <= _LEAST * _to_a_dollar(currency)):
        return None
    if limit is None:
        with view.database.read() as tx:
            earlier = closed_periods.load(tx, customers=[terms.customer]).values()
        limit = _by_history(
            terms, [*((period.terms, period.billed_amount) for period in earlier), *closing]
        )
    if used <= limit:
        return None
    events, signature = sum(measured.events.values()), signature_of(terms, measured, rating)
    return LargeCharge(subscription_id, terms, rating, currency.round(limit), events, signature)


def signature_of(terms: Terms, measured: Measurement, rating: Rating) -> str:
    """Changes when the period's events or its lines do."""
    figures = [(line.ref, line.quantity, line.amount) for line in rating.lines]
    return codec.checksum(terms.customer, measured.signature, figures)


def _by_history(terms: Terms, history: History) -> Decimal:
    scale, limit = _to_a_dollar(terms.currency), Fraction()
    for earlier, amount in history:
        if earlier.currency.code == terms.currency.code:
            usual = _TIMES_HISTORY * abs(Fraction(amount))
            # A short period stands for one as long as this, but can never justify the absurd.
            stretched = usual * Fraction(terms.period.micros, earlier.period.micros)
            limit = max(limit, usual, min(stretched, Fraction(_WITH_NO_HISTORY * scale)))
    bound = max(limit, Fraction(_LEAST * scale)) if limit else Fraction(_WITH_NO_HISTORY * scale)
    return terms.currency.round(bound)


def _to_a_dollar(currency: Currency) -> int:
    return next((n for n, codes in _TO_A_DOLLAR.items() if currency.code in codes), _ANY_OTHER)
