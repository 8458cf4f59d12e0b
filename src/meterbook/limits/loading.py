"""Reads payers from the books, many at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime

from msgspec import Struct, field
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts import account_store
from meterbook.accounts.account import Account
from meterbook.accounts.external_ids import Directory
from meterbook.accounts.terms import Terms, calendar_of, reported_periods
from meterbook.catalog.model import Catalog, Plan, Price
from meterbook.core.instants import EPOCH, FOREVER, MICROSECOND
from meterbook.credits.grants import holder_of
from meterbook.credits.projection import as_agreed, late_periods, open_periods
from meterbook.events.sources import SKEW
from meterbook.events.store.chain import Log
from meterbook.invoicing.default_subscription import offered
from meterbook.invoicing.documents import one_offs
from meterbook.invoicing.documents.one_offs import OneOff
from meterbook.invoicing.snapshot import Snapshot, VersionConflict
from meterbook.limits.payers import Payer
from meterbook.limits.periods import RunningPeriod
from meterbook.metering.live import running_usage
from meterbook.metering.queries import UsageQuery


class Route(Struct, frozen=True, gc=False):
    """Whom a name stands for, and who pays for them."""

    customer: str
    payer: str
    until: datetime = FOREVER


class Step(Struct, frozen=True):
    """How far a tracker has followed the books."""

    now: datetime = EPOCH
    cut: int = 0
    turn: int = 0  # of the customers' revisions
    version: int = -1
    catalog: Catalog = field(default_factory=Catalog)


def routes_of(tx: Connection, names: Collection[str], now: datetime) -> dict[str, Route]:
    directory, owners = Directory(tx, names), {}
    for name in names:
        its = directory.owners(name, None)
        owners[name] = its[0] if len(its) == 1 else name
    children = account_store.parents_by_child(tx, set(owners.values()))
    routes = {}
    for name, account in account_store.load_accounts(tx, children).items():
        later = (change.at for change in account.customer.parent_changes if change.at > now)
        routes[name] = Route(name, account.customer.parent_at(now) or name, next(later, FOREVER))
    return {name: routes.get(owner) or Route(owner, owner) for name, owner in owners.items()}


def load_payers(
    log: Log, names: Collection[str], step: Step, is_followed: Callable[[Payer], bool]
) -> dict[str, Payer]:
    """Those who are followed come with their usage up to the step's cut."""
    snapshot = replace(Snapshot.take(log, names), now=(now := step.now))
    if snapshot.version == step.version:  # rating is quicker where payers share a plan's object
        snapshot = replace(snapshot, catalog=step.catalog)
    catalog, stored = snapshot.catalog, snapshot.stored_accounts
    present = {
        name: [its.child for its in account.customer.children if its.span.holds(now)]
        for name, account in stored.items()
    }
    with log.database.read() as tx:
        children = account_store.load_accounts(tx, {n for its in present.values() for n in its})

    def payer_of(account: Account) -> Payer:
        theirs = {name: children[name].customer for name in present.get(account.customer.id, ())}
        return Payer.of(catalog, _with_default(catalog, account, now), theirs, now)

    payers = {name: payer_of(snapshot.stored_account(name)) for name in names}
    followed = {name for name, payer in payers.items() if is_followed(payer)}
    if by_default := {
        name for name in followed if name not in stored or not stored[name].subscriptions
    }:
        begun = snapshot.accounts(among=by_default)
        payers |= {name: payer_of(begun[name]) for name in by_default if name in begun}
    if followed:
        own = {name: payers[name].account for name in followed}
        some = replace(snapshot, stored_accounts=own, customers=followed)
        payers |= {its.customer.id: its for its in _with_usage(some, payers, step.cut)}
        with log.database.read() as tx:  # a close in between would count usage twice, or not at all
            if snapshot.in_conflict(tx, followed):
                raise VersionConflict
    return payers


