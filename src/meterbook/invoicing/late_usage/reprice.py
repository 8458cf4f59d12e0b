"""Gives a closed period today's terms, for a contract amendment that was missed."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts import account_store
from meterbook.accounts.account import Account, Coverage
from meterbook.accounts.checks import problems_of
from meterbook.accounts.terms import (
    calendar_of,
    chosen_plans,
    credit_ends,
    meters_of,
    price_changes_in,
    slices_of,
    unpooled_of,
)
from meterbook.core import names
from meterbook.core.decimals import ZERO, plain
from meterbook.core.errors import Fields, InvalidTerms, Refused
from meterbook.core.instants import rfc3339
from meterbook.events import deletions, shown
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.closed_periods import ClosedPeriod, Superseded
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.late_usage import reviews
from meterbook.invoicing.late_usage.rerating import Rerating, rerate
from meterbook.invoicing.snapshot import Snapshot, retry_on_conflict
from meterbook.rating.adjustments import differences, repriced
from meterbook.rating.lines import Line


class Repriced(Struct, frozen=True):
    invoice: str
    customer: str
    period_start: datetime
    period: str
    currency: str
    billed: Decimal
    rated: Decimal
    due: Decimal
    lines: Sequence[Line]
    confirmed: bool


def reprice(
    log: Log,
    number: str,
    too_old: bool,
    confirm: bool,
    reason: str | None,
    subscription: int | None,
) -> Repriced:
    why = names.reason(reason) if confirm else None
    with log.database.read() as tx:
        document = _section(invoices.find(tx, number), subscription)
    customer, start = document.invoice.customer, document.own_rated_period().terms.period.start

    def attempt() -> Repriced:
        snapshot = Snapshot.take(log, [customer])
        with log.database.read() as tx:
            old = closed_periods.find(tx, (document.subscription_id, start))
            deletions.refuse_sealed(tx, [old.terms])
        account, new = _under_todays_terms(snapshot, old)
        if too_old and old.age_cut is not None:
            new = replace(new, age_cut=snapshot.head.seq)
        before, after = rerate(snapshot.view, [old, new])
        _check_nothing_is_lost(before, after)
        terms = new.terms
        lines = differences(old.billed, after.rating.lines, repriced(old.billed_terms, terms))
        figures = old.billed_amount, after.rating.amount, after.due
        result = Repriced(
            old.invoice,
            customer,
            terms.period.start,
            terms.label,
            terms.currency.code,
            *figures,
            lines,
            confirm,
        )
        subject = f"reprice {document.subscription_id} {rfc3339(start)} {too_old=}"
        if not confirm:
            shown.remember(log, subject, after.due)
        else:
            with log.database.write() as tx:
                snapshot.check(tx, [customer])
                if (seen := shown.last(tx, subject, log.actor, Decimal)) not in (None, after.due):
                    raise Refused(
                        f"repricing {number} now makes {plain(after.due)} {result.currency} due,"
                        f" and {seen} was shown; look at it again without ",
                        Fields("confirm"),
                    )
                shown.forget(tx, subject)
                summary = (
                    f"repriced {customer}, {terms.label}: {plain(after.due)} {result.currency}"
                )
                seq = log.decide(
                    tx, "period.reprice", summary, why, invoice=old.invoice, too_old=too_old
                )
                earlier = (*old.superseded, Superseded(seq, old.terms, old.age_cut))
                decided = replace(
                    new, approved=after.due, unreviewed=ZERO, settled_cut=snapshot.head.seq
                )
                closed_periods.save(tx, [replace(decided, pending=True, superseded=earlier)])
                account_store.save_accounts(tx, [account])
                reviews.bring_up_to_date(tx, snapshot, {old.key}, [])
        return result

    return retry_on_conflict(attempt)


def _section(document: Document, subscription: int | None) -> Document:
    sections = document.sections
    if len(found := [its for its in sections if subscription in (None, its.subscription_id)]) != 1:
        listed = ", ".join(str(section.subscription_id) for section in sections)
        raise Refused(
            f"{document.invoice.number} is for the subscriptions {listed}; name one with ",
            Fields("subscription"),
        )
    return found[0]


def _under_todays_terms(snapshot: Snapshot, period: ClosedPeriod) -> tuple[Account, ClosedPeriod]:
    catalog, frozen = snapshot.catalog, period.terms
    account = snapshot.stored_accounts[frozen.customer]
    (subscription,) = (
        subscription
        for subscription in account.subscriptions
        if subscription.id == period.subscription_id
    )
    for _, plan in chosen_plans(subscription, frozen.period):
        if plan not in catalog.plans:
            raise Refused(f"the catalog no longer has the plan {plan}")
    slices = slices_of(catalog, account.customer, subscription, frozen.period)
    was = frozen.currency, frozen.slices[-1].plan.interval
    if any((part.plan.currency, part.plan.interval) != was for part in slices):
        raise Refused("today's plan has another currency or interval than the period had")
    # The tax rate stays: what was already billed bore it.
    discount = subscription.discount_at(frozen.period.start)
    terms = replace(frozen, slices=slices, meters=meters_of(catalog, slices), discount=discount)
    terms = replace(
        terms,
        price_changes=price_changes_in(slices, account.customer.zone),
        credit_ends=credit_ends(calendar_of(catalog, account.customer, subscription), slices),
        children=(children := account.customer.children_in(frozen.period)),
        unpooled=unpooled_of(account.customer) if children else (),
    )
    if slices[-1].plan.prices_include_tax != frozen.prices_include_tax:
        raise Refused("today's plan differs from the period's in prices_include_tax")
    others = snapshot.taxes.on(terms, account.customer).category_taxes
    terms = replace(terms, category_taxes=others | frozen.category_taxes)
    progress = subscription.progress
    covered = (
        *(Coverage(part.span, part.plan.meters) for part in slices),
        *(progress.covered if progress else ()),
    )
    widened = replace(subscription, progress=progress and replace(progress, covered=covered))
    held = tuple(widened if held is subscription else held for held in account.subscriptions)
    if problems := problems_of(catalog, account := replace(account, subscriptions=held), None):
        raise InvalidTerms(problems)
    return account, replace(period, terms=terms)


def _check_nothing_is_lost(before: Rerating, after: Rerating) -> None:
    """Usage that the new terms cannot read or price would be credited as if it had not happened."""

    def left_out(rerating: Rerating, meter: str) -> int:
        if (usage := rerating.measured.usage.get(meter)) is None:
            return 0
        return usage.unreadable + len(rerating.rating.unpriced.get(meter, ()))

    if lost := [
        meter
        for meter in after.period.terms.meters
        if left_out(after, meter) > left_out(before, meter)
    ]:
        raise Refused(f"today's terms cannot read or price all the period's {', '.join(lost)}")
