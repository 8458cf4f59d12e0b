"""Series of numbers. They have no gaps, but for numbers that were lost with a restore."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, func, select

from meterbook.catalog.model import Numbering, Series
from meterbook.core import codec
from meterbook.events.store.chain import Log
from meterbook.storage.schema import decisions, documents

_RESERVE = "numbering.reserve"


class Reserved(Struct, frozen=True):
    prefix: str
    first: int
    last: int


def reserved(tx: Connection, prefix: str | None = None) -> list[Reserved]:
    details = tx.scalars(select(decisions.c.detail).where(decisions.c.kind == _RESERVE))
    found = (codec.decode(detail, Reserved) for detail in details)
    return [reservation for reservation in found if prefix in (None, reservation.prefix)]


def last_serial(tx: Connection, series: Series) -> int:
    last = select(func.max(documents.c.serial)).where(documents.c.prefix == series.prefix)
    taken = (reservation.last for reservation in reserved(tx, series.prefix))
    return max([int(tx.scalar(last) or series.first - 1), *taken])


def last_serials(tx: Connection) -> dict[str, int]:
    """By prefix: the highest that has been issued or reserved, in any series there has been."""
    issued = select(documents.c.prefix, func.max(documents.c.serial)).group_by(documents.c.prefix)
    used = [
        *map(tuple, tx.execute(issued)),
        *((reservation.prefix, reservation.last) for reservation in reserved(tx)),
    ]
    return dict(sorted(used))


def reserve(
    log: Log, tx: Connection, numbering: Numbering, used: Iterable[tuple[str, int]]
) -> None:
    """See that no number up to these is given out. Each is a prefix and a serial."""
    known = {series.prefix: series for series in asdict(numbering).values()}
    for prefix, last in dict(sorted(used)).items():
        if last > (before := last_serial(tx, known.get(prefix, Series(prefix)))):
            summary = f"reserved {prefix}{before + 1} to {prefix}{last}"
            log.decide(tx, _RESERVE, summary, **asdict(Reserved(prefix, before + 1, last)))


def _serial(series: Series, number: str) -> int:
    found = re.fullmatch(f"{re.escape(series.prefix)}([0-9]{{1,18}})", number)
    return int(found[1]) if found else 0


def gaps(tx: Connection) -> Iterator[tuple[str, int]]:
    """Each prefix that has numbers missing, with how many."""
    serial = documents.c.serial
    series = select(
        documents.c.prefix, func.min(serial), func.max(serial), func.count(serial.distinct())
    )
    for prefix, first, last, count in tx.execute(series.group_by(documents.c.prefix)).all():
        inside = (
            reservation
            for reservation in reserved(tx, prefix)
            if first < reservation.first and reservation.last < last
        )
        if (
            missing := last
            - first
            + 1
            - count
            - sum(reservation.last - reservation.first + 1 for reservation in inside)
        ):
            yield prefix, missing


def spelled(series: Series, serial: int) -> str:
    return f"{series.prefix}{serial:0{series.digits}}"


def _spelled_by_another(tx: Connection, series: Series) -> Iterator[str]:
    """The numbers of other series that this one has yet to reach."""
    last, columns = last_serial(tx, series), documents.c
    others = select(columns.number).where(
        columns.prefix != series.prefix, columns.number.startswith(series.prefix, autoescape=True)
    )
    for number in tx.scalars(others.order_by(columns.id)).all():
        if (serial := _serial(series, number)) > last and spelled(series, serial) == number:
            yield number


def problems(tx: Connection, numbering: Numbering) -> Iterator[str]:
    for key, series in asdict(numbering).items():
        if taken := next(_spelled_by_another(tx, series), None):
            yield (
                f"numbering.{key}: this series would come to the number {taken}, which a document"
                " already has; give it another prefix, or other digits"
            )
        in_series = select(documents.c.serial, documents.c.kind).where(
            documents.c.prefix == series.prefix
        )
        if begun := tx.execute(in_series.order_by(documents.c.serial).limit(1)).first():
            # Where its first numbers were lost with a restore, it may have begun at any of them.
            lost = [
                reservation
                for reservation in reserved(tx, series.prefix)
                if reservation.first < begun.serial
            ]
            first = min([begun.serial, *(reservation.first for reservation in lost)])
            if begun.kind != key:
                yield (
                    f"numbering.{key}.prefix: {series.prefix} already numbers the other kind of"
                    " document"
                )
            elif not first <= series.first <= begun.serial:
                yield (
                    f"numbering.{key}.first: the series {series.prefix} began at {first}, and may"
                    " have no gaps; to start at another number, give it a new prefix"
                )
