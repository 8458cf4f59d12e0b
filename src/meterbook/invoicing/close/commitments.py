"""What a close does for a customer's commitments: changes, instalments, true-ups and rollovers."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.account import Account
from meterbook.accounts.commitments.model import Instalment
from meterbook.accounts.commitments.steps import Step, instalments_of, steps_of, title_of
from meterbook.accounts.terms import currency_of
from meterbook.catalog.model import Catalog
from meterbook.core.decimals import minus, total
from meterbook.core.instants import EPOCH
from meterbook.core.money import Currency
from meterbook.core.periods import Span, describe
from meterbook.core.tax import Tax
from meterbook.credits.commitment_grants import are_as_agreed, by_step, revisions
from meterbook.credits.grants import Grant
from meterbook.credits.wallets import Wallets
from meterbook.invoicing.close.cutoff import CloseCutoff
from meterbook.invoicing.close.per_subscription import is_manual
from meterbook.invoicing.close.schedule import ALWAYS, Wait
from meterbook.invoicing.documents.inputs import InvoiceInputs, Item
from meterbook.invoicing.documents.invoice import Draft
from meterbook.invoicing.documents.standalone import inputs_of
from meterbook.invoicing.snapshot import Snapshot


class CommitmentCloser:
    """For one account, as the run leaves it. `drafts` are the run's others for it, in order."""

    def __init__(
        self,
        snapshot: Snapshot,
        cutoff: CloseCutoff,
        wallets: Wallets,
        account: Account,
        drafts: Sequence[Draft],
    ) -> None:
        self._snapshot, self._cutoff, self._wallets = snapshot, cutoff, wallets
        self._account, self._customer, self._drafts = account, account.customer, drafts
        self._steps = steps_of(snapshot.catalog, account)
        manual = [is_manual(snapshot, cutoff, self._customer, own) for own in account.subscriptions]
        manual = manual or [cutoff.leaves_to_a_person(snapshot.catalog.policy)]
        self._may_issue = not (self._customer.hold or any(manual))

    def changes(self, tx: Connection) -> Iterator[InvoiceInputs]:
        """Bring the grants in line with the terms, before any other document draws on them."""
        if self._may_issue or self._drafts:
            found = revisions(tx, self._wallets, self._account, self._steps, self._snapshot.now)
            for (_, code), revised in found.items():
                yield self._wallets.paying(self._alone(code), revised)

    def instalments(self) -> Iterator[Draft]:
        """Each is an invoice of its own, which no grant can pay."""
        present = self._cutoff.present(self._snapshot.now)
        held = self._wallets.committed(self._customer.id) if self._may_issue else []
        for grant, step, schedule in _schedules(self._account, self._steps, held):
            title = title_of(step.commitment) if step else grant.title
            if behind := _behind(grant, schedule):
                so_far = total([grant.invoiced, behind])
                words = f"New terms for {title}: its instalments so far come to {so_far:,f}"
                words += f", and {grant.invoiced:,f} has been invoiced"
                yield replace(self._sale(grant, words, behind, None), comes_first=True)
            for place, due in enumerate(schedule, 1):
                if step and (grant.invoiced_through or EPOCH) < due.at <= present:
                    which = f"Instalment {place} of {len(schedule)}" if schedule[1:] else "Payment"
                    term = describe(step.commitment.span, self._customer.zone)
                    yield self._sale(grant, f"{which} for {title}, {term}", due.amount, due.at)

    def _sale(self, grant: Grant, words: str, amount: Decimal, due_at: datetime | None) -> Draft:
        grant, customer = self._wallets.grants[grant.holder][grant.id], self._customer
        through, tax = due_at or grant.invoiced_through, self._tax() if amount > 0 else grant.tax
        invoiced = total([grant.invoiced, amount])
        self._wallets.put(replace(grant, invoiced=invoiced, invoiced_through=through, tax=tax))
        item, currency = Item("prepaid", grant.id, words, amount, tax), Currency.of(grant.currency)
        return Draft(inputs_of(self._snapshot, customer, currency, "prepaid", item, day=due_at))

    def settled_by(self, draft: Draft) -> list[Grant]:
        """The steps whose last period this draft closes, settled."""
        heading = draft.inputs.heading
        ended = [
            grant
            for grant in self._to_settle()
            if grant.currency == heading.currency.code and grant.valid.end <= heading.period.end
        ]
        return [self._settled(grant) for grant in ended if self._last_for(grant) is draft]

    def _last_for(self, grant: Grant) -> Draft | None:
        closing = (
            draft
            for draft in reversed(self._drafts)
            if draft.inputs.purpose == "period"
            and draft.inputs.heading.currency.code == grant.currency
            and draft.inputs.heading.period.overlaps(grant.valid)
        )
        return next(closing, None)

    def settlements(self) -> Iterator[InvoiceInputs]:
        """Of the steps that have ended with no period to close them."""
        grace = self._snapshot.catalog.policy.grace
        for grant in self._to_settle():
            end = grant.valid.end
            if end <= self._account.closed_through or self._cutoff.allows(Span(end, end), grace):
                grant = self._wallets.grants[grant.holder][grant.id]
                yield self._wallets.paying(self._alone(grant.currency), [self._settled(grant)])

    def _to_settle(self) -> list[Grant]:
        held = self._wallets.committed(self._customer.id) if self._may_issue else []
        return list(_to_settle(self._snapshot.catalog, self._account, held))

    def _settled(self, grant: Grant) -> Grant:
        """A true-up keeps the tax rate of the day when it is first worked out."""
        if grant.is_postpaid:
            self._wallets.put(grant := replace(grant, tax=self._tax()))
        return replace(grant, step=grant.step and replace(grant.step, is_settled=True))

    def _tax(self) -> Tax:
        return self._snapshot.taxes.of(self._customer, self._snapshot.now)

    def _alone(self, code: str) -> InvoiceInputs:
        inputs = inputs_of(self._snapshot, self._customer, Currency.of(code), "commitment")
        return replace(inputs, skips_zero=True)


