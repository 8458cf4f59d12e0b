"""The rows of rate cards, in the database. Each set of rows is stored once, by its checksum."""

from collections.abc import Iterable
from functools import lru_cache

from sqlalchemy import Connection, select

from meterbook.catalog.rate_cards.card import RateCard
from meterbook.catalog.rate_cards.table import RateTable
from meterbook.core import codec
from meterbook.storage import checked, rows
from meterbook.storage.schema import rate_cards

_MOST_REMEMBERED = 16


def save(tx: Connection, cards: Iterable[RateCard]) -> None:
    bodies = {card.checksum: card.table.body for card in cards}
    rows.put(tx, rate_cards, [{"checksum": key, "body": body} for key, body in bodies.items()])


def attach(tx: Connection, cards: Iterable[RateCard]) -> None:
    """Give stored cards their rows."""
    for card in cards:
        if not (known := _remembered(card.checksum)):
            query = select(rate_cards.c.body).where(rate_cards.c.checksum == card.checksum)
            if codec.checksum(body := tx.scalar(query)) != card.checksum:
                raise checked.damage(f"the rate card {card.name}")
            known.append(RateTable(str(body)))
        card.attach(known[0])


@lru_cache(maxsize=_MOST_REMEMBERED)
def _remembered(checksum: str) -> list[RateTable]:
    """A place for the table of that checksum, which is the same in any books."""
    return []


def sound_checksums(tx: Connection) -> set[str]:
    found = tx.execute(select(rate_cards).execution_options(yield_per=1))
    return {row.checksum for row in found if codec.checksum(row.body) == row.checksum}
