"""What all requests share."""

from typing import Annotated

from msgspec import Meta, Struct

WHY = "Why. It is kept in the history."
DRY_RUN = "Show what would happen, and change nothing."


class Request(Struct, forbid_unknown_fields=True):
    """Idempotency keys are stored with a checksum of the request's fields, in their order.

    If a request that takes such a key gains, loses or moves a field, a retry of one that was sent
    before the upgrade is refused as a different request.
    """


def about(help_text: str, placeholder: str = "TEXT") -> Meta:
    """A field's help. The placeholder stands for its value, as in `--at TIME`."""
    return Meta(description=help_text, extra={"placeholder": placeholder})


Reason = Annotated[str, about(WHY)]
OptionalReason = Annotated[str | None, about(WHY)]
DryRun = Annotated[bool, about(DRY_RUN)]
