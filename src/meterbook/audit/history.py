"""Finds decisions: those with some words in them, or those about one thing."""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, or_, select, true

from meterbook.accounts import account_store
from meterbook.accounts.export import Change
from meterbook.catalog.section import key_path
from meterbook.core import codec, names
from meterbook.core.field_sets import leaves
from meterbook.events import imports, staging
from meterbook.events.store import chain
from meterbook.events.store.chain import Decision
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.events.store.view import View
from meterbook.payments.payment import RECORDING
from meterbook.storage import rows, schema
from meterbook.storage.database import Database
from meterbook.storage.schema import decisions, documents, revisions

_OF_DOCUMENTS = (
    "invoice.issue",
    "invoice.void",
    "invoice.reissue",
    "invoice.write_off",
    "sync.skip",
)
_OF_BACKFILLS = ("backfill.approve", "backfill.reject")
_OF_IMPORTS = (*_OF_BACKFILLS, "import.void", "import.correct")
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
    with database.read() as tx, closing(_rows(database, tx, about, before)) as found:
        return [_decision(row, about.customer) for row in islice(found, limit)]


def count(database: Database, about: About) -> int:
    with database.read() as tx:
        if about == About():
            return rows.count(tx, decisions)
        return sum(1 for _ in _rows(database, tx, about))


def _rows(
    database: Database, tx: Connection, about: About, before: int | None = None
) -> Generator[Any, None, None]:
    has_words = names.searching_for(about.words)
    likely, is_about = (
        _of_customer(database, tx, about.customer) if about.customer else _tests(about)
    )
    query = select(decisions).where(likely, *[decisions.c.seq < (before or 0)] * bool(before))
    newest = query.order_by(decisions.c.seq.desc()).execution_options(yield_per=200)
    with tx.execute(newest) as found:
        yield from (
            row for row in found if is_about(row) and has_words(row.summary, row.reason, row.actor)
        )


def one(tx: Connection, *conditions: ColumnElement[bool]) -> Decision | None:
    row = tx.execute(select(decisions).where(*conditions).limit(1)).first()
    return _decision(row) if row else None


def of_correction(tx: Connection, import_id: int) -> Decision | None:
    detail = codec.encode({"import_id": import_id})
    return one(tx, decisions.c.kind == "import.correct", decisions.c.detail == detail)


def of_review(tx: Connection, review: int) -> Decision | None:
    return one(tx, _tests(About(review=review))[0])


def _decision(row: Any, customer: str | None = None) -> Decision:
    changes = _changes(row, customer)
    detail = {"changes": changes[:_MOST_CHANGES], "in_all": len(changes)}
    return Decision(row.seq, row.kind, row.actor, row.at, row.reason, row.summary, detail)


def _changes(row: Any, customer: str | None) -> list[Change]:
    """For a customer: only those to their own terms, and those that make them someone's parent."""
    changes = codec.decode(row.detail, _Edit).changes if '"changes":' in row.detail else []
    if customer is None:
        return changes
    own = key_path("customers", customer)

    def is_theirs(change: Change) -> bool:
        key = change.key.rpartition(".")[2]
        values = leaves({key: [change.old, change.new]})
        is_parent = any((path[-1], value) == ("parent", customer) for path, value in values)
        return is_parent or f"{change.key}.".startswith(f"{own}.")

    return [*filter(is_theirs, changes)]


def _tests(about: About) -> _Tests:
    kind = decisions.c.kind
    if about.review is not None:
        return _with(kind.in_(["review.approve", "review.waive"]), f'{{"review":{about.review}}}')
    if about.backfill is not None:
        detail = codec.encode({"backfill": about.backfill})
        return _with(kind.in_(_OF_BACKFILLS), detail)
    if about.documents:
        return _with(kind.in_(_ABOUT_DOCUMENTS), *map(codec.encode, about.documents))
    return true(), lambda row: True


def _with(of_kind: ColumnElement[bool], *texts: str) -> _Tests:
    """SQLite's LIKE ignores letter case, so each row is tested again."""
    holds = or_(*(decisions.c.detail.contains(text, autoescape=True) for text in texts))
    return of_kind & holds, lambda row: any(text in row.detail for text in texts)


def _of_customer(database: Database, tx: Connection, name: str) -> _Tests:
    numbers = set(tx.scalars(select(documents.c.number).where(documents.c.customer == name)))
    spelled = codec.encode(name)
    path = codec.encode(key_path("customers", name))[:-1]
    in_detail, is_in_detail = _with(true(), spelled, path)
    is_in_summary = re.compile(rf"\b(?:for|of|repriced) {re.escape(name)}(?:[,:;]|$)").search

    on_their_events = _on_events_of(View(database, chain.head_of(tx).seq), tx, name)

    def is_theirs(row: Any) -> bool:
        if row.kind in _OF_IMPORTS:
            return row.seq in on_their_events
        if row.kind in _OF_DOCUMENTS:
            detail = codec.decode(row.detail, dict)
            return not numbers.isdisjoint(detail.get("invoices", [detail.get("invoice")]))
        if f'"customer":{spelled}' in row.detail or is_in_summary(row.summary):
            return True
        return is_in_detail(row) and bool(_changes(row, name))

    in_summary = decisions.c.summary.contains(name, autoescape=True)
    return in_detail | in_summary | decisions.c.kind.in_([*_OF_DOCUMENTS, *_OF_IMPORTS]), is_theirs


def _on_events_of(view: View, tx: Connection, customer: str) -> set[int]:
    """The seqs of the decisions on whole imports that held their events, or a child's."""
    accounts = account_store.load_accounts(tx, [customer]).values()
    family = {customer, *(its.child for account in accounts for its in account.customer.children)}
    revised = rows.among(tx, select(revisions.c.import_id), revisions.c.customer, family)
    corrected, theirs = {row.import_id for row in revised}, dict.fromkeys(family, ALWAYS)

    def is_in_log(*which: ColumnElement[bool]) -> bool:
        return any(
            len(events.filter(pc.field("import_id") == its.id))
            for its in imports.listed(tx, *which, schema.imports.c.last_seq > 0)
            for events in view.versions(
                Scope(theirs, after=its.first_seq - 1, through=its.last_seq), ["import_id"]
            )
        )

    def is_theirs(kind: str, detail: dict[str, Any]) -> bool:
        match kind:
            case "import.correct":
                return detail["import_id"] in corrected
            case "import.void":
                return is_in_log(schema.imports.c.id == detail["import_id"])
            case "backfill.approve":
                return is_in_log(schema.imports.c.backfill == detail["backfill"])
        return staging.has_events_of(tx, detail["backfill"], family)

    found = tx.execute(select(decisions).where(decisions.c.kind.in_(_OF_IMPORTS))).all()
    return {row.seq for row in found if is_theirs(row.kind, codec.decode(row.detail, dict))}
