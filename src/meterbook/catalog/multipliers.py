"""Multipliers: factors on the price of some usage, such as half for batch."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.catalog import values
from meterbook.catalog.section import Section
from meterbook.catalog.values import Filter
from meterbook.core.display import some
from meterbook.core.errors import did_you_mean, quoted

ANY_OTHER = "*"

# For each of some meters: its dimensions, with the values that each can have, where that is known.
DimensionsOf = Mapping[str, Mapping[str, Collection[str] | None]]


class Multiplier(Struct, frozen=True, omit_defaults=True):
    meters: tuple[str, ...]
    times: dict[str, Decimal]  # by the value of the dimension `by`
    where: Filter = {}
    by: str | None = None
    description: str | None = None

    def applies_to(self, meter: str, dimensions: Mapping[str, str | None]) -> bool:
        return meter in self.meters and matches(self.where, dimensions)

    def choice_for(self, dimensions: Mapping[str, str | None]) -> str | None:
        """A key of `times`. None for a value that it does not know, which then has no price."""
        value = dimensions.get(self.by or "") or ""
        return value if value in self.times else ANY_OTHER if ANY_OTHER in self.times else None

    def repeats(self, other: "Multiplier") -> bool:
        is_alike = (self.where, self.by) == (other.where, other.by)
        return is_alike and not set(self.meters).isdisjoint(other.meters)


def replacing(old: Iterable[Multiplier], new: Sequence[Multiplier]) -> tuple[Multiplier, ...]:
    """All of them, but where an old one is for the same usage as a new one, only the new."""
    kept = []
    for multiplier in old:
        taken = {name for other in new if other.repeats(multiplier) for name in other.meters}
        if left := tuple(name for name in multiplier.meters if name not in taken):
            kept.append(replace(multiplier, meters=left))
    return (*kept, *new)


def matches(where: Filter, dimensions: Mapping[str, str | None]) -> bool:
    return all(
        any(covers(pattern, dimensions.get(name) or "") for pattern in patterns)
        for name, patterns in where.items()
    )


def covers(pattern: str, value: str) -> bool:
    """A pattern that ends in a star is a prefix."""
    return value.startswith(pattern[:-1]) if pattern.endswith("*") else value == pattern


def read_multipliers(
    parent: Section, priced: DimensionsOf, prefixes: Collection[str]
) -> tuple[Multiplier, ...]:
    """`priced` are the meters that the plan or the rate card prices."""
    found: list[Multiplier] = []
    for section in parent.listed_tables("multipliers"):
        named = section.get("meter", values.some_of(priced, "priced meter"))
        given = section.given(where=values.prefix_filter, by=values.field, description=values.text)
        times = section.need("times", _by_value if "by" in section else _for_all)
        multiplier = Multiplier(named or tuple(priced), times or {}, **given)
        chosen = {meter: priced[meter] for meter in multiplier.meters}
        by = {multiplier.by: tuple(multiplier.times)} if multiplier.by else {}
        for problem in out_of_reach(multiplier.where | by, chosen):
            section.complain(None, problem)
        for problem in unmarked_prefixes(multiplier.where, prefixes):
            section.complain("where", problem)
        if any(map(multiplier.repeats, found)):
            section.complain(None, "an earlier multiplier is for the same usage")
        section.finish()
        found.append(multiplier)
    return tuple(found)


def out_of_reach(wanted: Filter, meters: DimensionsOf) -> Iterator[str]:
    """Usage that the filter cannot match would go on at the full price, with no word."""
    for meter, dimensions in meters.items():
        for name, patterns in wanted.items():
            if name not in dimensions:
                hint = did_you_mean(name, dimensions) or (
                    "; add it to the meter's dimensions, or leave that meter out"
                )
                yield f"{quoted(name)} is no dimension of {meter}{hint}"
            elif labels := dimensions[name]:
                for pattern in patterns:
                    if not any(covers(pattern, label) for label in labels):
                        listed = some([*map(quoted, labels)])
                        yield f"the {name} of {meter} is never {quoted(pattern)}, only {listed}"


def unmarked_prefixes(where: Filter, prefixes: Collection[str]) -> list[str]:
    return [
        f"the rate card matches {name} by prefix; write {quoted(pattern + '*')}"
        for name in prefixes
        for pattern in where.get(name, ())
        if not pattern.endswith("*")
    ]


def _for_all(value: object) -> dict[str, Decimal]:
    if isinstance(value, Mapping):
        raise ValueError("a table of factors needs `by`, the dimension whose values it lists")
    return {ANY_OTHER: values.amount(value)}


def _by_value(value: object) -> dict[str, Decimal]:
    if not (value and isinstance(value, Mapping)):
        raise ValueError('with `by`, it must be a table, as in { batch = "0.5", standard = 1 }')
    return {values.label(key): values.amount(factor) for key, factor in value.items()}
