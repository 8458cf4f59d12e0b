"""The last step before a close run's drafts are numbered: one-offs join them, grants pay, and
credits are kept within their charges.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.account import Account
from meterbook.core.instants import FOREVER
from meterbook.core.money import Currency
from meterbook.credits.grants import Holder
from meterbook.credits.wallets import Wallets
from meterbook.invoicing.close.cutoff import CloseCutoff
from meterbook.invoicing.documents import one_offs
from meterbook.invoicing.documents.credit_notes import Crediting
from meterbook.invoicing.documents.invoice import Draft, Invoice
from meterbook.invoicing.documents.one_offs import OneOff
from meterbook.invoicing.documents.standalone import coming_currencies, inputs_of
from meterbook.invoicing.snapshot import Snapshot


class Finishing:
    """`accounts` are as the run leaves them, and `drafts` in the order of their numbers."""

    def __init__(
        self,
        tx: Connection,
        snapshot: Snapshot,
        cutoff: CloseCutoff,
        accounts: Mapping[str, Account],
        drafts: Sequence[Draft],
    ) -> None:
        billed = {draft.customer for draft in drafts}
        if billed:
            one_offs.check(tx, billed)
        since = min((draft.inputs.earliest for draft in drafts), default=FOREVER)
        self._wallets = Wallets(tx, billed, since)
        self._one_offs = one_offs.waiting(tx, accounts)
        waiting: dict[Holder, list[OneOff]] = defaultdict(list)
        for one_off in self._one_offs:
            waiting[one_off.customer, one_off.currency].append(one_off)
        self.drafts, crediting = [], Crediting(tx)
        for draft in drafts:
            inputs, customer = self._wallets.paying(draft.inputs), draft.customer
            if (inputs.purpose == "period" or inputs.advance_after) and (
                joining := waiting.pop((customer, inputs.heading.currency.code), None)
            ):
                items = tuple(one_off.item(accounts[customer].customer) for one_off in joining)
                inputs = replace(inputs, items=(*inputs.items, *items))
            inputs = crediting.settled(inputs)
            finished = draft if inputs is draft.inputs else Draft(inputs)
            self.drafts += [] if _says_nothing(finished) else [finished]
        self._wallets.expire_plan_credit(accounts)
        if cutoff.leaves_to_a_person(snapshot.catalog.policy):
            return
        for (customer, code), stranded in waiting.items():
            details, held = accounts[customer].customer, accounts[customer].subscriptions
            if not details.hold and code not in coming_currencies(snapshot.catalog, held):
                items = tuple(one_off.item(details) for one_off in stranded)
                alone = inputs_of(snapshot, details, Currency.of(code), "one_off", *items)
                self.drafts.append(Draft(alone))

    def save(self, tx: Connection, issued: Sequence[Invoice]) -> None:
        self._wallets.save(tx)
        one_offs.mark_billed(tx, self._one_offs, issued)


def _says_nothing(draft: Draft) -> bool:
    """As when usage has moved out of a grant's time, and the grant is spent either way."""
    unchanged = (
        (rated.rated, rated.months) == (rated.billed, rated.billed_months)
        for rated in draft.inputs.rated_periods
    )
    return draft.inputs.purpose == "amendment" and not draft.invoice.lines and all(unchanged)
