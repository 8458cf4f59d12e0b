"""Finds decisions: those with some words in them, or those about one thing."""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, or_, select, true

from meterbook.accounts.export import Change
from meterbook.catalog.section import key_path
from meterbook.core import codec, names
from meterbook.events.store.chain import Decision
from meterbook.payments.payment import RECORDING
from meterbook.storage import rows
from meterbook.storage.database import Database
from meterbook.storage.schema import decisions, documents

_OF_DOCUMENTS = ("invoice.void", "invoice.reissue", "invoice.write_off", "sync.skip")
_ABOUT_DOCUMENTS = (
    *_OF_DOCUMENTS,
    "period.reprice",
    "one_off.credit",
    "one_off.interim",
    RECORDING,
)

_MOST_CHANGES = 10
# A test in SQL that lets through all that may be wanted, and the exact one.
_Tests = tuple[ColumnElement[bool], Callable[[Any], bool]]


class _Edit(Struct, frozen=True):
    changes: list[Change] = []


class About(Struct, frozen=True):
    """With nothing given, it is every decision."""

    words: str = ""  # each must be in its summary, its reason or its actor's name
    customer: str | None = None
    documents: Collection[str] = ()
    review: int | None = None
    backfill: str | None = None


def search(database: Database, about: About, before: int | None, limit: int) -> Sequence[Decision]:
    """The newest first. `detail` has only an edit's first `changes`, and their number `in_all`."""
    with database.read() as tx, closing(_rows(tx, about, before)) as found:
        return [*map(_decision, islice(found, limit))]


def count(database: Database, about: About) -> int:
    with database.read() as tx:
        return rows.count(tx, decisions) if about == About() else sum(1 for _ in _rows(tx, about))


def _rows(tx: Connection, about: About, before: int | None = None) -> Generator[Any, None, None]:
    words = names.searchable(about.words).split()

    def has_words(row: Any) -> bool:
        said = names.searchable(f"{row.summary} {row.reason or ''} {row.actor}")
        return all(word in said for word in words)

    likely, is_about = _tests(tx, about)
    query = select(decisions).where(likely, *[decisions.c.seq < (before or 0)] * bool(before))
    newest = query.order_by(decisions.c.seq.desc()).execution_options(yield_per=200)
    with tx.execute(newest) as found:
        yield from (row for row in found if is_about(row) and has_words(row))


def one(tx: Connection, *conditions: ColumnElement[bool]) -> Decision | None:
    row = tx.execute(select(decisions).where(*conditions).limit(1)).first()
    return _decision(row) if row else None


def of_correction(tx: Connection, import_id: int) -> Decision | None:
    detail = codec.encode({"import_id": import_id})
    return one(tx, decisions.c.kind == "import.correct", decisions.c.detail == detail)


def of_review(tx: Connection, review: int) -> Decision | None:
    return one(tx, _tests(tx, About(review=review))[0])


def _decision(row: Any) -> Decision:
    changes = codec.decode(row.detail, _Edit).changes if '"changes":' in row.detail else []
    detail = {"changes": changes[:_MOST_CHANGES], "in_all": len(changes)}
    return Decision(row.seq, row.kind, row.actor, row.at, row.reason, row.summary, detail)


def _tests(tx: Connection, about: About) -> _Tests:
    kind = decisions.c.kind
    if about.review is not None:
        return _with(kind.in_(["review.approve", "review.waive"]), f'{{"review":{about.review}}}')
    if about.backfill is not None:
        detail = codec.encode({"backfill": about.backfill})
        return _with(kind.in_(["backfill.approve", "backfill.reject"]), detail)
    if about.documents:
        return _with(kind.in_(_ABOUT_DOCUMENTS), *map(codec.encode, about.documents))
    return _of_customer(tx, about.customer) if about.customer else (true(), lambda row: True)


def _with(of_kind: ColumnElement[bool], *texts: str) -> _Tests:
    """SQLite's LIKE ignores letter case, so each row is tested again."""
    holds = or_(*(decisions.c.detail.contains(text, autoescape=True) for text in texts))
    return of_kind & holds, lambda row: any(text in row.detail for text in texts)


def _of_customer(tx: Connection, name: str) -> _Tests:
    numbers = set(tx.scalars(select(documents.c.number).where(documents.c.customer == name)))
    path = codec.encode(key_path("customers", name))[:-1]
    in_detail, is_in_detail = _with(
        true(), f'"customer":{codec.encode(name)}', f'{path}"', f"{path}."
    )
    is_in_summary = re.compile(rf"\b(?:for|of|repriced) {re.escape(name)}(?:[,:;]|$)").search

    def is_theirs(row: Any) -> bool:
        if row.kind in _OF_DOCUMENTS:
            return codec.decode(row.detail, dict).get("invoice") in numbers
        return is_in_detail(row) or bool(is_in_summary(row.summary))

    in_summary = decisions.c.summary.contains(name, autoescape=True)
    return in_detail | in_summary | decisions.c.kind.in_(_OF_DOCUMENTS), is_theirs
