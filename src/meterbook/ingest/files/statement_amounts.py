"""Takes apart an amount as a bank writes it: -$1,200.00, (5.00), 12,50 € or 12,50 S."""

import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

from msgspec import Struct

from meterbook.core import names
from meterbook.core.money import Currency

# The codes that a sign may stand for.
Currencies = frozenset[str]

_SIGNS = {
    "€ euro euros": "EUR",
    "$": "USD CAD AUD NZD SGD HKD TWD MXN ARS CLP COP UYU",
    "us$ $us": "USD",
    "c$ ca$ $ca": "CAD",
    "a$ au$": "AUD",
    "nz$": "NZD",
    "s$": "SGD",
    "hk$": "HKD",
    "mx$": "MXN",
    "r$": "BRL",
    "£": "GBP",
    "¥": "JPY CNY",
    "₹ rs": "INR",
    "₩": "KRW",
    "fr sfr": "CHF",
    "kr": "SEK NOK DKK ISK",
    "zł": "PLN",
    "kč": "CZK",
}
_CODES = {
    sign: frozenset(codes.split()) for signs, codes in _SIGNS.items() for sign in signs.split()
}
_IN = "+ c cr crdt credit crédit in incoming deposit h haben gutschrift eingang haber abono ingreso"
_OUT = (
    "- d dr db dbit debit débit out outgoing withdrawal s soll belastung ausgang debe cargo gasto"
)
_IS_OUT = dict.fromkeys(_IN.split(), False) | dict.fromkeys(_OUT.split(), True)
_PARTS = re.compile(r"([^0-9]*?)([.,]?[0-9](?:[0-9.,'\u2019\s]*[0-9])?)([^0-9]*)").fullmatch
_MARKS = re.compile(r"[-+()]|[^-+()\s]+").findall
_DASHES = str.maketrans("\u2212\u2013\u2014", "---")
_LONGEST = 60


class Written(Struct, frozen=True):
    number: str | Decimal  # with no sign; text still has its decimal mark and its thousands
    is_out: bool | None = None  # None if the cell does not say
    currencies: Currencies | None = None


@lru_cache(1_000)
def currencies_of(text: str) -> Currencies | None:
    if found := _CODES.get(sign := names.folded(text).strip(" .")):
        return found
    with suppress(ValueError):
        return frozenset([Currency.of(sign).code])
    return None


def means_out(word: object) -> bool | None:
    """Whether a word such as DR or Haben means that money went out; None for any other word."""
    return _IS_OUT.get(names.folded(str(word)).translate(_DASHES).strip(" ."))


def digits_of(cell: object) -> str | Decimal:
    """An amount without its signs; blank if it is no amount."""
    return written.number if (written := taken_apart(cell)) else ""


def taken_apart(cell: object) -> Written | None:
    """None if it is no amount."""
    if isinstance(cell, int | Decimal) and not isinstance(cell, bool):
        return Written(Decimal(cell).copy_abs(), cell < 0 or None)
    text = str(cell).translate(_DASHES).removeprefix("'")
    if len(text) > _LONGEST or not (parts := _PARTS(text)):
        return None
    before, after = _MARKS(parts[1]), _MARKS(parts[3])
    ways, units = list[bool](), list[Currencies]()
    if "(" in before and ")" in after:
        before.remove("(")
        after.remove(")")
        ways.append(True)
    for mark in (*before, *after):
        if unit := currencies_of(mark):
            units.append(unit)
        elif (way := means_out(mark)) is not None:
            ways.append(way)
        else:
            return None
    currencies = frozenset.intersection(*units) if units else None
    if len(set(ways)) > 1 or (units and not currencies):
        return None
    return Written(parts[2], ways[0] if ways else None, currencies)