def _schedules(
    account: Account, steps: Sequence[Step], held: Sequence[Grant]
) -> Iterator[tuple[Grant, Step | None, list[Instalment]]]:
    """Each commitment's first step, with its instalments. One that has been removed has none."""
    agreed, zone = {step.key: step for step in steps}, account.customer.zone
    for key, grant in by_step(held).items():
        if not (key.number or key.is_rollover):
            step = agreed.get(key)
            yield grant, step, instalments_of(step.commitment, step.currency, zone) if step else []


def _behind(grant: Grant, schedule: Sequence[Instalment]) -> Decimal:
    """What a change of terms has added to the instalments that were already invoiced."""
    through = grant.invoiced_through or EPOCH
    return minus(total(due.amount for due in schedule if due.at <= through), grant.invoiced)


def _to_settle(catalog: Catalog, account: Account, held: Sequence[Grant]) -> Iterator[Grant]:
    """The steps that may be settled as soon as their time is over."""
    for grant in held:
        if grant.amount and grant.step and not (grant.step.is_settled or grant.step.is_rollover):
            running = (own for own in account.subscriptions if own.open_span.overlaps(grant.valid))
            if all(currency_of(catalog, own).code != grant.currency for own in running):
                yield grant


def waits_for(catalog: Catalog, account: Account, held: Sequence[Grant]) -> Iterator[Wait]:
    if account.customer.hold:  # releasing them is an edit, which the next close looks at
        return
    steps = steps_of(catalog, account)
    if not are_as_agreed(steps, held):
        yield ALWAYS
    for grant, _, schedule in _schedules(account, steps, held):
        if _behind(grant, schedule):
            yield ALWAYS
        elif coming := [due.at for due in schedule if due.at > (grant.invoiced_through or EPOCH)]:
            yield Wait("clock", coming[0])
    for grant in _to_settle(catalog, account, held):
        yield Wait.for_watermark(grant.valid.end, catalog.policy.grace)
