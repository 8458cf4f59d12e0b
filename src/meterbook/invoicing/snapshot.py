"""One consistent picture of the books, for work that is done outside the write lock."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Set
from datetime import datetime
from functools import cached_property
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts import account_store, external_ids
from meterbook.accounts.account import Account, Customer
from meterbook.accounts.taxes import Taxes
from meterbook.accounts.terms import Terms, reported_periods
from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog
from meterbook.core.errors import Unavailable
from meterbook.core.instants import EPOCH, FOREVER, MICROSECOND, to_micros
from meterbook.events import sources
from meterbook.events.store import chain, changes
from meterbook.events.store.chain import Head, Log
from meterbook.events.store.view import View
from meterbook.events.watermark import Positions
from meterbook.invoicing import closed_periods
from meterbook.invoicing.closed_periods import ClosedPeriod, PeriodKey
from meterbook.invoicing.default_subscription import ended_by_link, with_defaults

T = TypeVar("T")

ATTEMPTS = 20


class VersionConflict(Exception):
    """Another writer changed what a piece of work was based on. It must start again."""


class Snapshot(Struct, frozen=True, dict=True):
    now: datetime
    head: Head
    view: View
    version: int
    catalog: Catalog
    stored_accounts: dict[str, Account]  # without default subscriptions that have no invoice yet
    linked: frozenset[str]  # names that have become external ids of other customers
    positions: Positions
    customers: Collection[str] | None = None  # those whom it is about; None is everyone

    @classmethod
    def take(cls, log: Log, customers: Collection[str] | None = None) -> "Snapshot":
        # The clock first: an idle source must not seem further on than the snapshot can know.
        now = log.now()
        with log.database.read() as tx:
            head = chain.head_of(tx)
            return cls(
                now,
                head,
                View(log.database, head.seq),
                catalog_store.catalog_version(tx),
                catalog_store.current_catalog(tx),
                account_store.load_accounts(tx, customers),
                external_ids.linked(tx, customers),
                sources.positions(tx, now),
                customers,
            )

    @classmethod
    def with_payers(cls, log: Log, customers: Collection[str] | None) -> "Snapshot":
        """Of some customers, and of every parent that they have had."""
        with log.database.read() as tx:
            parents = account_store.parents_by_child(tx, customers or ())
        return cls.take(log, customers and {*customers}.union(*parents.values()))

    @classmethod
    def as_of(cls, log: Log, time: datetime) -> "Snapshot":
        """The log, catalog and accounts as they were. It has no sources, and no checksum."""
        with log.database.read() as tx:
            cut = chain.cut_at(tx, time)
            catalog, accounts = (
                catalog_store.current_catalog(tx, cut),
                account_store.accounts_at(tx, time),
            )
        return cls(
            time,
            Head(cut, "", 0),
            View(log.database, cut),
            0,
            catalog,
            accounts,
            external_ids.claimed_by(account.customer for account in accounts.values()),
            Positions(None, ()),
        )

    @property
    def senders(self) -> set[str]:
        """Those whom it is about, and their children."""
        families = (account.customer.children for account in self.stored_accounts.values())
        return {*(self.customers or ()), *(its.child for family in families for its in family)}

    @cached_property
    def taxes(self) -> Taxes:
        return Taxes(self.catalog)

    def stored_account(self, customer: str) -> Account:
        """A blank one, for a customer who is known only from their events."""
        return self.stored_accounts.get(customer) or Account(Customer(customer))

    def accounts(
        self,
        before: datetime = FOREVER,
        among: Collection[str] | None = None,
        staged: View | None = None,
    ) -> dict[str, Account]:
        """With a default subscription wherever usage before a time calls for one.

        That takes a scan of the log, which `among` can limit to some customers. The events of a
        `staged` backfill count as if they were in the log.
        """
        view, catalog, customers = (
            self.view,
            self.catalog,
            self.customers if among is None else among,
        )
        served = with_defaults(view, catalog, self.stored_accounts, before, customers, staged)
        linked = [served[name] for name in self.linked if name in served]
        return served | ended_by_link(view, catalog, linked)

    def supposing(self, catalog: Catalog, stored_accounts: dict[str, Account]) -> "Snapshot":
        """The same log under other terms."""
        return replace(self, catalog=catalog, stored_accounts=stored_accounts)

    def begun_periods(self, among: Collection[str] | None = None) -> list[tuple[int, Terms]]:
        """Each period that has begun and not closed, with its subscription's id."""
        until = self.now + MICROSECOND
        return [
            (subscription.key, terms)
            for _, account in sorted(self.accounts(among=among).items())
            for subscription in account.subscriptions
            for terms in reported_periods(self.catalog, account.customer, subscription, until)
        ]

    def in_conflict(self, tx: Connection, customers: Collection[str] | None) -> set[str]:
        """Those of the customers, or of all, whose terms or periods have changed since."""
        if catalog_store.catalog_version(tx) != self.version:
            raise VersionConflict
        revisions = account_store.revisions(tx, customers)
        return {
            customer
            for customer in (revisions if customers is None else customers)
            if revisions.get(customer, 0) != self.stored_account(customer).revision
        }

    def check(self, tx: Connection, customers: Collection[str]) -> None:
        if self.in_conflict(tx, customers):
            raise VersionConflict

    def touched_periods(self) -> dict[PeriodKey, ClosedPeriod]:
        """The closed periods whose events may have changed since a run last examined them."""
        watches: dict[str, changes.Watch] = {}
        for account in (its for its in self.stored_accounts.values() if its.closed_through > EPOCH):
            watch = changes.Watch(account.examined, to_micros(account.closed_through))
            for name in (account.customer.id, *(its.child for its in account.customer.children)):
                other = watches.get(name, watch)
                watches[name] = changes.Watch(
                    min(watch.after, other.after), max(watch.before, other.before)
                )
        touched = self.with_parents(changes.touched(self.view, watches))
        with self.view.database.read() as tx:
            return closed_periods.load_touched(tx, touched)

    def with_parents(self, touched: Mapping[str, Set[T]]) -> dict[str, set[T]]:
        """What touches a child touches their parents. It leaves out customers who are not in it."""
        found = defaultdict(set, {name: {*times} for name, times in touched.items()})
        for name, account in self.stored_accounts.items():
            for child in touched.keys() & {its.child for its in account.customer.children}:
                found[name] |= touched[child]
        return {
            name: its
            for name, its in found.items()
            if self.customers is None or name in self.customers
        }


def retry_on_conflict(work: Callable[[], T]) -> T:
    for _ in range(ATTEMPTS):
        try:
            return work()
        except VersionConflict:
            continue
    raise Unavailable("other writers kept changing the same customers; try again")
