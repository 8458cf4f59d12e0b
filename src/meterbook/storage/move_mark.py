"""What closes books to writers while they move, so that at most one copy of them is ever open."""

from typing import Literal

from msgspec import Struct
from sqlalchemy import Connection, select, update

from meterbook.core import codec
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import head

_READ = Prepared(select(head.c.move))


class MoveMark(Struct, frozen=True):
    id: str  # the same at both ends of one move
    state: Literal["leaving", "left", "arriving"]
    other: str  # where the other end is, with no password

    def is_like(self, found: "MoveMark | None") -> bool:
        return found is not None and (found.id, found.state) == (self.id, self.state)

    def in_words(self, name: str) -> str:
        if self.state == "left":
            return f"the books at {name} have moved to {self.other}; use those"
        if self.state == "arriving":
            return (
                f"{name} holds an unfinished copy of the books at {self.other}. Run `meterbook"
                " move` on those again; or, if that move was cancelled, delete this copy"
            )
        return (
            f"the books at {name} are being moved to {self.other}. If that move has stopped, run"
            " it again, or end it with `meterbook move --cancel`"
        )


def read(tx: Connection) -> MoveMark | None:
    stored = _READ.scalar(tx)
    return codec.decode(stored, MoveMark) if stored else None


def write(tx: Connection, mark: MoveMark | None) -> None:
    tx.execute(update(head).values(move=mark and codec.encode(mark)))
