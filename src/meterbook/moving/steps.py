"""The order of a move. Wherever it is killed, at most one end takes writes, and it can go on.

1. The target is marked as arriving, and then the source as leaving.
2. The rows are copied and checked.
3. The source is marked as left, after which the move cannot be cancelled.
4. The target's mark is taken off.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from uuid import uuid4

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core.errors import Damaged, MeterbookError, Moved, NotFound, Refused
from meterbook.events.store import chain, key_index
from meterbook.events.store.chain import Log
from meterbook.events.store.integrity import Mismatch
from meterbook.moving import copying
from meterbook.storage import move_mark, rows, schema, setup, whole_tables
from meterbook.storage.database import Database, Location
from meterbook.storage.move_mark import MoveMark

_ARRIVAL = "books.arrive"


class Move(Struct, frozen=True, kw_only=True):
    to: str
    events: int
    documents: int
    mismatches: Sequence[Mismatch]  # what `verify` finds in the copy, and in the old books too


def move(log: Log, to: Location, on_step: Callable[[str], None]) -> Move:
    source, mismatches = log.database, list[Mismatch]()
    with closing(source.beside(to)) as target:
        there = Log(target, log.now, log.actor)
        mark = _begun(log, there)
        arriving = MoveMark(mark.id, "arriving", _place(source))
        if mark.state == "leaving":
            mismatches += _copied(source, target, arriving, on_step)
            with copying.marked(source, mark) as tx:
                move_mark.write(tx, replace(mark, state="left"))
        with target.write(even_if_moved=True) as tx:
            if arriving.is_like(move_mark.read(tx)):
                there.decide(tx, _ARRIVAL, f"moved the books here from {arriving.other}")
                move_mark.write(tx, None)
        with source.read() as tx:
            events, documents = chain.head_of(tx).events, rows.count(tx, schema.documents)
        return Move(to=target.name, events=events, documents=documents, mismatches=mismatches)


def cancel_move(log: Log) -> str:
    """Open the books again, and say where the unfinished copy is. That can never be opened."""
    with log.database.write(even_if_moved=True) as tx:
        if (mark := move_mark.read(tx)) is None:
            raise Refused(f"the books at {log.database.name} are not being moved")
        if mark.state != "leaving":
            raise Refused(
                f"the books have moved to {mark.other}, so it is too late to cancel. If those do"
                " not open yet, run the move again; to come back, move them"
            )
        log.decide(tx, "books.stay", f"cancelled the move to {mark.other}")
        move_mark.write(tx, None)
    return mark.other


def _begun(log: Log, there: Log) -> MoveMark:
    """The source's mark, once both ends have theirs. Whatever can be refused is refused first."""
    source, target = log.database, there.database
    with source.read() as tx:
        mark, end = move_mark.read(tx), chain.head_of(tx)
    if not end.seq:
        raise Refused(f"the books at {source.name} are empty; make new ones with `meterbook init`")
    if mark and mark.state == "left" and _has_copy(there, mark, end):
        return mark
    _check_same_move(mark, source, target)
    if target.path and target.path.is_file() and not target.path.stat().st_size:
        target.path.chmod(0o600)  # as a new file would be
    with suppress(setup.UnfinishedCopy):
        setup.prepare(target, log.now, log.actor, create=True)
    with target.read() as tx:
        if not ((found := move_mark.read(tx)) and found.state == "arriving"):
            _check_empty(tx, target)  # it may be the source, whose lock cannot be taken twice
    with source.write(even_if_moved=True) as tx:
        _check_same_move(mark := move_mark.read(tx), source, target)
        leaving = mark or MoveMark(uuid4().hex, "leaving", _place(target))
        arriving = MoveMark(leaving.id, "arriving", _place(source))
        with target.write(even_if_moved=True) as copy:
            if not arriving.is_like(move_mark.read(copy)):
                _check_empty(copy, target)
                move_mark.write(copy, arriving)
        if not mark:
            key_index.empty_recent(tx)
            log.decide(tx, "books.leave", f"began to move the books to {leaving.other}")
            move_mark.write(tx, leaving)
    return leaving


def _check_same_move(mark: MoveMark | None, source: Database, target: Database) -> None:
    if mark and mark.state == "left":
        raise Refused(
            f"{mark.in_words(source.name)}. To come back, move those; if they are lost, run"
            " `meterbook restore` on these"
        )
    if mark and mark.other != _place(target):
        raise Refused(mark.in_words(source.name))


def _has_copy(there: Log, left: MoveMark, end: chain.Head) -> bool:
    """The old books have the same history as the copy, and so do their backups."""
    try:
        with suppress(setup.UnfinishedCopy):
            setup.prepare(there.database, there.now, there.actor)
    except NotFound:
        return False
    with there.database.read() as tx:
        if mark := move_mark.read(tx):
            return replace(left, state="arriving").is_like(mark)
        has_history = chain.has_entry(tx, end.seq, end.checksum)
        return has_history and chain.last_decision(tx, _ARRIVAL) == end.seq + 1


def _check_empty(tx: Connection, target: Database) -> None:
    if all(whole_tables.is_empty(tx, table) for table in copying.TABLES):
        return
    what = "books; give a new file or an empty database"
    if (mark := move_mark.read(tx)) and mark.state == "left":
        what = "books that have moved away; rename those, or give another place"
    elif mark and mark.state == "arriving":
        what = "the unfinished copy of another move; delete that, or give another place"
    raise Refused(f"{target.name} already holds {what}")


def _copied(
    source: Database, target: Database, arriving: MoveMark, on_step: Callable[[str], None]
) -> Sequence[Mismatch]:
    try:
        on_step(
            f"Copying the books to {'the SQLite file ' * bool(target.path)}{target.name}. They take"
            " no changes until this has finished; if it stops, run it again."
        )
        copying.copy(source, target, arriving)
        on_step("Checking the copy.")
        return copying.check(source, target).mismatches
    except copying.MoveHasEnded:
        raise
    except MeterbookError as error:
        raise (Damaged if isinstance(error, Damaged) else Moved)(
            f"the move has stopped, and nothing is lost: {error}. Until it is finished or"
            " cancelled, the books take no changes. Run it again, or run `meterbook move --cancel`"
        ) from error


def _place(database: Database) -> str:
    return str(database.path.resolve()) if database.path else database.name
