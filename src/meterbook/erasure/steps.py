"""An erasure, step by step. All that the books hold changes in one transaction."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection

from meterbook.accounts import account_store, external_ids
from meterbook.catalog import catalog_store, values
from meterbook.catalog.named_values import NamedValues
from meterbook.core import names
from meterbook.core.display import counted
from meterbook.core.errors import Refused, Unavailable
from meterbook.credits import grants
from meterbook.erasure import details, history, records, remains
from meterbook.erasure.archive import Archive
from meterbook.erasure.events import Erasing, Where
from meterbook.erasure.texts import Texts
from meterbook.events import erasures
from meterbook.events.erasures import ERASED, Erasure
from meterbook.events.event import FIELDS
from meterbook.events.known import check_known
from meterbook.events.store import archive_files, rewritten
from meterbook.events.store.chain import Log
from meterbook.events.store.rewriting import Rewriting, remove_replaced_files, replaced_files
from meterbook.events.store.rewritten import Rewritten
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.metering import rollups
from meterbook.storage import schema, wiping


class Erased(Struct, frozen=True):
    """What an erasure changed, or would. It never holds the value."""

    customer: str
    field: str | None
    stand_in: str | None
    events: int
    rejects: int
    conflicts: int
    staged: int
    archive_files: int
    decisions: int
    other_records: int
    details: Sequence[str]  # the names of those that the customer had
    documents: Sequence[str]  # those that hold an erased value, and stay as they are
    remains: Sequence[str]  # where else in the books it is
    out_of_reach: Sequence[str]  # where it may be outside them
    dry_run: bool


def erase(log: Log, customer: str, where: str | None, reason: str, dry_run: bool = False) -> Erased:
    reason, chosen = names.reason(reason), None if where is None else _where(where)
    check_known(log, customer := names.required(customer, "customer"))
    with log.database.read() as tx:
        erasing, terms = _planned(tx, customer, chosen), _terms_version(tx, customer)
        archive = Archive(tx, erasing, dry_run)
    erasure = erasing.erasure
    scope = Scope(dict.fromkeys(erasure.names, ALWAYS))
    log_itself = Rewriting(log, scope, erasing.events, erasing.observe, dry_run)
    log_itself.prepare()
    archive.prepare(log.database.read)
    with log.database.write(dry_run=dry_run) as tx:
        if _terms_version(tx, customer) != terms:
            raise Refused("the terms changed meanwhile, so nothing was erased; run it again")
        batches, archived = log_itself.finish(tx), archive.finish(tx)
        steps = records.in_conflicts, records.in_backfills, records.in_rejects
        conflicts, staged, rejects = (step(tx, erasing) for step in steps)
        texts = _texts(tx, customer, erasing, chosen)
        changes, had = None if chosen else details.Changes(customer), list[str]()
        if not chosen and (account := account_store.load_accounts(tx, [customer]).get(customer)):
            had = details.erase(tx, catalog_store.current_catalog(tx), account)
        records.in_periods(tx, erasure)
        others = records.in_others(tx, texts, changes, erasure.names)
        listed = Rewritten(batches, archived, history.erase(tx, texts, changes))
        what = f"one value of {chosen.field} from" if chosen else "the details and"
        summary = f"erased {what} {counted(erasing.changed, 'event')} of {customer}"
        seq = log.decide(tx, rewritten.ERASURE, summary, texts.near(reason), **asdict(listed))
        erasures.save(tx, erasure, seq)
        rollups.forget(tx, erasure.names, seq)
        for payer in erasure.payers:  # a close that has measured the old events must start again
            account_store.bump_revision(tx, payer)
    if not dry_run:
        _remove_old_copies(log, archive)
    with log.database.read() as tx:
        unchanged = [*records.QUOTING, *_REWRITTEN, *([] if chosen else _OF_ACCOUNTS)]
        left = [*remains.in_events(erasing), *remains.in_tables(tx, texts, unchanged * dry_run)]
        left += remains.in_children(tx, customer)
        return Erased(
            customer=customer,
            field=chosen.field if chosen else None,
            stand_in=erasure.stand_in(chosen.value) if chosen and not dry_run else None,
            events=erasing.changed,
            rejects=rejects,
            conflicts=conflicts,
            staged=staged,
            archive_files=archive.files,
            decisions=len(listed.decisions),
            other_records=others,
            details=had,
            documents=[*remains.documents_holding(tx, texts, erasing)],
            remains=left,
            out_of_reach=[*_out_of_reach(log, erasure, archive), *_in_moved_files(tx)],
            dry_run=dry_run,
        )


# A dry run has left these as they were, so a search of them would say nothing of what remains.
_REWRITTEN = [
    *(schema.decisions, schema.rejects, schema.conflicts, schema.periods, schema.advances),
    *(schema.tasks, schema.reservations),
]
_OF_ACCOUNTS = [schema.customers, schema.account_history, schema.listings]


def _where(given: str) -> Where:
    """No message repeats the value, since messages end up in logs."""
    field, _, value = given.partition("=")
    if not (field.strip() and (value := names.comparable(value))):
        raise Refused("say which events as FIELD=VALUE, such as user=ada@example.com")
    try:
        field = values.field(field.strip().removeprefix("data."))
    except ValueError as error:
        raise Refused(str(error)) from None
    if field in FIELDS:
        raise Refused(f"{field} identifies an event, so it stays; name a field of the event's data")
    return Where(field, value)


def _family(tx: Connection, customer: str) -> tuple[list[str], list[str]]:
    """The names that their events may have, and all who may have been billed for those."""
    others = external_ids.ever_of(tx, [customer]) - {customer}
    directory = external_ids.Directory(tx, others)
    own = [
        name
        for name in sorted(others)
        if customer in (owners := directory.owners(name, None))
        or (owners == [name] and not directory.has_own_terms(name))
    ]
    parents = account_store.parents_by_child(tx, known := [customer, *own]).values()
    return known, sorted(set(known).union(*parents))


def _terms_version(tx: Connection, customer: str) -> object:
    """It changes if a price or a credit could have come to name a value."""
    known, payers = _family(tx, customer)
    accounts = account_store.load_accounts(tx, payers).values()
    agreed = [(its.customer, [own.overrides for own in its.subscriptions]) for its in accounts]
    scopes = [grant.scope for grant in grants.load(tx, customers=payers) if grant.scope]
    return known, catalog_store.catalog_version(tx), agreed, scopes, rewritten.last_rewrite(tx)


def _planned(tx: Connection, customer: str, where: Where | None) -> Erasing:
    known, payers = _family(tx, customer)
    catalogs = catalog_store.every_version(tx)
    accounts = [[*details.versions_of(tx, payer).values()] for payer in payers]
    named = NamedValues(catalogs, accounts, grants.load(tx, customers=payers))
    if where and (why := named.why(where.field, where.value)):
        raise Refused(f"that value of {where.field} cannot be erased, since {why}")
    for account in () if where else account_store.load_accounts(tx, [customer]).values():
        details.without_details(catalogs[-1], account)  # to refuse before the long work
    key = next((erasure.key for erasure in erasures.load(tx)), None) or secrets.token_bytes(32)
    return Erasing(catalogs, Erasure(key, (*known,), (*payers,), not where, {}), where, named)


def _texts(tx: Connection, customer: str, erasing: Erasing, where: Where | None) -> Texts:
    erasure = erasing.erasure
    subjects = {*erasure.names, *erasure.payers, *remains.documents_of(tx, erasure.payers)}
    if where:
        return Texts(erasure, erasing.replaced, {}, subjects)
    versions = details.versions_of(tx, customer).values()
    own = {text: ERASED for account in versions for text in details.texts_of(account.customer)}
    return Texts(erasure, own, erasing.replaced, subjects)


def _remove_old_copies(log: Log, archive: Archive) -> None:
    unfinished = "the books are erased, but old copies remain; run the same command again"
    try:
        remove_replaced_files(log)
        archive.remove_originals(log.database.read)
        is_wiped = not log.database.path or wiping.wipe_free_space(log.database)
    except Unavailable as error:
        raise Unavailable(f"{unfinished}: {error}") from None
    if not is_wiped:
        raise Unavailable(f"{unfinished}, once the program that is reading the books has finished")


def _out_of_reach(log: Log, erasure: Erasure, archive: Archive) -> Iterator[str]:
    yield "Backups from before now hold it. Make a new one, and erase again after any restore."
    if not log.database.path:
        yield (
            "PostgreSQL's files hold old rows until a VACUUM FULL, and its WAL, archives and"
            " replicas' files until they are reused."
        )
    yield from archive.out_of_reach()
    yield (
        "So do the files that you imported or exported, evidence bundles, brokers' topics, and"
        " whatever webhooks and payment processors were sent."
    )
    yield (
        "A warehouse export holds it until the next `meterbook warehouse` to that folder. Tables"
        " that were loaded from it, and a bucket's old versions, hold it after that."
    )
    if erasure.is_whole:
        yield (
            "The customer's id, external ids, country and terms stay, and so do events' ids and"
            " times, and the references and reasons that people gave to payments and grants. Take"
            " the details out of your catalog file too."
        )


def _in_moved_files(tx: Connection) -> Iterator[str]:
    left = (place.rsplit("/", 1) for place in replaced_files(tx)[1])
    for folder, places in groupby(sorted(left), itemgetter(0)):
        if there := sorted({name for _, name in places} & {*archive_files.names_in(folder, "")}):
            yield (
                f"The books that these were restored or moved from wrote {', '.join(there)} in"
                f" {folder}. Delete them once no other books are in use."
            )
