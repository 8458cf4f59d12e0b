"""A part of the log to read."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

ALWAYS = (0, 1 << 62)


class Scope(Struct, frozen=True):
    """Which events a reader wants. It may be given more, but never one outside the seqs."""

    # For each customer, event times from the first up to the second. None is everyone.
    times: Mapping[str, tuple[int, int]] | None = None
    types: Collection[str] | None = None
    after: int = 0
    through: int = ALWAYS[1]
    during: tuple[int, int] = ALWAYS  # in place of `times`, where it is everyone

    @classmethod
    def covering(cls, times: Iterable[tuple[str, int, int]], types: Collection[str]) -> "Scope":
        """For each customer, from their first start to their last end."""
        hull: dict[str, tuple[int, int]] = {}
        for customer, start, end in times:
            first, last = hull.get(customer, (start, end))
            hull[customer] = min(first, start), max(last, end)
        return cls(hull, types)
