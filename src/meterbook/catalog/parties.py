"""Reads who the seller is, and the keys that a customer has too."""

import re
from decimal import Decimal
from typing import Any

from meterbook.catalog import values
from meterbook.catalog.model import Seller
from meterbook.catalog.section import Section
from meterbook.core import tax_ids
from meterbook.core.errors import quoted
from meterbook.core.money import Currency


def read_party(section: Section) -> dict[str, Any]:
    return section.given(
        name=values.text,
        address=values.lines,
        country=_country,
        email=_email,
        locale=_locale,
        tax_id=values.text,
    )


def read_seller(section: Section) -> Seller:
    given = read_party(section)
    given |= section.given(footer=values.lines, iban=_iban, round_totals_to=_increments)
    if terms := section.get("payment_terms", _payment_terms):
        given["payment_terms"], given["days_to_pay"] = terms
    seller = Seller(**given)
    if problem := seller.tax_id and tax_ids.problem_with(
        seller.tax_id, seller.country, is_strict=bool(seller.country)
    ):
        section.complain("tax_id", problem)
    return seller


def _payment_terms(value: object) -> tuple[str, int]:
    text = values.text(value)
    if re.fullmatch(r"[0-9]{1,3}d?", text):
        text = f"Net {text.removesuffix('d')}"
    if days := re.search(
        r"(?i)\bnet[ -]?([0-9]{1,3})\b|\b([0-9]{1,3}) (?:days?|tagen?|jours?|d[ií]as?)\b", text
    ):
        return text, int(days[1] or days[2])
    if re.search(r"(?i)receipt|immediate", text):
        return text, 0
    raise ValueError(f'{quoted(text)} gives no due date; write "Net 30" or "Due on receipt"')


def _country(value: object) -> str:
    from babel.core import get_global  # slow to import

    code = values.name(value).upper()
    if code not in get_global("territory_currencies") or code in get_global("territory_aliases"):
        raise ValueError(f"{quoted(value)} is not an ISO 3166 country code, such as DE or GB")
    return code


def _locale(value: object) -> str:
    from babel import Locale, UnknownLocaleError  # slow to import

    try:
        return str(Locale.parse(values.name(value).replace("-", "_")))
    except (ValueError, UnknownLocaleError):
        raise ValueError(f"{quoted(value)} is not a locale, such as de or fr_CA") from None


def _email(value: object) -> str:
    if not re.fullmatch(r"[^@\s]+@[^@\s]+\.[^@\s]+", address := values.name(value)):
        raise ValueError(f"{quoted(address)} is not an email address")
    return address


def _iban(value: object) -> str:
    from stdnum import iban  # slow to import

    if not iban.is_valid(text := values.text(value), check_country=False):
        raise ValueError(f"{quoted(text)} is not an IBAN")
    return str(iban.compact(text))


def _increments(value: object) -> dict[str, Decimal]:
    if not isinstance(value, dict):
        raise ValueError('must be a table by currency, as in { KWD = "0.01" }')
    found = {}
    for code, written in value.items():
        currency, increment = Currency.of(code), values.positive(written)
        if currency.round(increment) != increment:
            raise ValueError(f"{written} is not a whole number of the minor units of {code}")
        found[currency.code] = increment
    return found
