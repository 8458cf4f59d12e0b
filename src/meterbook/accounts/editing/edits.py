"""The one way that terms change: check, show, refuse what is retroactive, then commit."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace
from sqlalchemy import Connection

from meterbook.accounts import account_store, export, external_ids, families, tax_services, undoing
from meterbook.accounts.account import Account
from meterbook.accounts.catalog_file import CatalogFile
from meterbook.accounts.checks import problems_of
from meterbook.accounts.editing import previews
from meterbook.accounts.editing.backdating import (
    in_deleted_time,
    refuse_backdating,
    refuse_earlier_default,
    rewritten_commitments,
)
from meterbook.accounts.editing.elapsed import Repricing, repricings, served
from meterbook.accounts.editing.giving_way import giving_way
from meterbook.accounts.editing.previews import MoneyPreview
from meterbook.accounts.export import Change
from meterbook.accounts.listing import as_listed
from meterbook.accounts.schedule import Scheduled, scheduled
from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog
from meterbook.catalog.rate_cards.rows import written
from meterbook.catalog.section import key_path
from meterbook.core import codec, names
from meterbook.core.errors import Fields, InvalidTerms, Refused, RetroactiveEdit
from meterbook.events import in_transit, sources
from meterbook.events.store.chain import Log
from meterbook.invoicing import idempotency
from meterbook.invoicing.documents import numbering
from meterbook.invoicing.idempotency import IdempotencyKey
from meterbook.invoicing.snapshot import Snapshot, VersionConflict, retry_on_conflict
from meterbook.storage import rows
from meterbook.storage.schema import documents

_MOST_SHOWN = 10
_MOST_CHECKED_UNDER_LOCK = 1_000


class Manner(Struct, frozen=True):
    """How an edit is to be made."""

    retroactive: bool = False
    dry_run: bool = False
    reason: str | None = None
    idempotency_key: IdempotencyKey | None = None
    overwrite: bool = False  # a catalog may take back what commands have changed
    # For an edit of one customer's subscriptions. The first makes a dry run give `Previewed`.
    shows_money: bool = False
    as_previewed: str | None = None  # the id of such a preview


class Edited(Struct, frozen=True):
    version: int  # of the catalog, after the edit
    changes: Sequence[Change]
    retroactive: Sequence[Repricing]
    scheduled: Sequence[Scheduled] = ()  # after an edit of subscriptions: all that is still to come


class Previewed(Edited, frozen=True, kw_only=True):
    money: MoneyPreview


def apply(log: Log, file: CatalogFile, manner: Manner) -> Edited:
    def propose(snapshot: Snapshot) -> list[Account]:
        return [
            as_listed(snapshot.stored_accounts.get(listing.customer.id), listing)
            for listing in file.listings
        ]

    return edit(log, catalog_store.APPLY, None, propose, manner, file)


def exported(log: Log, version: int | None) -> dict[str, Any]:
    """Today's terms as catalog tables; or an earlier version, which has no customers."""
    with log.database.read() as tx:
        if version is not None:
            return _with_rows(tx, version)
        tables = _with_rows(tx, catalog_store.catalog_version(tx))
        return export.with_customers(tables, account_store.load_accounts(tx).values())


def _with_rows(tx: Connection, version: int) -> dict[str, Any]:
    tables = catalog_store.written_tables(tx, version)
    for name, card in catalog_store.catalog_at(tx, version).rate_cards.items():
        tables["rate_cards"][name]["rows"] = written(card)
    return tables