def _with_default(catalog: Catalog, account: Account, now: datetime) -> Account:
    """As it would begin if their first event came now."""
    if account.subscriptions or not (default := catalog.default_subscription):
        return account
    offer = offered(default, account.customer)
    period = calendar_of(catalog, account.customer, offer).period_at(max(now, offer.start))
    return replace(account, subscriptions=(replace(offer, start=max(offer.start, period.start)),))


def _with_usage(snapshot: Snapshot, payers: dict[str, Payer], cut: int) -> Iterator[Payer]:
    catalog, until = snapshot.catalog, snapshot.now + SKEW + MICROSECOND
    begun = [
        (own.key, _without_later_changes(terms, snapshot.now))
        for account in snapshot.stored_accounts.values()
        for own in account.subscriptions
        for terms in reported_periods(catalog, account.customer, own, until)
    ]
    periods, queries = open_periods(snapshot, begun), []
    for period in periods:
        query = UsageQuery.of(period.terms, boundaries=period.boundaries)
        quotas = (name for its in payers[query.customer].every_limit for name in its.quotas)
        queries.append(
            replace(query, meters={**query.meters, **{n: catalog.meters[n] for n in quotas}})
        )
    running, by_payer = dict(running_usage(snapshot.view.database, queries, cut)), defaultdict(list)
    for number, period in enumerate(periods):
        by_payer[period.terms.customer].append(RunningPeriod(period, running[number]))
    found = [replace(payers[name], periods=by_payer[name]) for name in snapshot.stored_accounts]
    yield from (payer for payer in found if not payer.needs_credit)
    yield from _with_credit(snapshot, [payer for payer in found if payer.needs_credit])


def _without_later_changes(terms: Terms, now: datetime) -> Terms:
    """A change that is yet to come may be taken back, so its fee and its credit do not count."""
    begun = [part for part in terms.slices if part.span.start <= now]
    if not (begun and (later := terms.slices[len(begun) :])):
        return terms
    last = begun[-1]
    goes_on = (
        replace(last, span=its.span, plan=_no_more_than(last.plan, its.plan)) for its in later
    )
    return replace(terms, slices=(*begun, *goes_on))


def _no_more_than(plan: Plan, following: Plan) -> Plan:
    """Credit or an allowance that is going to be taken away must not be spent."""
    credit, next_credit = plan.credit, following.credit
    if not (credit and next_credit and credit.scope == next_credit.scope):
        credit = None
    elif next_credit.amount < credit.amount:
        credit = replace(credit, amount=next_credit.amount)

    def lesser(price: Price) -> Price:
        same = (its.included for its in following.prices if its.is_for_same_usage(price))
        included = next(same, None)
        return replace(
            price, included=price.included and included and min(price.included, included)
        )

    return replace(plan, credit=credit, prices=tuple(map(lesser, plan.prices)))


def _with_credit(snapshot: Snapshot, payers: Sequence[Payer]) -> Iterator[Payer]:
    if not payers:
        return
    accounts = {payer.customer.id: payer.account for payer in payers}
    snapshot = replace(snapshot, stored_accounts=accounts, customers=set(accounts))
    late = defaultdict(list)
    for period in late_periods(snapshot):
        late[period.terms.customer].append(period)
    terms = {
        name: [*(its.terms for its in late[name]), *(its.terms for its in payer.periods)]
        for name, payer in zip(accounts, payers, strict=True)
    }
    since = min((its.period.start for own in terms.values() for its in own), default=snapshot.now)
    with snapshot.view.database.read() as tx:
        wallets, interims = as_agreed(tx, snapshot, since), defaultdict[str, list[OneOff]](list)
        for one_off in one_offs.waiting(tx, accounts):
            interims[one_off.customer] += [one_off] * bool(one_off.interim)
    for name, payer in zip(accounts, payers, strict=True):
        own = wallets.of({holder_of(its) for its in terms[name]})
        yield replace(payer, wallets=own, late=late[name], interims=interims[name])
