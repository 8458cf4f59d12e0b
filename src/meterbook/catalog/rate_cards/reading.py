"""Reads `[rate_cards.*]`, whose rows are in the catalog or in a file beside it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

from msgspec import Struct

from meterbook.catalog import values
from meterbook.catalog.model import Meter
from meterbook.catalog.multipliers import Multiplier, read_multipliers
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.catalog.rate_cards.rows import Columns, read_rows
from meterbook.catalog.rate_cards.table import RateTable
from meterbook.catalog.section import Section
from meterbook.core import codec, names
from meterbook.core.errors import InvalidFile, did_you_mean, quoted
from meterbook.core.formula import Operation
from meterbook.core.money import Currency

MOST_ROWS = 250_000
_MOST_TIES_SHOWN = 5
_FILE_OPTIONS = ("encoding", "decimal", "date_order", "sheet")
_OF_ROWS = ("rows", "file", "ignore", "markup", *_FILE_OPTIONS)


class CardFile(Struct, frozen=True):
    """A rate card's file, as the catalog names it, and how to read its columns."""

    name: str
    meters: Collection[str]
    others: Collection[str]
    currency: str
    options: Mapping[str, str]


# Where each row is, in words, and its cells by column.
Records = Iterable[tuple[str, Mapping[str, Any]]]
FileReader = Callable[[CardFile], Records]


class ReadCard(Struct, frozen=True):
    card: RateCard
    currency: Currency | None
    multipliers: tuple[Multiplier, ...]  # they become those of each plan that uses the card


def no_files(file: CardFile) -> Records:
    raise InvalidFile("a catalog that is sent as text has no files beside it; give `rows` instead")


def read_card(
    name: str, section: Section, meters: Mapping[str, Meter], read_file: FileReader
) -> ReadCard:
    currency = section.need("currency", lambda value: Currency.of(values.text(value)))
    prefixes, mistakes = section.get("prefixes", values.fields) or (), len(section.problems)
    records = _records(section, meters, currency, read_file)
    columns = Columns.of(section, records, meters)
    markup = section.get("markup", values.percent) or Decimal()
    rows = read_rows(section, records, columns, prefixes, markup)
    if not rows and len(section.problems) == mistakes:
        section.complain(
            None, "has no price; give it `rows` or a `file`, with a column for a meter"
        )
    for prefix in prefixes if rows else ():
        if prefix not in columns.dimensions:
            hint = did_you_mean(prefix, columns.dimensions)
            section.complain("prefixes", f"there is no column {quoted(prefix)}{hint}")
    multipliers = read_multipliers(section, columns.meters, prefixes)
    table = RateTable(codec.encode(rows))
    card = RateCard(
        name,
        codec.checksum(table.body),
        columns.dimensions,
        section.get("per", _per(columns.meters)) or dict.fromkeys(columns.meters, Decimal(1)),
        prefixes,
    ).attach(table)
    if len(section.problems) == mistakes:
        for problem in (*_out_of_reach(card, meters), *islice(_ties(card), _MOST_TIES_SHOWN)):
            section.complain(None, problem)
    section.finish()
    return ReadCard(card, currency, multipliers)


def without_rows(cards: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The cards' tables without the keys that their stored rows stand for."""
    return {
        names.clean(name): {key: value for key, value in table.items() if key not in _OF_ROWS}
        for name, table in cards.items()
    }


def _records(
    section: Section, meters: Mapping[str, Meter], currency: Currency | None, read_file: FileReader
) -> list[tuple[str, Mapping[str, Any]]]:
    if not (name := section.get("file", values.text)):
        listed = enumerate(section.get("rows", _tables) or [])
        return [(f"{section.path}.rows[{place}]", cells) for place, cells in listed]
    section.forbid(["rows"], "give rows or a file, not both")
    ignored = section.get("ignore", values.names_listed) or ()
    dimensions = {dimension for meter in meters.values() for dimension in meter.dimensions}
    options = section.given(**dict.fromkeys(_FILE_OPTIONS, values.text))
    code = currency.code if currency else ""
    file = CardFile(name, meters.keys(), {*dimensions, *ignored}, code, options)
    try:
        records = list(read_file(file))
    except InvalidFile as error:
        section.complain("file", str(error))
        return []
    if len(records) > MOST_ROWS:
        section.complain("file", f"a rate card has at most {MOST_ROWS:,} rows")
        return []
    return [
        (where, {column: cell for column, cell in cells.items() if column not in ignored})
        for where, cells in records
    ]


def _tables(value: object) -> list[Mapping[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(item, Mapping) for item in value)):
        raise ValueError('must be a list of tables, as in [{ model = "large", input = "3.00" }]')
    if len(value) > MOST_ROWS:
        raise ValueError(f"a rate card has at most {MOST_ROWS:,} rows")
    return [dict(values.by_field(item)) for item in value]


def _per(meters: Collection[str]) -> Callable[[object], dict[str, Decimal]]:
    def read(value: object) -> dict[str, Decimal]:
        if not isinstance(value, Mapping):
            return dict.fromkeys(meters, values.positive(value))
        if meters and value.keys() != set(meters):
            raise ValueError(f"must be one number, or one for each of {', '.join(meters)}")
        return {meter: values.positive(value[meter]) for meter in meters}

    return read


def _out_of_reach(card: RateCard, meters: Mapping[str, Meter]) -> Iterator[str]:
    """Prefixes that are longer than what a meter keeps of the field."""
    for place, name in enumerate(card.dimensions):
        for meter in card.per:
            tree = meters[meter].derivations.get(name)
            if isinstance(tree, Operation) and tree.name == "left":
                longest = max((row.pattern[place].rstrip("*") for row in card.table.rows), key=len)
                if len(longest) > int(str(tree.operands[1])):
                    yield f"no usage can match {quoted(longest)}: {meter} keeps less of {name}"


def _ties(card: RateCard) -> Iterator[str]:
    for meter in card.per:
        for first, second, settling in card.table.ties(meter):
            both = (_words(card, pattern) for pattern in (first.pattern, second.pattern))
            yield (
                f"the rows for {' and for '.join(both)} both price {meter}, and neither is more"
                f" specific. Add a row for {_words(card, settling)}, from when both have begun"
            )


def _words(card: RateCard, pattern: Sequence[str]) -> str:
    named = zip(card.dimensions, pattern, strict=True)
    return "(" + ", ".join(f"{name} = {value}" for name, value in named if value) + ")"
