"""Grants and their allocations, as one new document after another leaves them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from datetime import datetime
from decimal import Decimal
from itertools import count

from msgspec.structs import asdict, replace
from sqlalchemy import Connection

from meterbook.accounts import account_store
from meterbook.accounts.account import Account
from meterbook.accounts.terms import Terms
from meterbook.catalog.credit_terms import CreditScope
from meterbook.core import codec
from meterbook.core.decimals import ZERO, minus, summed, total
from meterbook.core.instants import FOREVER
from meterbook.core.money import Currency
from meterbook.credits import drawdown, grants
from meterbook.credits.drawdown import Draw
from meterbook.credits.grants import Grant, Holder
from meterbook.credits.wallet import Allocation, AllocationKey, Charge, Wallet
from meterbook.invoicing.documents.inputs import InvoiceInputs, Item
from meterbook.rating.recurring_credit import CreditKind, credits_of
from meterbook.storage import checked, rows, schema
from meterbook.storage.schema import shares


class Wallets:
    def __init__(self, tx: Connection, customers: Collection[str], since: datetime) -> None:
        """No charge that is to be paid has a period that begins before `since`."""
        self.grants = defaultdict[Holder, dict[int, Grant]](dict)
        self._allocations = defaultdict[Holder, dict[AllocationKey, Allocation]](dict)
        self._changed_grants: dict[int, Grant] = {}
        self._changed_allocations: dict[tuple[Holder, AllocationKey], Allocation] = {}
        self._ids = count(rows.next_id(tx, schema.grants) if customers else 0)
        self._committed = defaultdict[str, dict[int, Holder]](dict)
        found = grants.load(tx, grants.since(since), customers=customers)
        # A change to a commitment, or to what rolls over, may draw any of their periods again.
        whole = {grant.customer for grant in found if grant.step}
        whole.update(account_store.with_commitments(tx, customers))
        for grant in (*found, *grants.load(tx, ~grants.since(since), customers=whole)):
            self._hold(grant)
        others = {customer for customer, _ in self.grants} - whole
        for row in (
            *checked.rows_of(tx, shares, shares.c.ends_at > since, customers=others),
            *checked.rows_of(tx, shares, customers=whole),
        ):
            allocation = codec.decode(row.body, Allocation)
            self._allocations[row.customer, row.currency][allocation.charge.key] = allocation

    def of(self, holders: Collection[Holder]) -> "Wallets":
        """A copy with only these, on which payments can be tried."""
        other = copy(self)
        other.grants = defaultdict(dict, {its: {**self.grants[its]} for its in holders})
        other._allocations = defaultdict(dict, {its: {**self._allocations[its]} for its in holders})
        other._changed_grants, other._changed_allocations = {}, {}
        other._committed = defaultdict(dict)
        return other

    def paying(self, inputs: InvoiceInputs, revised: Sequence[Grant] = ()) -> InvoiceInputs:
        """With the wallet that pays for it, and any refund or true-up that this changes."""
        holder = inputs.heading.holder
        revised = list(revised)
        for rated in inputs.rated_periods:
            revised += self.add_plan_credit(inputs.subscription_id, rated.terms, inputs.issued_at)
        if holder not in self.grants or not (
            wallet := self.wallet_for(holder, inputs.parts, revised)
        ):
            return inputs
        return self._with_wallet(inputs, wallet)

    def drawing_again(
        self, inputs: InvoiceInputs, charges: Sequence[Charge], only_those: bool = False
    ) -> InvoiceInputs:
        """For a document that bills nothing: what grants now pay of charges, and of later ones."""
        holder = inputs.heading.holder
        if holder not in self.grants or not (wallet := self.wallet_for(holder, charges)):
            return inputs
        if only_those:
            keys = {charge.key for charge in charges}
            own = tuple(its for its in wallet.allocations if its.charge.key in keys)
            wallet = replace(wallet, allocations=own)
        return self._with_wallet(inputs, wallet)

    def try_paying(self, holder: Holder, charges: Sequence[Charge]) -> Decimal:
        """What overage and true-ups add to a document with the charges, less what grants pay."""
        if not (before := self.wallet_for(holder, charges)):
            return ZERO
        held, currency = dict(self.grants[holder]), Currency.of(holder[1])
        self.keep(holder, after := drawdown.pay(before, charges, currency))
        items = _consequences(held, self.grants[holder].values())
        paid = total(draw.amount for draw in drawdown.draws(before, after))
        return minus(total(total(item.tax_amounts, item.amount) for item in items), paid)

    def mark_voided(
        self,
        holder: Holder,
        amounts: Mapping[AllocationKey, dict[str, Decimal]],
        charges: Sequence[Charge],
        draws: Iterable[Draw],
    ) -> None:
        """All are the void invoice's own. It counts toward a commitment as it did when issued."""
        free = (its for its in draws if not (its.grant.is_spend or its.is_overage))
        not_spent = summed(*({its.charge.key: its.amount} for its in free))
        for key, old in self._known(holder, amounts):
            rises = (its for its in charges if its.key == key and its.before < its.after)
            more = max(ZERO, min(not_spent.get(key, ZERO), total(amounts[key].values())))
            new = replace(
                old,
                voided=summed(old.voided, amounts[key]),
                voided_between=(*old.voided_between, *((its.before, its.after) for its in rises)),
                voided_not_spent=total([old.voided_not_spent, more]),
            )
            self._put_allocation(holder, new)

    def mark_credited(self, holder: Holder, items: Iterable[Item], is_undone: bool = False) -> None:
        """`items` are those of credit notes. A void of their invoice takes their place."""
        against = ((its.against, its.amount) for its in items if its.kind == "manual")
        amounts = summed(
            *(
                {(key.period_start, key.id, key.plan or ""): amount}
                for key, amount in against
                if key and key.period_start
            )
        )
        for key, old in self._known(holder, amounts):
            # Any more than is left to the customer was a credit of overage.
            given = min(minus(ZERO, amounts[key]), old.left_to_customer)
            change = amounts[key] if is_undone else given
            credited = max(ZERO, total([old.credited, change]))
            self._put_allocation(holder, replace(old, credited=credited))

    def retax(self, holder: Holder, charges: Mapping[AllocationKey, Charge]) -> None:
        for key, old in self._known(holder, charges):
            taxes = {name: its.tax for name, its in charges[key].by_category.items()}
            self._put_allocation(holder, replace(old, charge=old.charge.with_taxes(taxes)))

    def _known(
        self, holder: Holder, keys: Iterable[AllocationKey]
    ) -> list[tuple[AllocationKey, Allocation]]:
        known = self._allocations[holder]
        return [(key, known[key]) for key in keys if key in known]

    def _put_allocation(self, holder: Holder, allocation: Allocation) -> None:
        key = allocation.charge.key
        self._allocations[holder][key] = self._changed_allocations[holder, key] = allocation

    def _with_wallet(self, inputs: InvoiceInputs, wallet: Wallet) -> InvoiceInputs:
        holder = inputs.heading.holder
        inputs, before = replace(inputs, wallet=wallet), dict(self.grants[holder])
        self.keep(holder, inputs.wallet_after)
        items = tuple(_consequences(before, self.grants[holder].values()))
        return replace(inputs, items=(*inputs.items, *items)) if items else inputs

    def committed(self, customer: str) -> list[Grant]:
        """The grants of their commitments."""
        return [
            self.grants[holder][key] for key, holder in self._committed.get(customer, {}).items()
        ]

    def by_id(self) -> dict[int, Grant]:
        return {key: grant for held in self.grants.values() for key, grant in held.items()}

    def new_id(self) -> int:
        return next(self._ids)

    def add_plan_credit(self, subscription_id: int, terms: Terms, now: datetime) -> list[Grant]:
        """Add the grants that a period's plans bring. Gives those that a repricing changes."""
        due, holder = credits_of(terms), grants.holder_of(terms)
        revised = []
        for grant in self.grants.get(holder, {}).values():
            if (grant.subscription_id, grant.start) == (subscription_id, terms.period.start):
                kind = CreditKind(grant.scope or CreditScope(), grant.priority, grant.valid.end)
                if (amount := due.pop(kind, ZERO)) != grant.amount:
                    revised.append(replace(grant, amount=amount))
        for kind, amount in due.items():
            nothing = ZERO if kind.scope.in_credits else terms.currency.round(ZERO)
            self.put(
                Grant(
                    id=self.new_id(),
                    customer=terms.customer,
                    currency=terms.currency.code,
                    subscription_id=subscription_id,
                    title=" of ".join(["the credit", *kind.scope.children]) + f" for {terms.label}",
                    reason="it comes with the plan",
                    free=True,
                    start=terms.period.start,
                    **kind._asdict(),
                    amount=amount,
                    drawn=nothing,
                    expired=nothing,
                    revoked=nothing,
                    alert_below=nothing,
                    tax=None,
                    added_at=now,
                )
            )
        return revised

    def expire_plan_credit(self, accounts: Mapping[str, Account]) -> None:
        """It was free, so it need not wait for late usage, which can always bring it back."""
        for grant in [grant for held in self.grants.values() for grant in held.values()]:
            if grant.subscription_id is not None and grant.balance:
                own = [
                    subscription.open_span
                    for subscription in accounts[grant.customer].subscriptions
                    if subscription.id in (grant.subscription_id, None)
                ]
                if not any(map(grant.valid.overlaps, own)):
                    self.put(replace(grant, expired=total([grant.expired, grant.balance])))

    def put(self, grant: Grant) -> None:
        self._hold(grant)
        self._changed_grants[grant.id] = grant

    def _hold(self, grant: Grant) -> None:
        self.grants[grant.holder][grant.id] = grant
        if grant.step:
            self._committed[grant.customer][grant.id] = grant.holder

    def add_charges(self, holder: Holder, charges: Iterable[Charge]) -> None:
        """Those that were billed when no grant could pay for them, and that one now may."""
        known = self._allocations[holder]
        for charge in (charge for charge in charges if charge.key not in known):
            self._put_allocation(holder, Allocation(charge))

    def wallet_for(
        self, holder: Holder, charges: Sequence[Charge], revised: Sequence[Grant] = ()
    ) -> Wallet | None:
        """All that the charges could change; None if no grant has a part in them."""
        held, known = self.grants[holder], self._allocations[holder]
        # A period that has been cut short may have left the time of a grant that paid ahead for it.
        starts = [
            charge.period.start
            for charge in charges
            if charge.key in known or any(grant.may_pay(charge) for grant in held.values())
        ]
        starts += (its.valid.start for grant in revised for its in (grant, held[grant.id]))
        since = FOREVER
        while (earliest := min(starts, default=since)) < since:
            since = earliest
            later = [old for old in known.values() if old.charge.period.end > since]
            every = [*charges, *(old.charge for old in later)]
            paying = {key for old in later for key in (*old.drawn, *old.overage)}
            paying.update(grant.id for grant in revised)
            paying.update(key for key in held if any(map(held[key].may_pay, every)))
            # What one of these leaves may roll over, and so change all that the rollover has paid.
            steps = [grant.step for grant in (*revised, *map(held.__getitem__, paying))]
            paying.update(rollovers := [s.rolls_into for s in steps if s and s.rolls_into])
            starts += (held[key].valid.start for key in rollovers)
        if not starts:
            return None
        return Wallet(
            tuple(held[key].for_a_document for key in sorted(paying)),
            tuple(later),
            redraws=True,
            revised=tuple(grant.for_a_document for grant in revised),
        )

    def allocations_of(self, holder: Holder) -> Collection[Allocation]:
        return self._allocations[holder].values()

    def keep(self, holder: Holder, after: Wallet) -> None:
        held, known = self.grants[holder], self._allocations[holder]
        for paying in after.grants:
            if (grant := replace(held[paying.id], **asdict(paying))) != held[grant.id]:
                self.put(grant)
        for allocation in after.allocations:
            if allocation != known.get(allocation.charge.key):
                self._put_allocation(holder, allocation)

    def save(self, tx: Connection) -> None:
        grants.save(tx, self._changed_grants.values())
        stored = [
            {
                "customer": customer,
                "currency": currency,
                "starts_at": start,
                "subscription_id": subscription_id,
                "plan": plan,
                "ends_at": allocation.charge.period.end,
                "body": codec.encode(allocation),
            }
            for ((customer, currency), (start, subscription_id, plan)), allocation in (
                self._changed_allocations.items()
            )
        ]
        checked.put(tx, shares, stored)


def _consequences(before: Mapping[int, Grant], after: Iterable[Grant]) -> Iterator[Item]:
    """Refunds and true-ups were of what each grant seemed to have left."""
    for grant in after:
        if grant.is_postpaid and (more := minus(grant.expired, before[grant.id].expired)):
            words = "Change in the true-up" if before[grant.id].expired else "True-up"
            words += f" of {grant.title}: {grant.drawn:,f} of {grant.amount:,f} was used"
            yield Item("true_up", grant.id, words, more, grant.tax)
        if refund := grant.refund_since(before[grant.id]):
            words = "Refund of what went back to prepaid credit that had ended"
            if total(refund.tax_amounts, refund.amount) > 0:
                words = "Prepaid credit that had been refunded, and that late usage has used"
            yield replace(refund, description=words)
