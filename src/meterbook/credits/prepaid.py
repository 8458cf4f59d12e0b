"""What a person does with prepaid money: grant it, and take it back."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import TypedDict, Unpack

from msgspec.structs import replace

from meterbook.accounts.account import Subscription
from meterbook.accounts.families import not_children
from meterbook.accounts.terms import currency_of, slices_of
from meterbook.catalog.credit_terms import (
    USUAL_PRIORITY,
    CreditScope,
    read_credits,
    read_optional_scope,
    read_priority,
)
from meterbook.catalog.section import Section
from meterbook.core import names
from meterbook.core.decimals import ZERO, minus, plain, total
from meterbook.core.errors import Fields, InvalidTerms, Refused, check_options
from meterbook.core.instants import MICROSECOND, When, instant_of, rfc3339
from meterbook.core.money import Currency, percent_of
from meterbook.core.periods import Span, day_of
from meterbook.core.tax import as_added, is_included, tax_on
from meterbook.credits import grants
from meterbook.credits.grants import Grant
from meterbook.credits.statements import GrantStatement, statement
from meterbook.events.store.chain import Log
from meterbook.invoicing.default_subscription import offered
from meterbook.invoicing.documents import invoices, one_offs
from meterbook.invoicing.documents.inputs import Item
from meterbook.invoicing.documents.standalone import (
    Amount,
    UnitOfWork,
    in_unit_of_work,
    inputs_of,
    money,
    parent_of,
)
from meterbook.invoicing.idempotency import IdempotencyKey
from meterbook.ledger import journal
from meterbook.payments.bad_debts import follow_credits
from meterbook.storage import rows, schema


class GrantOptions(TypedDict, total=False):
    """Times with no offset are on the customer's clock."""

    start: When | None  # by default it covers every period that has not closed
    expires: When | None
    free: bool
    carried_over: bool  # it was paid for elsewhere, so it is deferred with no invoice
    currency: str | None
    description: str | None  # on its invoice
    alert_below: Amount | None
    credits: Amount | None  # its size, if it is in credits; the amount is then their price
    usage_only: bool | None
    meters: str | Sequence[str] | None
    where: Mapping[str, str | Sequence[str]] | None
    children: str | Sequence[str] | None  # it pays only for their usage
    priority: int | None  # the lowest pays first
    when_paid: bool | None  # it pays for nothing until its invoice has been paid
    idempotency_key: IdempotencyKey | None


class Prepaid:
    def __init__(self, log: Log) -> None:
        self._log = log

    def add(
        self, customer: str, amount: Amount | None, reason: str, **how: Unpack[GrantOptions]
    ) -> Grant:
        """Unless it is free or carried over, it is invoiced at once.

        One for a child is their parent's, and pays only for that child's usage.
        """
        check_options(how, GrantOptions.__annotations__)
        reason = names.reason(reason)
        customer, words = holder_of(self._log, customer, how), checked_words(amount, how)

        def work(unit: UnitOfWork) -> Grant:
            return grant_credit(self._log, unit, new_grant(unit, amount, reason, how), words)

        return in_unit_of_work(self._log, customer, Grant, work, how.get("idempotency_key"))

    def statement(self, grant: int) -> GrantStatement:
        return statement(self._log, grant)

    def revoke(self, grant: int, reason: str) -> Grant:
        """Take back what is left. If it was paid for, that is refunded on a credit note."""
        reason = names.reason(reason)

        def work(unit: UnitOfWork) -> Grant:
            held = grants.find(unit.tx, grant)
            if not held.is_by_hand:
                raise Refused(f"grant {held.id} is {held.title}; change the terms that give it")
            if not (left := held.balance):
                raise Refused(f"grant {held.id} has nothing left")
            summary = f"revoked grant {held.id} of {held.customer}: {plain(left)} {held.unit}"
            self._log.decide(unit.tx, grants.REVOKING, summary, reason, grant=grant, amount=left)
            so_far = grants.billed_so_far(unit.tx, unit.account)
            ended = replace(held, revoked=total([held.revoked, left]), revoked_after=so_far)
            if refund := ended.refund_since(held):
                _bill(self._log, unit, ended, refund)
            grants.save(unit.tx, [ended])
            return ended

        with self._log.database.read() as tx:
            customer = grants.find(tx, grant).customer
        return in_unit_of_work(self._log, customer, Grant, work)


