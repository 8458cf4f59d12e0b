"""The lines of two bills side by side."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.core.decimals import total, trimmed
from meterbook.ingest.files.columns import folded
from meterbook.rating.lines import Line, LineRef
from meterbook.shadowing.their_invoices import TheirLine


class LinePair(Struct, frozen=True):
    line: str  # a meter, a kind of line, or their own words
    our_quantity: Decimal | None
    their_quantity: Decimal | None
    ours: Decimal | None
    theirs: Decimal | None

    @property
    def differs(self) -> bool:
        return None not in (self.ours, self.theirs) and self.ours != self.theirs


def side_by_side(ours: Iterable[Line], tax: Decimal, theirs: Iterable[TheirLine]) -> list[LinePair]:
    """Ours by meter or by kind, each with those of theirs that name it."""
    own, named = defaultdict(list), defaultdict(list)
    for line in ours:
        own[line.meter or line.kind].append(line)
    if tax:
        own["tax"].append(Line(kind="tax", description="VAT", amount=tax, ref=LineRef("tax").text))
    words = {folded(line.item): name for name, lines in own.items() for line in lines}
    words |= {folded(name): name for name in own}
    for other in theirs:
        label = folded(other.label)
        inside = max((its for its in words if its in label), key=len, default=None)
        named[words[inside] if inside else other.label].append(other)
    for name in [*own]:
        if by_price := _by_price(own[name], named[name]):
            for item, sides in by_price.items():
                own[item], named[item] = sides
            del own[name], named[name]
    return [
        LinePair(
            name,
            _quantity([line.quantity for line in own[name] if line.meter]),
            _quantity([line.quantity for line in named[name]]),
            _sum([line.amount for line in own[name]]),
            _sum([line.amount for line in named[name]]),
        )
        for name in [*own | named]
    ]


def _by_price(
    ours: Sequence[Line], theirs: Sequence[TheirLine]
) -> dict[str, tuple[list[Line], list[TheirLine]]]:
    """One meter's lines by their prices, if each of theirs names the values that one is for."""
    found, values = defaultdict[str, Any](lambda: ([], [])), dict[str, set[str]]()
    for line in ours:
        found[line.item][0].append(line)
        rows = [{folded(its or "") for its in use.dimensions.values()} for use in line.breakdown]
        values[line.item] = set.intersection(*rows) if rows else set()
    for other in theirs:
        label = folded(other.label)
        fitting = [item for item, its in values.items() if its and all(v in label for v in its)]
        if not fitting:
            return {}
        found[max(fitting, key=lambda item: sum(map(len, values[item])))][1].append(other)
    return dict(found) if theirs and len(found) > 1 and not found.keys() & {ours[0].meter} else {}


def _sum(numbers: Sequence[Decimal | None]) -> Decimal | None:
    known = [number for number in numbers if number is not None]
    return total(known) if known else None


def _quantity(numbers: Sequence[Decimal | None]) -> Decimal | None:
    return None if (found := _sum(numbers)) is None else trimmed(found)
