"""A rate card's rows, from cells and back."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import time
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.catalog import values
from meterbook.catalog.model import Meter
from meterbook.catalog.multipliers import DimensionsOf, out_of_reach
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.catalog.rate_cards.table import Row, in_order
from meterbook.catalog.section import Section
from meterbook.core import decimals
from meterbook.core.errors import did_you_mean, quoted
from meterbook.core.instants import in_zone

FROM, DESCRIPTION = "from", "description"
UNPRICED = "unpriced"
_MOST_MISTAKES = 20

_Records = Sequence[tuple[str, Mapping[str, Any]]]


class Columns(Struct, frozen=True):
    dimensions: tuple[str, ...]
    meters: DimensionsOf

    @classmethod
    def of(cls, section: Section, records: _Records, meters: Mapping[str, Meter]) -> "Columns":
        """In the catalog's order, so that the order of a file's columns and rows means nothing."""
        used = {column for _, cells in records for column in cells}
        priced = {name: meter.labels for name, meter in meters.items() if name in used}
        known = dict.fromkeys(name for dimensions in priced.values() for name in dimensions)
        for name in priced:
            if name in known or name in (FROM, DESCRIPTION):
                section.complain(None, f"the column {name} could mean two things; rename the meter")
            elif not meters[name].billable:
                section.complain(None, f"{name} has billable = false, so it takes no price")
        for name in sorted(used - {*priced, *known, FROM, DESCRIPTION}):
            hint = did_you_mean(name, [*meters, *known, FROM]) or (
                "; add it to a meter's dimensions, or list it in `ignore` if it is a note in a file"
            )
            section.complain(None, f"the column {quoted(name)} is no meter and no dimension{hint}")
        dimensions = (name for name in known if name in used and name not in (FROM, DESCRIPTION))
        return cls(tuple(dimensions), {**priced})


def read_rows(
    section: Section,
    records: _Records,
    columns: Columns,
    prefixes: Collection[str],
    markup: Decimal,
) -> list[Row]:
    rows, problems, seen = [], list[str](), dict[tuple[object, ...], str]()
    for where, cells in records if columns.meters else ():
        try:
            rows.append(row := _row(cells, columns, prefixes, markup))
            start = row.start and in_zone(row.start)
            for meter in row.prices:
                if (first := seen.setdefault((row.pattern, start, meter), where)) != where:
                    raise ValueError(f"it prices the same {meter} from the same time as {first}")
        except ValueError as error:
            problems.append(f"{where}: {error}")
    section.problems += problems[:_MOST_MISTAKES]
    if (more := len(problems) - _MOST_MISTAKES) > 0:
        section.complain(None, f"{more:,} more rows have mistakes")
    return in_order(rows)


def _row(
    cells: Mapping[str, Any], columns: Columns, prefixes: Collection[str], markup: Decimal
) -> Row:
    def cell(column: str, read: Any) -> Any:
        try:
            return read(cells[column]) if cells.get(column, "") != "" else None
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None

    pattern = {name: cell(name, values.pattern) or "" for name in columns.dimensions}
    pattern |= {name: f"{pattern[name].rstrip('*')}*" for name in prefixes if pattern.get(name)}
    prices = {
        meter: cell(meter, lambda value: _price(value, markup))
        for meter in columns.meters
        if cells.get(meter, "") != ""
    }
    if not prices:
        raise ValueError(f'has no price; write 0 for what is free, or "{UNPRICED}"')
    fixed = [value if value != "*" else "" for value in pattern.values()]
    where = {name: (value,) for name, value in zip(pattern, fixed, strict=True) if value}
    for problem in out_of_reach({**where}, {meter: columns.meters[meter] for meter in prices}):
        raise ValueError(problem)
    return Row(tuple(fixed), cell(FROM, values.when), prices, cell(DESCRIPTION, values.text))


def _price(value: object, markup: Decimal) -> Decimal | None:
    if str(value).strip().lower() == UNPRICED:
        return None
    if re.search(r"[$€£¥₹]|\b[A-Z]{3}\b", str(value)):
        raise ValueError(f"{quoted(value)} is no number in the card's currency")
    price = values.amount(value)
    factor = decimals.total([markup.scaleb(-2, decimals.EXACT)], Decimal(1))
    return Decimal(decimals.plain(decimals.EXACT.multiply(price, factor).normalize(decimals.EXACT)))


def written(card: RateCard) -> list[dict[str, Any]]:
    """The rows as a catalog would list them."""

    def cells(row: Row) -> dict[str, Any]:
        start = row.start
        found = {
            **dict(zip(card.dimensions, row.pattern, strict=True)),
            FROM: start.date() if start and not start.tzinfo and start.time() == time() else start,
            **{
                meter: UNPRICED if price is None else decimals.plain(price)
                for meter, price in row.prices.items()
            },
            DESCRIPTION: row.description,
        }
        return {column: cell for column, cell in found.items() if cell}

    return list(map(cells, card.table.rows))