def holder_of(log: Log, customer: str, how: GrantOptions) -> str:
    """For a child it is their parent, and the options then name the child."""
    if not (parent := parent_of(log, customer, how.get("start"))):
        return customer
    if how.get("children"):
        raise Refused(f"{customer} has no children; {parent} pays for them")
    how["children"] = customer
    return parent


def checked_words(amount: Amount | None, how: GrantOptions) -> str | None:
    """Refuses options that do not go together, and gives the words for the invoice."""
    if how.get("free") and how.get("carried_over"):
        raise Refused("a grant is free or carried over, and not both")
    if how.get("description") and (how.get("free") or how.get("carried_over")):
        raise Refused("a description is for the invoice, and this grant has none")
    if how.get("when_paid") and (how.get("free") or how.get("carried_over")):
        raise Refused("this grant has no invoice, so there is no payment to wait for")
    if amount is None and how.get("credits") is None:
        raise Refused("give ", Fields("amount"), " or ", Fields("credits"))
    if amount is not None and how.get("credits") is not None and how.get("free"):
        raise Refused("free credits have no price, so give no amount")
    return how.get("description") and names.description(how["description"])


def grant_credit(log: Log, unit: UnitOfWork, grant: Grant, words: str | None = None) -> Grant:
    """Store a new grant, and invoice it if it is sold. `words` are for the invoice."""
    grant = _less_included_tax(grant)
    what = f"{plain(grant.amount)} {grant.unit} for {grant.customer}"
    summary = f"{'free ' * grant.free}grant {grant.id}: {what}"
    log.decide(unit.tx, grants.GRANTING, summary, grant.reason, grant=grant)
    journal.book(unit.tx, grant.opening_entries())
    if not (grant.free or grant.carried_over):
        about = words or (grant.in_words(grant.amount) if grant.in_credits else "Prepaid money")
        if grant.expires:
            last_day = day_of(grant.expires - MICROSECOND, unit.account.customer.zone)
            about += f", valid through {last_day}"
        sale = Item("prepaid", grant.id, about, grant.cost or grant.amount, grant.tax)
        sale = replace(sale, tax_amounts=grant.included_tax)
        grant = replace(grant, invoice=_bill(log, unit, grant, sale))
    grants.save(unit.tx, [grant])
    return grant


def _less_included_tax(grant: Grant) -> Grant:
    """Where its price includes tax, only the rest is deferred, and is earned as it is drawn."""
    if grant.free or not is_included(grant.tax):
        return grant
    price = grant.cost or grant.amount
    included = tuple(tax_on(Currency.of(grant.currency), price, grant.tax).values())
    cost = minus(price, total(included))
    return replace(grant, cost=cost, tax=as_added(grant.tax), included_tax=included)


def new_grant(unit: UnitOfWork, amount: Amount | None, reason: str, how: GrantOptions) -> Grant:
    customer, currency = unit.account.customer, unit.currency(how.get("currency"))
    scope, priority, credits = _limits(unit, how)
    size = credits or money(amount or 0, currency)
    nothing, cost = ZERO if credits else currency.round(ZERO), None
    if credits and not how.get("free"):
        cost = money(_price_of(unit, credits, currency) if amount is None else amount, currency)
    start, expires = (
        instant_of(time, customer.zone) if time else None
        for time in (how.get("start"), how.get("expires"))
    )
    start = start or _after_interims(unit, currency)
    start = start or _first_open(
        [
            subscription
            for subscription in unit.account.subscriptions
            if currency_of(unit.snapshot.catalog, subscription) == currency
        ]
    )
    begins = (subscription.open_span.start for subscription in unit.account.subscriptions)
    earliest = start or min(begins, default=unit.snapshot.now)
    if expires and expires <= earliest:
        raise Refused(f"it would cover no period: it must expire after {rfc3339(earliest)}")
    low, so_far = how.get("alert_below"), grants.billed_so_far(unit.tx, unit.account)
    return Grant(
        id=rows.next_id(unit.tx, schema.grants),
        customer=customer.id,
        currency=currency.code,
        free=bool(how.get("free")),
        carried_over=bool(how.get("carried_over")),
        start=start,
        expires=expires,
        whole_periods=False,
        added_after=so_far,
        amount=size,
        cost=cost,
        scope=scope,
        title=f"the credit of {' and '.join(scope.children)}" if scope and scope.children else None,
        priority=priority,
        drawn=nothing,
        expired=nothing,
        revoked=nothing,
        tax=unit.snapshot.taxes.for_account(unit.account, currency, unit.snapshot.now),
        when_paid=bool(how.get("when_paid")),
        unpaid_after=so_far if how.get("when_paid") else None,
        alert_below=(
            currency.round(percent_of(size, grants.LOW_PERCENT))
            if low is None
            else money(low, currency, "amount to alert below", zero=True)
        ),
        added_at=unit.snapshot.now,
        reason=reason,
    )


