"""What a destination remembers: whose it is, how far it has come, and what each file holds."""

from msgspec import Struct
from sqlalchemy import Connection, func, select

from meterbook.core import codec
from meterbook.core.errors import Refused
from meterbook.events.store import chain
from meterbook.storage import rows
from meterbook.storage.schema import batches, decisions, documents, entries

NAME, FORMAT = "_manifest.json", 1


class Mark(Struct, frozen=True):
    """A moment in the life of some books. Those three sequences only ever grow."""

    origin: str = ""  # the checksum of the log's first entry
    cut: int = 0
    documents: int = 0
    entries: int = 0
    checksum: str = ""  # of the last of each

    @classmethod
    def of(cls, tx: Connection) -> "Mark":
        last_ids = (rows.next_id(tx, table) - 1 for table in (documents, entries))
        return _mark_at(tx, chain.head_of(tx).seq, *last_ids)

    def check_reached(self, tx: Connection, place: str) -> None:
        """Refuse books that have never been at this mark."""
        if not self.cut or (ours := _mark_at(tx, self.cut, self.documents, self.entries)) == self:
            return
        if ours.origin != self.origin:
            raise Refused(f"{place} holds the export of other books; name another folder")
        raise Refused(
            f"{place} holds events or documents that these books lack, as happens when books are"
            " restored from a backup or copied. Export to a new folder"
        )


def _mark_at(tx: Connection, cut: int, document: int, entry: int) -> Mark:
    firsts = (tx.scalar(select(func.min(seq))) for seq in (batches.c.last_seq, decisions.c.seq))
    first = min(filter(None, firsts), default=0)
    in_log = chain.checksums_at(tx, [first, cut])
    posting = select(*entries.c["document", "booked_at", "account", "amount"])
    checksum = codec.checksum(
        in_log.get(cut),
        tx.scalar(select(documents.c.checksum).where(documents.c.id == document)),
        [*(tx.execute(posting.where(entries.c.id == entry)).first() or ())],
    )
    return Mark(in_log[first], cut, document, entry, checksum)


class Written(Struct, frozen=True, omit_defaults=True):
    rows: int
    size: int
    sha256: str
    inputs: str = ""  # a checksum of all that it was made from, where the mark does not say
    levels: str = ""  # a checksum of the levels that its day leaves to the next, if any


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    complete: bool = False  # if so, all the files are as of the mark
    mark: Mark = Mark()
    pending: list[str] = []  # files of events that have yet to be brought up to the mark
    files: dict[str, Written] = {}
