"""The last step before a close run's drafts are numbered: one-offs join them, grants pay, and
credits are kept within their charges.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.account import Account
from meterbook.core.money import Currency
from meterbook.credits import grants
from meterbook.credits.grants import Holder, Purses
from meterbook.invoicing.close.cutoff import Horizon
from meterbook.invoicing.documents import one_offs
from meterbook.invoicing.documents.credit_notes import Crediting
from meterbook.invoicing.documents.invoice import Draft, Invoice
from meterbook.invoicing.documents.one_offs import OneOff
from meterbook.invoicing.documents.standalone import basis_of, coming_currencies
from meterbook.invoicing.snapshot import Snapshot


class Finishing:
    """`accounts` are as the run leaves them, and `drafts` in the order of their numbers."""

    def __init__(
        self,
        tx: Connection,
        snapshot: Snapshot,
        horizon: Horizon,
        accounts: Mapping[str, Account],
        drafts: Sequence[Draft],
    ) -> None:
        billed = {one.invoice.customer for one in drafts}
        if billed:
            one_offs.check(tx, billed)
        self._purses = Purses.of(grants.load(tx, customers=billed))
        self._one_offs = one_offs.waiting(tx, accounts)
        waiting: dict[Holder, list[OneOff]] = defaultdict(list)
        for one in self._one_offs:
            waiting[one.customer, one.currency].append(one)
        self.drafts, crediting = [], Crediting(tx)
        for draft in drafts:
            basis, customer = self._purses.paying(tx, draft.basis), draft.invoice.customer
            if (basis.purpose == "period" or basis.advance) and (
                joining := waiting.pop((customer, draft.invoice.currency), None)
            ):
                items = tuple(one.item(accounts[customer].customer) for one in joining)
                basis = replace(basis, items=(*basis.items, *items))
            basis = crediting.settled(basis)
            finished = draft if basis is draft.basis else Draft.of(basis)
            self.drafts += [] if _says_nothing(finished) else [finished]
        if horizon.leaves_to_a_person(snapshot.catalog.policy):
            return
        for (customer, code), stranded in waiting.items():
            details, held = accounts[customer].customer, accounts[customer].subscriptions
            if not details.hold and code not in coming_currencies(snapshot.catalog, held):
                items = tuple(one.item(details) for one in stranded)
                alone = basis_of(snapshot, details, Currency.of(code), "one_off", *items)
                self.drafts.append(Draft.of(alone))

    def save(self, tx: Connection, issued: Sequence[Invoice]) -> None:
        self._purses.save(tx)
        one_offs.mark_billed(tx, self._one_offs, issued)


def _says_nothing(draft: Draft) -> bool:
    """As when usage has moved out of a grant's time, and the grant is spent either way."""
    unchanged = (
        (one.rated, one.months) == (one.billed, one.billed_months) for one in draft.basis.postings
    )
    return draft.basis.purpose == "amendment" and not draft.invoice.lines and all(unchanged)
