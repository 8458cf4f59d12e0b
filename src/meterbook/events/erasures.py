"""What the books remember of an erasure: whose it was, and the stand-ins, but never a value."""

import hmac
import re
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, update

from meterbook.catalog.model import LONGEST_TEXT
from meterbook.core import codec, names
from meterbook.storage import checked
from meterbook.storage.schema import erasures, head

ERASED = "(erased)"
_is_stand_in = re.compile(r"erased-[0-9a-f]{20}\.*").fullmatch


class Erasure(Struct, frozen=True):
    key: bytes  # of the keyed hash. All of the books' erasures have the same one.
    names: tuple[str, ...]  # the customer's id, and their external ids
    payers: tuple[str, ...]  # whose documents may have billed their events
    is_whole: bool  # whether it is of all their events
    stand_ins: dict[str, set[str]]  # by field

    def stand_in(self, value: str) -> str:
        if _is_stand_in(value):
            return value
        digest = hmac.digest(self.key, value.encode(errors="surrogatepass"), "sha256")
        # A value that is too long for a meter must stay so, or its event would come to be billed.
        too_long = len(value) > LONGEST_TEXT
        return f"erased-{digest.hex()[:20]}".ljust((LONGEST_TEXT + 1) * too_long, ".")

    def stand_in_for(self, field: str, value: str) -> str | None:
        """None if the value has not been erased from that field."""
        if (erased := self.stand_ins.get(field)) and (stand_in := self.stand_in(value)) in erased:
            return stand_in
        return None


def as_text(value: Any) -> str:
    """A field's value, as meters compare it."""
    if isinstance(value, str | int | Decimal):
        return names.comparable(value)
    return "" if value is None else codec.encode(value)


def load(tx: Connection) -> list[Erasure]:
    return checked.load(tx, erasures, Erasure)


def save(tx: Connection, erasure: Erasure, seq: int) -> None:
    checked.put(tx, erasures, [{"seq": seq, "body": codec.encode_sorted(erasure).decode()}])
    tx.execute(update(head), {"trimming": seq})


def merged(among: Iterable[Erasure], by: str) -> dict[str, Erasure]:
    """For each of their `names`, or of their `payers`: all the erasures as one."""
    grouped = defaultdict(list)
    for erasure in among:
        for name in getattr(erasure, by):
            grouped[name].append(erasure)
    return {name: _as_one(its) for name, its in grouped.items()}


def _as_one(several: list[Erasure]) -> Erasure:
    first, stand_ins = several[0], defaultdict[str, set[str]](set)
    for erasure in several:
        for field, its in erasure.stand_ins.items():
            stand_ins[field] |= its
    is_whole = any(erasure.is_whole for erasure in several)
    return Erasure(first.key, first.names, first.payers, is_whole, dict(stand_ins))
