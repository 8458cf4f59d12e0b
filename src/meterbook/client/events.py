"""An event as the SDK writes it."""

import json
from collections.abc import Mapping
from datetime import date, datetime
from decimal import Decimal
from hashlib import blake2b, sha256
from uuid import UUID

from meterbook.core.errors import Refused
from meterbook.core.names import NO_ID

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
    """A UUIDv7, so that ids are in the order of time, with a hash where that has random bits.

    Every SDK derives it alike; see sdks/vectors.json.
    """
    # Text that is not Unicode is refused later, when the event is encoded.
    spelled = (str(part).encode(errors="replace") for part in (micros, *parts))
    return _uuid7(
        micros, sha256(b"".join(b"%d:%b" % (len(part), part) for part in spelled)).digest()
    )


def id_of_request(micros: int, customer: str, type: str, request_id: str) -> str:
    if str(request_id).strip().lower() not in {"", *NO_ID}:
        return derived_id(micros, customer, type, request_id)
    # The server drops such a request_id, so only the id can tell a repeat of an event that an
    # earlier release sent. It must stay as that release derived it.
    earlier = repr((micros, customer, type, request_id)).encode()
    return _uuid7(micros, blake2b(earlier, digest_size=10).digest())


def _uuid7(micros: int, digest: bytes) -> str:
    bits = micros // 1_000 % (1 << 48) << 80 | int.from_bytes(digest[:10])
    return str(UUID(int=bits & ~(0xF << 76 | 0x3 << 62) | 0x7 << 76 | 0x2 << 62))
