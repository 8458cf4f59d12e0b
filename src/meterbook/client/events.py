"""An event as the SDK writes it."""

import json
from collections.abc import Mapping
from datetime import date, datetime
from decimal import Decimal
from hashlib import blake2b
from uuid import UUID

from meterbook.core.errors import Refused

_LARGEST, _DEEPEST = 1 << 20, 32


def encoded(value: Mapping[str, object]) -> bytes:
    """JSON in which no number is changed: NaN is an error, never a null."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, default=_as_text).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise Refused(f"the event cannot be written as JSON: {error}") from error
    if len(text) > _LARGEST:
        raise Refused(f"the event is larger than {_LARGEST >> 20} MiB")
    if text.count(b"{") + text.count(b"[") > _DEEPEST and _is_too_deep(json.loads(text)):
        raise Refused(f"the event's data nests more than {_DEEPEST} deep")
    return text


def _is_too_deep(value: object, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth > _DEEPEST or any(_is_too_deep(item, depth + 1) for item in inner)


def _as_text(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime | date):
        return value.isoformat()
    if isinstance(value, UUID) or (isinstance(value, Decimal) and value.is_finite()):
        return str(value)
    raise TypeError(f"{value!r:.60} is neither text nor a finite number")


def derived_id(micros: int, *parts: object) -> str:
    """A UUIDv7, so that ids are in the order of time, with a hash where that has random bits."""
    digest = blake2b(repr((micros, *parts)).encode(), digest_size=10).digest()
    bits = micros // 1_000 % (1 << 48) << 80 | int.from_bytes(digest)
    return str(UUID(int=bits & ~(0xF << 76 | 0x3 << 62) | 0x7 << 76 | 0x2 << 62))
