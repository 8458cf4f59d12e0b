"""Making new books, and bringing stored ones up to this version's format."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from threading import Lock

from sqlalchemy import Connection, insert, inspect, select, text

from meterbook.core.errors import NotFound, Refused
from meterbook.core.instants import Clock
from meterbook.core.runtime import temporary
from meterbook.storage import move_mark, schema
from meterbook.storage.database import Database

_ADVISORY_LOCK = 0x6D65746572  # any number, the same in every process
_alembic = Lock()  # Alembic keeps its context in a global


class UnfinishedCopy(Refused):
    """A move is filling these books, so even a report from them would be wrong."""


def prepare(
    database: Database, clock: Clock, actor: str, *, create: bool = False, sandbox: bool = False
) -> bool:
    """Make the books ready for use, and say whether they are a sandbox.

    The history names `actor` as the one who upgraded them.
    """
    stored = None
    if not database.path or database.path.exists():
        with database.read() as tx:
            stored = _stored_format(tx, database)
    if stored is None and not create:
        raise NotFound(f"there are no books at {database.name}; make them with `meterbook init`")
    if stored != schema.FORMATS[-1]:
        _migrate(database, sandbox, clock(), actor)
    with database.read() as tx:
        if (mark := move_mark.read(tx)) and mark.state == "arriving":
            raise UnfinishedCopy(mark.in_words(database.name))
        return bool(tx.execute(select(schema.head.c.sandbox)).scalar_one())


def _stored_format(tx: Connection, database: Database) -> str | None:
    tables = set(inspect(tx).get_table_names())
    if "alembic_version" not in tables:
        if tables and (database.path or tables & set(schema.metadata.tables)):
            raise Refused(f"{database.name} holds another program's tables, not Meterbook books")
        return None
    stored = str(tx.scalar(text("SELECT version_num FROM alembic_version")))
    if stored not in schema.FORMATS:
        raise Refused(
            f"the books at {database.name} have format {stored}, from a newer version of Meterbook"
            f" or another program; this version reads up to {schema.FORMATS[-1]}. Upgrade Meterbook"
        )
    return stored


def _migrate(database: Database, sandbox: bool, now: datetime, actor: str) -> None:
    from alembic import command, config  # slow to import, and rarely needed

    if database.path:
        _create_private(database.path)
    with _alembic, database.connect() as tx, tx.begin():
        if database.path:
            tx.exec_driver_sql("PRAGMA journal_mode = WAL")
            tx.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            tx.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
        fresh = _stored_format(tx, database) is None  # another process may have been quicker
        if fresh and not database.path:
            _check_encoding(tx, database)
        settings = config.Config(attributes={"connection": tx, "now": now, "actor": actor})
        settings.set_main_option("script_location", "meterbook.storage:migrations")
        command.upgrade(settings, "head")
        if fresh:
            _start(tx, 0, sandbox)


def _check_encoding(tx: Connection, database: Database) -> None:
    """SQL_ASCII keeps whatever bytes it is given, so it holds UTF-8 too."""
    if (encoding := tx.scalar(text("SHOW server_encoding"))) not in ("UTF8", "SQL_ASCII"):
        raise Refused(
            f"{database.name} has the encoding {encoding}, which cannot hold every name;"
            " make a database with `createdb --encoding=UTF8 --template=template0`"
        )


@contextmanager
def scratch(seq: int = 0) -> Iterator[Database]:
    """Sandbox books that last as long as the block. Their log starts after `seq`."""
    with (
        temporary.folder() as folder,
        closing(Database(folder / "scratch.db", durable=False)) as database,
    ):
        with database.connect() as tx, tx.begin():
            tx.exec_driver_sql("PRAGMA journal_mode = WAL")
            schema.metadata.create_all(tx)  # much quicker than migrating, and needs no guards
            stamp = "CREATE TABLE alembic_version AS SELECT :format AS version_num"
            tx.execute(text(stamp), {"format": schema.FORMATS[-1]})
            _start(tx, seq, sandbox=True)
        yield database


def _start(tx: Connection, seq: int, sandbox: bool) -> None:
    first = {"id": 1, "seq": seq, "checksum": "", "events": 0, "sandbox": sandbox}
    tx.execute(insert(schema.head), first)


def _create_private(path: Path) -> None:
    try:
        path.touch(mode=0o600)
    except OSError as error:
        raise Refused(f"cannot make books at {path}: {error.strerror}") from error
