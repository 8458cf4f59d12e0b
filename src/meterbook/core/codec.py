"""JSON as Meterbook stores and prints it: numbers with a fraction are strings."""

from decimal import Decimal
from functools import cache
from hashlib import sha256
from typing import Any, TypeVar

import msgspec

from meterbook.core.decimals import plain
from meterbook.core.errors import Damaged

T = TypeVar("T")

_encoder = msgspec.json.Encoder(decimal_format=plain)

# Keys are sorted, so equal values give equal bytes.
_sorting = msgspec.json.Encoder(decimal_format=plain, order="deterministic")
encode_sorted, encode_sorted_lines = _sorting.encode, _sorting.encode_lines
# For JSON from outside: a fraction becomes a Decimal, never a float.
decode_exact = msgspec.json.Decoder(float_hook=Decimal).decode


def encode(value: object) -> str:
    return _encoder.encode(value).decode()


def decode(stored: str | bytes, kind: type[T]) -> T:
    try:
        value: T = _decoder(kind).decode(stored)  # type: ignore[arg-type]
    except msgspec.DecodeError as error:
        raise Damaged(f"a stored {kind.__name__} cannot be read: {error}") from error
    return value


@cache
def _decoder(kind: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def checksum(*parts: object) -> str:
    return sha256(encode_sorted(parts)).hexdigest()
