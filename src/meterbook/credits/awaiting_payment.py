"""Grants that pay for nothing until their own invoice has been paid."""

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts import account_store
from meterbook.credits import grants
from meterbook.events.store.chain import Log
from meterbook.payments import receivables


def release_paid_grants(log: Log, tx: Connection, customer: str) -> None:
    """Each is then as if it had been added now: it pays for nothing that has been billed."""
    for grant in grants.load(tx, customers=[customer]):
        if not (grant.awaits_payment and grant.balance):
            continue
        if receivables.find(tx, str(grant.invoice), log.now()).open <= 0:
            account = account_store.load_accounts(tx, [customer])[customer]
            so_far = grants.billed_so_far(tx, account)
            summary = f"grant {grant.id} of {customer} has been paid for"
            log.decide(tx, "prepaid.release", summary, grant=grant.id)
            grants.save(tx, [replace(grant, awaits_payment=False, added_after=so_far)])
            account_store.bump_revision(tx, customer)
