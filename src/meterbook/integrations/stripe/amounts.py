"""Amounts and tax rates in Stripe's units."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from meterbook.core.decimals import EXACT, minus, plain, round_half_up, total, trimmed
from meterbook.core.tax import TaxRate
from meterbook.integrations.payments.lines import LineTax, OutgoingLine
from meterbook.integrations.payments.processor import Failed
from meterbook.invoicing.documents.invoice import Invoice

# Stripe's exponents are not ISO's. ISK and UGX have none there, and two here.
_PLACES = {
    **dict.fromkeys("BIF CLP DJF GNF JPY KMF KRW MGA PYG RWF VND VUV XAF XOF XPF".split(), 0),  # noqa: SIM905
    **dict.fromkeys(["BHD", "JOD", "KWD", "OMR", "TND"], 3),
}
_LONGEST_TAX_NAME = 50
_REASONS = {
    "reverse_charge": "reverse_charge",
    "exempt": "customer_exempt",
    "outside_scope": "not_subject_to_tax",
}


def minor(amount: Decimal, code: str) -> int:
    units = amount.scaleb(_PLACES.get(code, 2), EXACT)
    if units != int(units):
        raise Failed(f"Stripe cannot take exactly {plain(amount)} {code}")
    return int(units)


def major(units: int, code: str) -> Decimal:
    return Decimal(units).scaleb(-_PLACES.get(code.upper(), 2), EXACT)


def check_total(invoice: Invoice) -> None:
    code = invoice.currency
    places = min(_PLACES.get(code, 2), 2)  # the third decimal must be 0
    if round_half_up(invoice.total, places) != invoice.total:
        step = plain(Decimal(1).scaleb(-places, EXACT))
        raise Failed(
            f"Stripe cannot charge exactly {plain(invoice.total)} {code}; put round_totals_to ="
            f' {{ {code} = "{step}" }} under [seller], and reissue {invoice.number}'
        )


def in_whole_units(invoice: Invoice, lines: Sequence[OutgoingLine]) -> list[OutgoingLine]:
    """For a currency with fewer decimals at Stripe. The last line keeps the total exact."""
    places = _PLACES.get(invoice.currency, 2)

    def whole(amount: Decimal) -> Decimal:
        return amount if (near := round_half_up(amount, places)) == amount else near

    fitted = [
        replace(
            line,
            amount=whole(line.amount),
            taxes=tuple(
                LineTax(its.rate, whole(its.taxable), whole(its.amount)) for its in line.taxes
            ),
        )
        for line in lines
    ]
    if lost := minus(_gross(lines), _gross(fitted)):
        fitted[-1] = replace(fitted[-1], amount=total([fitted[-1].amount, lost]))
    return fitted


def _gross(lines: Sequence[OutgoingLine]) -> Decimal:
    return total(amount for line in lines for amount in (line.amount, line.added_tax))


def rate_data(rate: TaxRate) -> dict[str, Any]:
    return {
        "display_name": (rate.description or "Tax")[:_LONGEST_TAX_NAME],
        "inclusive": rate.is_included,
        "percentage": plain(trimmed(round_half_up(rate.percent, 4))),
    }


def tax_amount(tax: LineTax, code: str) -> dict[str, Any]:
    return {
        "amount": minor(tax.amount, code),
        "taxable_amount": minor(tax.taxable, code),
        "tax_rate_data": rate_data(tax.rate),
        "taxability_reason": tax.rate.exemption and _REASONS[tax.rate.exemption],
    }
