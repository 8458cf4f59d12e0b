"""The numbers of binary formats, as exact decimals."""

import math
from decimal import Decimal

import pyarrow as pa

from meterbook.core.decimals import EXACT

_LARGEST_SCALE = 1_000


def of_double(value: float) -> Decimal | int | str:
    """The shortest decimal that gives this float is what its writer meant."""
    return _shortest(value, repr(value))


def of_single(value: float) -> Decimal | int | str:
    """As a double, the 32-bit float 0.1 would be 0.10000000149011612."""
    return _shortest(value, pa.scalar(value, pa.float32()).cast(pa.string()).as_py())


def _shortest(value: float, text: str) -> Decimal | int | str:
    if not math.isfinite(value):
        return text  # which no meter can read, so that it blocks the close
    number = Decimal(text)
    return int(number) if value.is_integer() and abs(value) < 2**53 else number


def of_unscaled(unscaled: bytes, scale: int) -> Decimal | int:
    """From a big-endian two's complement, as Avro and Confluent's Protobuf type both have it."""
    if abs(scale) > _LARGEST_SCALE:
        raise ValueError(f"a decimal has the scale {scale}")
    whole = int.from_bytes(unscaled, signed=True)
    return Decimal(whole).scaleb(-scale, EXACT) if scale else whole
