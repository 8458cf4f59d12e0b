"""Grants that pay for nothing until their own invoice has been paid."""

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts import account_store
from meterbook.credits import grants
from meterbook.events.store.chain import Log
from meterbook.payments import receivables


def follow_payments(log: Log, tx: Connection, customer: str) -> None:
    """Let each be used if its invoice is paid, and stop it again if the money has gone back."""
    for grant in grants.load(tx, customers=[customer]):
        if not (grant.when_paid and grant.balance):
            continue
        is_open = receivables.find(tx, str(grant.invoice), log.now()).open > 0
        if is_open == grant.awaits_payment:
            continue
        so_far = grants.billed_so_far(tx, account_store.load_accounts(tx, [customer])[customer])
        # What was billed while it waited has been invoiced in money, and stays so.
        added_after = grant.added_after if is_open or grant.drawn else so_far
        grants.save(
            tx, [replace(grant, unpaid_after=so_far if is_open else None, added_after=added_after)]
        )
        kind, what = (
            ("prepaid.suspend", "is unpaid again")
            if is_open
            else ("prepaid.release", "has been paid for")
        )
        log.decide(tx, kind, f"grant {grant.id} of {customer} {what}", grant=grant.id)
        account_store.bump_revision(tx, customer)
