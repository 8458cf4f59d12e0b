"""An invoice in mid-period, for spend that has passed a threshold.

It is a payment on account: the period's own invoice lists all the usage, and takes this one off.
"""

from collections.abc import Iterator
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts import account_store
from meterbook.core.decimals import minus, plain, total
from meterbook.core.periods import day_of
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents import one_offs
from meterbook.invoicing.documents.inputs import Heading
from meterbook.invoicing.documents.one_offs import Interim, OneOff
from meterbook.invoicing.documents.standalone import UnitOfWork, inputs_of
from meterbook.limits.payers import Payer
from meterbook.limits.periods import RunningPeriod
from meterbook.storage import rows, schema


class InterimDue(Struct, frozen=True):
    period: RunningPeriod
    amount: Decimal


def interims_due(payer: Payer) -> Iterator[InterimDue]:
    """For the usage that nothing has covered, once that has reached the threshold."""
    for active, period in payer.current:
        threshold = payer.customer.invoice_threshold or active.limits.invoice_threshold
        if threshold and period.terms.policy.issue == "automatic":
            overage, invoiced = payer.overage(period), payer.invoiced(period)
            amount = min(minus(total([period.used, overage]), invoiced), payer.unpaid(period))
            if amount >= threshold:
                yield InterimDue(period, period.terms.currency.round(amount))


def issue_interim(log: Log, unit: UnitOfWork, due: InterimDue) -> str | None:
    """Gives its number; or None if a default subscription's beginning is not yet known."""
    tx, snapshot, customer = unit.tx, unit.snapshot, unit.account.customer
    terms, amount = due.period.terms, due.amount
    if not (subscription_id := due.period.open.subscription_id or _stored_default(unit)):
        return None
    key = rows.next_id(tx, schema.one_offs)
    interim = Interim(subscription_id, terms.period)
    words = (
        f"Usage in {terms.label} through {day_of(snapshot.now, customer.zone)};"
        " the period's invoice will list it and take this off"
    )
    item = interim.item(key, words, amount, snapshot.taxes.on(terms, customer, snapshot.now).tax)
    inputs = inputs_of(snapshot, customer, terms.currency, "interim", item)
    number = unit.issue(replace(inputs, heading=Heading.of(terms), subscription_id=subscription_id))
    deduction = OneOff(
        id=key,
        customer=customer.id,
        currency=terms.currency.code,
        amount=amount.copy_negate(),
        description=Interim.taken_off_as(number),
        added_at=snapshot.now,
        interim=replace(interim, number=number),
    )
    summary = f"interim invoice {number}: {plain(amount)} {terms.currency.code} for {customer.id}"
    log.decide(tx, "one_off.interim", summary, "spend passed the threshold", one_off=deduction)
    one_offs.save(tx, [deduction])
    return number


def _stored_default(unit: UnitOfWork) -> int | None:
    """Storing it fixes where it begins, so no event of an earlier period may still be expected."""
    watermark, grace = unit.snapshot.positions.watermark, unit.snapshot.catalog.policy.grace
    for own in unit.account.subscriptions:
        if own.start == own.default_start or (watermark and own.start + grace <= watermark):
            name = unit.account.customer.id
            stored = account_store.load_accounts(unit.tx, [name])[name]
            saved = account_store.save_accounts(unit.tx, [replace(stored, subscriptions=(own,))])
            account_store.remember(unit.tx, saved, unit.snapshot.now)
            return saved[0].subscriptions[0].id
    return None