def edit(
    log: Log,
    kind: str,
    customers: Collection[str] | None,
    propose: Callable[[Snapshot], Sequence[Account]],
    manner: Manner,
    file: CatalogFile | None = None,
) -> Edited:
    """Make the edit that `propose` works out. `customers` are all that it can concern."""
    reason, idempotency_key = manner.reason and names.reason(manner.reason), manner.idempotency_key

    def remember(tx: Connection, result: Edited) -> None:
        if idempotency_key:
            if idempotency.earlier_answer(tx, log.actor, idempotency_key):
                raise VersionConflict
            idempotency.remember(tx, log.actor, idempotency_key, codec.encode(result), log.now())

    def attempt() -> Edited:
        with log.database.read() as tx:
            if idempotency_key and (
                answer := idempotency.earlier_answer(tx, log.actor, idempotency_key)
            ):
                return codec.decode(answer, Edited)
        snapshot, proposed = _proposed(log, customers, propose, manner)
        stored, catalog = snapshot.stored_accounts, file.catalog if file else snapshot.catalog
        edited = {
            name: account
            for name, account in families.with_children(stored, proposed).items()
            if _differs(account, stored.get(name))
        }
        if manner.as_previewed is not None:
            (name,) = customers or ()
            previews.check(manner.as_previewed, snapshot, name, edited, manner.retroactive)
        with log.database.read() as tx:
            old_tables = catalog_store.written_tables(tx, snapshot.version)
            problems = [*file.problems, *numbering.problems(tx, catalog.numbering)] if file else []
            problems += external_ids.problems(tx, stored, edited)
            problems += tax_services.missing(catalog) if file else ()
            problems += in_deleted_time(tx, edited.values())
            has_documents = rows.next_id(tx, documents) > 1
            undone = [*undoing.undone(tx, stored, edited)] if file and not manner.overwrite else []
        problems += [] if problems else _problems_with_families(stored, edited)
        _check(problems, catalog, snapshot, {**stored, **edited} if file else edited)
        _refuse_to_undo(undone)
        new_tables = file.tables if file else old_tables
        changes = export.differences(
            export.with_customers(old_tables, (stored[name] for name in edited if name in stored)),
            export.with_customers(new_tables, edited.values()),
        )
        changes += export.changed_rows(snapshot.catalog, catalog)
        shown = proposed.values() if kind.startswith("subscription.") else ()
        to_come = [
            change for account in shown for change in scheduled(catalog, account, snapshot.now)
        ]
        if not changes and not edited:
            result = Edited(snapshot.version, [], [], to_come)
            if idempotency_key and not manner.dry_run:
                with log.database.write() as tx:
                    remember(tx, result)
            return _with_money(result, snapshot, customers, edited, manner)
        # Until they have a document, books are being set up, and a catalog may begin anywhere.
        repriced = _effect_on_the_past(snapshot, catalog, edited, manner, has_documents or not file)
        version = snapshot.version + bool(file and not manner.dry_run)
        result = Edited(version, changes, repriced, to_come)
        if manner.dry_run:
            return _with_money(result, snapshot, customers, edited, manner)
        with log.database.write() as tx:
            snapshot.check(tx, {*proposed, *edited} if file else edited.keys())
            if any(external_ids.problems(tx, stored, edited)) or any(
                in_deleted_time(tx, edited.values())
            ):
                raise VersionConflict
            external_ids.save(tx, [account.customer for account in edited.values()])
            remember(tx, result)
            summary = _summary(result, file is not None)
            seq = log.decide(tx, kind, summary, reason, changes=changes, retroactive=repriced)
            if file:
                _check_changed_since(log, tx, snapshot, catalog, manner)
                catalog_store.add_catalog(tx, catalog, new_tables, seq)
                if any(numbering.problems(tx, catalog.numbering)):
                    raise VersionConflict
                undoing.remember(tx, proposed.values())
                in_transit.refuse_stranding(tx, catalog)
                sources.declare(tx, catalog.sources, log.now())
            if catalog.has_limits or any(its.customer.is_watched for its in edited.values()):
                account_store.start_watching_spend(tx)
            account_store.remember(
                tx, account_store.save_accounts(tx, list(edited.values())), log.now()
            )
        return result

    return retry_on_conflict(attempt)


def _with_money(
    result: Edited,
    snapshot: Snapshot,
    customers: Collection[str] | None,
    edited: Mapping[str, Account],
    manner: Manner,
) -> Edited:
    if not manner.shows_money:
        return result
    (name,) = customers or ()
    money = previews.preview(snapshot, name, edited, bool(result.retroactive))
    return Previewed(*astuple(result), money=money)


def _effect_on_the_past(
    snapshot: Snapshot,
    catalog: Catalog,
    edited: Mapping[str, Account],
    manner: Manner,
    is_in_use: bool,
) -> list[Repricing]:
    """Unless the edit is meant to be retroactive, any is refused."""
    old, new = served(snapshot, catalog, edited)
    repriced = repricings(snapshot, catalog, edited, old, new)
    repriced += rewritten_commitments(snapshot, catalog, new) if is_in_use else ()
    if repriced and not manner.retroactive:
        raise _refusal(repriced)
    if is_in_use and not manner.retroactive:
        refuse_backdating(catalog, old, new, snapshot.now)
        refuse_earlier_default(snapshot.catalog, catalog, snapshot.now)
    return repriced