def _after_interims(unit: UnitOfWork, currency: Currency) -> datetime | None:
    """New credit must not pay again for the usage on an interim invoice."""
    waiting = one_offs.waiting(unit.tx, [unit.account.customer.id])
    times = [its.added_at for its in waiting if its.interim and its.currency == currency.code]
    return min(max(times) + MICROSECOND, unit.snapshot.now) if times else None


def _limits(unit: UnitOfWork, how: GrantOptions) -> tuple[CreditScope | None, int, Decimal | None]:
    """Its scope, its priority, and its size if that is in credits."""
    catalog = unit.snapshot.catalog
    section = Section(
        {**how, "meter": how.get("meters") or None, "child": how.get("children") or None},
        "grant",
        [],
    )
    scope = read_optional_scope(section, "credits" in section)
    priority, credits = section.get("priority", read_priority), section.get("credits", read_credits)
    for problem in catalog.problems_with(scope):
        section.complain(None, problem)
    for problem in not_children(scope, unit.account.customer):
        section.complain("child", problem)
    if section.problems:
        raise InvalidTerms(section.problems)
    return scope, USUAL_PRIORITY if priority is None else priority, credits


def _price_of(unit: UnitOfWork, credits: Decimal, currency: Currency) -> Decimal:
    """At their subscription's rate and discount, as they are now or will be when it starts."""
    catalog, now, customer = unit.snapshot.catalog, unit.snapshot.now, unit.account.customer
    held, default = unit.account.subscriptions, catalog.default_subscription
    rates = set[Fraction]()
    for own in held or ([offered(default, customer)] if default else ()):
        if own.span.holds(at := max(now, own.start)):
            plan = slices_of(catalog, customer, own, Span.at(at))[0].plan
            if plan.credit_rate and plan.currency == currency:
                off = percent_of(plan.credit_rate, own.discount_at(at) or ZERO)
                rates.add(Fraction(plan.credit_rate) - off)
    if len(rates) != 1:
        how_many = "several prices" if rates else "no price"
        raise Refused(
            f"{customer.id} has {how_many} for a credit; give the price of them all with ",
            Fields("amount"),
        )
    return currency.round(Fraction(credits) * rates.pop())


def _first_open(subscriptions: Sequence[Subscription]) -> datetime | None:
    """Where the periods that have not closed begin; None if that is all of them."""
    if not (
        closed := [
            subscription.progress.closed_through
            for subscription in subscriptions
            if subscription.progress
        ]
    ):
        return None
    return min(
        [
            max(closed),
            *(
                subscription.open_span.start
                for subscription in subscriptions
                if not subscription.finished
            ),
        ]
    )


def _bill(log: Log, unit: UnitOfWork, grant: Grant, item: Item) -> str:
    customer, currency = unit.account.customer, Currency.of(grant.currency)
    inputs = inputs_of(unit.snapshot, customer, currency, "prepaid", item)
    number = unit.issue(replace(inputs, amends=grant.invoice))
    follow_credits(log, unit.tx, [invoices.find_intact(unit.tx, number).invoice])
    return number
