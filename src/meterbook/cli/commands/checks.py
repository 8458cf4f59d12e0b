"""Commands about limits: whether a request may go ahead, and acting on spend."""

from meterbook.cli.frame import Report, Session, command, group
from meterbook.cli.options import options_of
from meterbook.operations.checks import CheckRequest, Release

limits = group("limits", "Check a customer's limits, and act on their spend.")


@command(limits, "check", options_of(CheckRequest, "customer", flags={"dimensions": "--dimension"}))
def check(session: Session, request: CheckRequest) -> Report:
    """Say whether a customer's request may go ahead. The exit status is 1 if it may not.

    Example: meterbook limits check acme --reserve 1.00 --request-id req-81
    """
    found = request.run(session.open())
    text = ["Allowed." if found.allowed else f"Not allowed: {found.detail}."]
    if found.remaining is not None:
        text.append(f"Remaining: {found.remaining:,f} {found.currency}.")
    if found.remaining_quantity is not None:
        text.append(f"Remaining of the quota: {found.remaining_quantity:,f}.")
    return Report(found, text, needs_a_person=not found.allowed)


@command(limits, "release", options_of(Release, "customer"))
def release(session: Session, request: Release) -> Report:
    """End the reservation of a request that did not go ahead."""
    released = request.run(session.open())
    return Report({"released": released}, ["Released." if released else "Nothing was reserved."])


@command(limits, "act")
def act(session: Session) -> Report:
    """Sell the top-ups and issue the interim invoices that are due. A server does this itself."""
    acted = session.open().act_on_spend()
    text = [f"Issued {', '.join(acted.issued) or 'nothing'}."]
    text += (f"{customer}: {cause}" for customer, cause in acted.failed.items())
    return Report(acted, text, needs_a_person=bool(acted.failed))