def _proposed(
    log: Log,
    customers: Collection[str] | None,
    propose: Callable[[Snapshot], Sequence[Account]],
    manner: Manner,
) -> tuple[Snapshot, dict[str, Account]]:
    """With a snapshot that also has the parents whom the edit concerns."""
    while True:
        snapshot = Snapshot.take(log, customers)
        if manner.as_previewed is not None:
            snapshot = replace(snapshot, now=previews.time_of(manner.as_previewed, snapshot.now))
        proposed = {account.customer.id: account for account in propose(snapshot)}
        parents = families.parents_of(*proposed.values(), *snapshot.stored_accounts.values())
        if customers is None or parents.issubset(customers):
            return snapshot, giving_way(snapshot, proposed)
        customers = parents.union(customers)


def _check_changed_since(
    log: Log, tx: Connection, snapshot: Snapshot, catalog: Catalog, manner: Manner
) -> None:
    """Check a new catalog against the customers who came or changed while it was being checked.

    This is done under the lock, since on busy books there would be more after any new attempt.
    """
    changed = snapshot.in_conflict(tx, None)
    if len(changed) > _MOST_CHECKED_UNDER_LOCK:
        raise VersionConflict
    if changed:
        fresh = Snapshot.take(log, changed)
        _check([], catalog, fresh, fresh.stored_accounts)
        old, new = served(fresh, catalog, {}, changed)
        if not manner.retroactive and (repriced := repricings(fresh, catalog, {}, old, new)):
            raise _refusal(repriced)


def _differs(new: Account, old: Account | None) -> bool:
    if old is None or new.customer != old.customer:
        return True
    return Counter(new.subscriptions) != Counter(old.subscriptions)


def _check(
    problems: list[str], catalog: Catalog, snapshot: Snapshot, accounts: Mapping[str, Account]
) -> None:
    # An account that was only partly read would bring mistakes that are not there.
    misread = tuple(problems)
    for name, account in accounts.items():
        path = f"{key_path('customers', name)}."
        if not any(problem.startswith(path) for problem in misread):
            problems += problems_of(catalog, account, snapshot.stored_accounts.get(name))
    if problems:
        raise InvalidTerms(problems)


def _problems_with_families(
    stored: Mapping[str, Account], edited: Mapping[str, Account]
) -> Iterator[str]:
    after = {**stored, **edited}
    for name, account in edited.items():
        path = key_path("customers", name)
        found = families.problems_with_parents(account, stored, after)
        yield from (f"{path}.parent: {problem}" for problem in found)
        yield from (f"{path}.{its}" for its in families.problems_with_children(account.customer))


def _refuse_to_undo(undone: Sequence[str]) -> None:
    if undone:
        raise Refused(
            _listed("this would take back what a command or the API has changed:", undone)
            + "\nBring those into the file, from `meterbook catalog export`; or use ",
            Fields("overwrite"),
            ".",
        )


def _listed(heading: str, found: Sequence[object]) -> str:
    more = [f"and {len(found) - _MOST_SHOWN:,} more"] * (len(found) > _MOST_SHOWN)
    return "\n  ".join([heading, *map(str, found[:_MOST_SHOWN]), *more])


def _refusal(repriced: Sequence[Repricing]) -> RetroactiveEdit:
    return RetroactiveEdit(
        _listed("this would change the charge for time that has already passed:", repriced)
        + "\nConfirm it with ",
        Fields("retroactive"),
        ", or make it from now or later: with ",
        Fields("at"),
        ", a subscription's `changes`, a plan with `replaces` and `from`, or a rate card's row or"
        " an override with `from`.",
    )


def _summary(result: Edited, is_catalog: bool) -> str:
    what = (
        str(result.changes[0]) if len(result.changes) == 1 else f"{len(result.changes):,} changes"
    )
    prefix = f"applied catalog version {result.version}: " if is_catalog else ""
    return prefix + what + (", retroactively" if result.retroactive else "")
