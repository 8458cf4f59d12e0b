"""Commitments: added, changed and removed. Each edit is read as the catalog's table would be."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypedDict, Unpack

from msgspec.structs import asdict, replace

from meterbook.accounts import account_store
from meterbook.accounts.account import Account, Customer
from meterbook.accounts.commitments.model import Commitment, Instalment, in_order
from meterbook.accounts.commitments.reading import USUAL_NAME, commitment_table, read_commitment
from meterbook.accounts.commitments.steps import instalments_of, steps_of
from meterbook.accounts.editing.edits import Edited, Manner, edit
from meterbook.catalog import values
from meterbook.catalog.section import Section
from meterbook.core import names
from meterbook.core.decimals import ZERO, total
from meterbook.core.errors import Fields, InvalidTerms, NotFound, Refused, did_you_mean, quoted
from meterbook.core.instants import When
from meterbook.credits import grants
from meterbook.credits.burn_down import BurnDown, burn_down
from meterbook.credits.commitment_grants import by_step
from meterbook.credits.statements import GrantStatement, statements
from meterbook.events.known import check_known
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents.standalone import Amount
from meterbook.invoicing.snapshot import Snapshot

_KEYS = {"meters": "meter", "children": "child"}
# Giving one of a pair takes the other away.
_EITHER = {
    "amount": "credits",
    "credits": "amount",
    "invoice": "instalments",
    "instalments": "invoice",
}


class CommitmentTerms(TypedDict, total=False):
    """A commitment's keys in the catalog. None leaves one as it is, and empty text clears it."""

    start: When | None
    end: When | None
    amount: Amount | Sequence[Amount] | None
    credits: Amount | Sequence[Amount] | None
    per: str | None
    price: Amount | None
    invoice: str | None
    instalments: Mapping[When, Amount] | None
    overage: str | None
    rollover: str | None
    currency: str | None
    usage_only: bool | None
    meters: str | Sequence[str] | None
    where: Mapping[str, str | Sequence[str]] | None
    children: str | Sequence[str] | None
    priority: int | None


class ListedCommitment(Commitment, frozen=True, kw_only=True):
    customer: str
    total: Decimal  # of all its steps
    schedule: Sequence[Instalment]
    invoiced: Decimal  # of that schedule, before tax


class Commitments:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self, customer: str | None = None) -> Sequence[ListedCommitment]:
        if customer is not None:
            check_known(self._log, customer)
        with self._log.database.read() as tx:
            holders = account_store.with_commitments(tx, None if customer is None else [customer])
            held = grants.load(tx, grants.OF_COMMITMENTS, customers=holders)
        snapshot = Snapshot.take(self._log, holders)
        invoiced = {
            (grant.customer, key): grant.invoiced for grant in held for key in by_step([grant])
        }
        return [
            ListedCommitment(
                **asdict(replace(step.commitment, currency=step.currency.code)),
                customer=name,
                total=total(its.amount for its in steps if its.commitment is step.commitment),
                schedule=instalments_of(step.commitment, step.currency, account.customer.zone),
                invoiced=step.currency.round(invoiced.get((name, step.key), ZERO)),
            )
            for name, account in snapshot.stored_accounts.items()
            for steps in [[it for it in steps_of(snapshot.catalog, account) if not it.is_rollover]]
            for step in steps
            if not step.number
        ]

    def statement(self, customer: str, name: str | None = None) -> Sequence[GrantStatement]:
        """One for each step and rollover, of the named commitment or of them all."""
        found = statements(
            self._log, customer, lambda its: bool(its.step) and its.customer == customer
        )
        if name is not None:
            _named(Snapshot.take(self._log, [customer]), customer, name)
        return [its for its in found if name in (None, its.commitment)]

    def burn_downs(self, customer: str) -> Sequence[BurnDown]:
        """One for each step and rollover of the commitments that they have."""
        agreed, now = {its.name: its for its in self.list(customer)}, self._log.now()
        found = (its for its in self.statement(customer) if its.commitment in agreed)
        return [burn_down(its, agreed[str(its.commitment)], now) for its in found] if agreed else []

    def add(
        self,
        customer: str,
        name: str | None = None,
        manner: Manner = Manner(),
        **terms: Unpack[CommitmentTerms],
    ) -> Edited:
        """Adding the same one again changes nothing."""

        def revise(snapshot: Snapshot, held: Customer) -> Sequence[Commitment]:
            new = _read({"name": name} | _table(terms), held)
            same = [old for old in held.commitments if old.name == new.name]
            if same not in ([], [new]):
                raise Refused(
                    f"{held.id} already has a commitment named {quoted(new.name)}; change that,"
                    " or give this one a name of its own with ",
                    Fields("name"),
                )
            return held.commitments if same else [*held.commitments, new]

        return self._edit("commitment.add", customer, revise, manner)

    def change(
        self,
        customer: str,
        name: str | None = None,
        manner: Manner = Manner(),
        **terms: Unpack[CommitmentTerms],
    ) -> Edited:
        def revise(snapshot: Snapshot, held: Customer) -> Sequence[Commitment]:
            old, given = _named(snapshot, held.id, name), _table(terms)
            table = commitment_table(old, lambda instant: instant)
            table |= {_EITHER[key]: None for key in given if key in _EITHER and given[key]}
            new = _read(table | given, held)
            return [new if its is old else its for its in held.commitments]

        return self._edit("commitment.change", customer, revise, manner)

    def remove(self, customer: str, name: str | None = None, manner: Manner = Manner()) -> Edited:
        """As if it had never been: instalments are credited, and its usage is invoiced."""

        def revise(snapshot: Snapshot, held: Customer) -> Sequence[Commitment]:
            old = _named(snapshot, held.id, name)
            return [its for its in held.commitments if its is not old]

        return self._edit("commitment.remove", customer, revise, manner)

    def _edit(
        self,
        kind: str,
        customer: str,
        revise: Callable[[Snapshot, Customer], Sequence[Commitment]],
        manner: Manner,
    ) -> Edited:
        check_known(self._log, customer := names.required(customer, "customer"))

        def propose(snapshot: Snapshot) -> Sequence[Account]:
            account = snapshot.stored_account(customer)
            revised = in_order(revise(snapshot, account.customer))
            return [replace(account, customer=replace(account.customer, commitments=revised))]

        return edit(self._log, kind, [customer], propose, manner)


def _table(terms: Mapping[str, Any]) -> dict[str, Any]:
    table = {
        _KEYS.get(key, key): None if value in ("", [""], [], {}) else value
        for key, value in terms.items()
        if value is not None
    }
    if listed := table.get("instalments"):
        table["instalments"] = [{"at": at, "amount": amount} for at, amount in listed.items()]
    return table


def _read(table: Mapping[str, Any], customer: Customer) -> Commitment:
    given = {key: value for key, value in table.items() if value is not None}
    section = Section(given, "commitment", [])
    if not (read := read_commitment(section, values.instant_in(customer.zone))):
        raise InvalidTerms(section.problems)
    return read


def _named(snapshot: Snapshot, customer: str, name: str | None) -> Commitment:
    held = {its.name: its for its in snapshot.stored_account(customer).customer.commitments}
    if name is None and len(held) > 1:
        raise Refused(
            f"{customer} has several commitments: {', '.join(held)}; name one with ", Fields("name")
        )
    if (name := name or next(iter(held), USUAL_NAME)) not in held:
        which = f" named {quoted(name)}{did_you_mean(name, held)}" if held else ""
        raise NotFound(f"{customer} has no commitment{which}")
    return held[name]
