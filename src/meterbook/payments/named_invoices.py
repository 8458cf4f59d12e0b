"""The invoices that each row of a statement names."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from msgspec import Struct
from sqlalchemy import Connection, func, select

from meterbook.core.display import some
from meterbook.core.errors import quoted
from meterbook.ingest.files.statement_rows import StatementRow
from meterbook.payments.remittance import Mention, RemittanceReader, Series
from meterbook.storage import rows
from meterbook.storage.schema import documents, receivables

_LONGEST_TEXT = 5_000


class Named(Struct, frozen=True):
    invoices: Sequence[str]  # by their first numbers, in the order that they are named
    doubtful: Sequence[str]  # others that it may mean
    problem: str | None
    label_names_one: bool


# By a prefix and a serial: the number, and the first number of the invoice that it counts with.
_Known = Mapping[tuple[str, int], tuple[str, str]]


def named_in(tx: Connection, statement_rows: Sequence[StatementRow], now: datetime) -> list[Named]:
    reader = RemittanceReader(list(_series(tx)))
    found = [_mentions(reader, row, (row.at or now).year) for row in statement_rows]
    known = _first_numbers(tx, (mention for mentions, _ in found for mention in mentions))
    return [_named(mentions, known, in_label) for mentions, in_label in found]


def _series(tx: Connection) -> Iterable[Series]:
    columns = documents.c
    lasts = select(columns.prefix, func.max(columns.serial)).group_by(columns.prefix)
    for prefix, last in tx.execute(lasts).all():
        query = select(columns.number, columns.kind).filter_by(prefix=prefix, serial=last)
        number, kind = tx.execute(query).one()
        yield Series(prefix, len(number) - len(prefix), last, kind == "invoice")


def _mentions(reader: RemittanceReader, row: StatementRow, year: int) -> tuple[list[Mention], bool]:
    if row.invoice:  # a person's word counts for more than the payer's
        found = reader.mentions(row.invoice[:_LONGEST_TEXT], year, only_numbers=True)
        is_clear = found and all(mention.is_sure for mention in found)
        return found if is_clear else [Mention(row.invoice, [])], False
    in_label = reader.mentions(row.label[:_LONGEST_TEXT], year)
    in_texts = (its for text in row.texts for its in reader.mentions(text[:_LONGEST_TEXT], year))
    return [*in_texts, *in_label], any(mention.is_sure for mention in in_label)


def _first_numbers(tx: Connection, mentions: Iterable[Mention]) -> _Known:
    serials = defaultdict[str, set[int]](set)
    for prefix, serial in (reading for mention in mentions for reading in mention.readings):
        serials[prefix].add(serial)
    query = select(documents.c.serial, documents.c.number, receivables.c.applies_to).join(
        receivables, receivables.c.number == documents.c.number
    )
    return {
        (prefix, serial): (number, first)
        for prefix, own in serials.items()
        for serial, number, first in rows.among(
            tx, query.where(documents.c.prefix == prefix), documents.c.serial, own
        )
    }


def _named(mentions: Sequence[Mention], known: _Known, in_label: bool) -> Named:
    sure, doubtful, problems = dict[str, None](), dict[str, None](), []
    for mention in mentions:
        could = [known[its] for its in mention.readings if its in known]
        exact = [pair for pair in could if pair[0].upper() == mention.written]
        numbers = list(dict.fromkeys(first for _, first in exact or could))
        if not mention.is_sure:
            doubtful |= dict.fromkeys(numbers)
            continue
        sure |= dict.fromkeys(numbers)
        if mention.problem:
            problems.append(mention.problem)
        elif mention.may_be_cut and not exact:
            problems.append(f"{quoted(mention.written)} may be a longer number that was cut short")
        elif not numbers:
            problems.append(f"there is no invoice {quoted(mention.written)}")
        elif len(numbers) > 1:
            problems.append(f"{quoted(mention.written)} could be any of {some(numbers)}")
    others = [number for number in doubtful if number not in sure]
    return Named(list(sure), others, next(iter(problems), None), in_label)
