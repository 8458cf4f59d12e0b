"""A part of the log to read."""

from collections.abc import Collection, Mapping

from msgspec import Struct

ALWAYS = (0, 1 << 62)


class Scope(Struct, frozen=True):
    """Which events a reader wants. It may be given more, but never one outside the seqs."""

    # For each customer, event times from the first up to the second. None is everyone.
    times: Mapping[str, tuple[int, int]] | None = None
    types: Collection[str] | None = None
    after: int = 0
    through: int = ALWAYS[1]
