"""Imports grants and opening balances from a file: all its rows or none, and each only once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, Literal, cast

from msgspec import Struct
from sqlalchemy import Connection

from meterbook.accounts.external_ids import Directory
from meterbook.accounts.terms import currency_of
from meterbook.core import codec, names
from meterbook.core.decimals import summed, trimmed
from meterbook.core.errors import Fields, InvalidTerms, Refused
from meterbook.credits import grants
from meterbook.credits.grants import Grant
from meterbook.credits.prepaid import (
    GrantOptions,
    checked_words,
    grant_credit,
    holder_of,
    new_grant,
)
from meterbook.events.known import check_known
from meterbook.events.store.chain import Log
from meterbook.ingest.files import grant_rows
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.files.money_rows import CURRENCIES
from meterbook.ingest.options import FileOptions
from meterbook.invoicing import idempotency
from meterbook.invoicing.documents.standalone import UnitOfWork
from meterbook.invoicing.idempotency import IdempotencyKey
from meterbook.invoicing.snapshot import Snapshot, retry_on_conflict

Origin = Literal["carried_over", "free", "sold"]

_IMPORTER = "prepaid import"  # in place of an actor, since anyone may import a file again
_BY_REFERENCE = "reference "


class ImportedGrants(Struct, frozen=True):
    file: str
    dry_run: bool
    added: Sequence[Grant]
    repeats: int  # rows that were imported before
    empty: int  # rows with a balance of zero
    totals: dict[str, Decimal]  # of those added, by currency, or as "credits"


class _Row(Struct, frozen=True):
    where: str
    customer: str
    amount: Decimal | None
    reason: str
    how: GrantOptions
    could_be_in: frozenset[str] | None
    key: IdempotencyKey


def import_grants(
    log: Log,
    path: FilePath,
    origin: Origin | None,
    reason: str,
    options: FileOptions,
    dry_run: bool,
) -> ImportedGrants:
    """`origin` is for the rows that do not say whether they are free or carried over."""
    (name, read), reason = grant_rows.read(path, options), names.reason(reason)
    filled = [(number, cells) for number, cells in read if not _is_empty(cells)]
    with log.database.read() as tx:
        directory = Directory(tx, {str(cells.get("customer", "")) for _, cells in filled})
    rows, problems, seen = list[_Row](), list[str](), set[str]()
    for number, cells in filled:
        try:
            rows.append(_row(log, f"{name}, row {number}", cells, directory, origin, reason, seen))
        except Refused as error:
            problems.append(f"{name}, row {number}: {error}")
    if problems:
        raise InvalidTerms(problems)

    def attempt() -> list[Grant]:
        snapshot = Snapshot.take(log, customers := {row.customer for row in rows})
        served = snapshot.accounts()
        with log.database.write(dry_run=dry_run) as tx:
            snapshot.check(tx, customers)
            new = _not_yet_imported(tx, rows)
            holders = dict.fromkeys(row.customer for row in new)
            units = {name: UnitOfWork.begun(tx, snapshot, served, name) for name in holders}
            return [*_added(log, units, new)]

    added = retry_on_conflict(attempt)
    totals = summed(*({grant.unit: grant.amount} for grant in added))
    repeats, empty = len(rows) - len(added), len(read) - len(filled)
    return ImportedGrants(name, dry_run, added, repeats, empty, totals)


def _is_empty(cells: dict[str, Any]) -> bool:
    sizes = [cells[field] for field in ("amount", "credits") if field in cells]
    return bool(sizes) and not any(sizes)


def _row(
    log: Log,
    where: str,
    cells: dict[str, Any],
    directory: Directory,
    origin: Origin | None,
    reason: str,
    seen: set[str],
) -> _Row:
    given = names.required(str(cells.get("customer", "")), "customer")
    if len(owners := directory.owners(given, None)) > 1:
        raise Refused(f"{given} is an external id of both {owners[0]} and {owners[1]}")
    check_known(log, customer := owners[0])
    if not cells.keys() & {"amount", "credits"}:
        raise Refused("has no amount")
    if (amount := cells.get("amount")) and amount < 0:
        raise Refused("the amount is negative; write credit that a customer has with no sign")
    how = {key: cell for key, cell in cells.items() if key in GrantOptions.__annotations__}
    could_be_in = cells.get(CURRENCIES)
    how["currency"] = min(could_be_in) if could_be_in and len(could_be_in) == 1 else None
    if not (how.get("free") or how.get("carried_over")):
        if origin is None or how.get(origin) is False:
            raise Refused(
                "say whether it was paid for elsewhere, is given or is to be invoiced, with ",
                *(Fields("carried_over"), ", ", Fields("free"), " or ", Fields("sell")),
            )
        how |= {} if origin == "sold" else {origin: True}
    said = {key: trimmed(its) if isinstance(its, Decimal) else its for key, its in how.items()}
    said = {key: its for key, its in sorted(said.items()) if its and key != "currency"}
    asked = codec.checksum(customer, amount and trimmed(amount), said)
    reference = cells.get("reference")
    key = asked if reference is None else _BY_REFERENCE + codec.checksum(customer, str(reference))
    if key in seen:
        same = "the same, so give each a reference" if reference is None else "the same reference"
        raise Refused(f"an earlier row of {customer} has {same}")
    seen.add(key)
    checked_words(amount, options := cast(GrantOptions, how))
    return _Row(
        where,
        holder_of(log, customer, options),
        amount,
        names.reason(str(cells.get("reason", reason))),
        options,
        could_be_in,
        IdempotencyKey(key, asked),
    )


def _not_yet_imported(tx: Connection, rows: Sequence[_Row]) -> list[_Row]:
    """Unless both have references, a newer export of the same balances would double them."""
    new, listed, problems = list[_Row](), set[int](), list[str]()
    for row in rows:
        try:
            if answer := idempotency.earlier_answer(tx, _IMPORTER, row.key):
                listed.add(int(answer))
            else:
                new.append(row)
        except Refused:
            problems.append(f"{row.where}: its reference was imported with other terms")
    held = grants.load(tx, customers={row.customer for row in new})
    others = defaultdict(list)
    for grant in held:
        if grant.carried_over and grant.id not in listed and not grant.revoked:
            others[grant.customer].append(grant.id)
    referenced = {*map(int, idempotency.answers_of(tx, _IMPORTER, _BY_REFERENCE))}
    for row in (row for row in new if row.how.get("carried_over")):
        apart = referenced if row.key.key.startswith(_BY_REFERENCE) else ()
        if same := [grant for grant in others[row.customer] if grant not in apart]:
            problems.append(
                f"{row.where}: {row.customer} has already carried over grant {same[0]}; if this is"
                " another, add it with `meterbook prepaid add --carried-over`"
            )
    if problems:
        raise InvalidTerms(problems)
    return new


def _added(log: Log, units: dict[str, UnitOfWork], rows: Sequence[_Row]) -> Iterator[Grant]:
    problems = []
    for row in rows:
        unit = units[row.customer]
        try:
            grant = new_grant(unit, row.amount, row.reason, row.how)
            if row.could_be_in and grant.currency not in row.could_be_in:
                raise Refused(f"its sign is not that of {grant.currency}; add a column currency")
            held = unit.account.subscriptions
            billed_in = {currency_of(unit.snapshot.catalog, its).code for its in held}
            if held and grant.currency not in billed_in:
                raise Refused(f"{row.customer} has no subscription in {grant.currency}")
            yield (grant := grant_credit(log, unit, grant))
            idempotency.remember(unit.tx, _IMPORTER, row.key, str(grant.id), log.now())
        except Refused as error:
            problems.append(f"{row.where}: {error}")
    if problems:
        raise InvalidTerms(problems)
