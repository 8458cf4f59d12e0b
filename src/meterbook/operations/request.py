"""What all requests share."""

from typing import Annotated, ClassVar

from msgspec import Meta, Raw, Struct
from msgspec.structs import asdict

from meterbook.core import codec

WHY = "Why. It is kept in the history."
DRY_RUN = "Show what would happen, and change nothing."


class Request(Struct, forbid_unknown_fields=True):
    """Idempotency keys are stored with a checksum of the request's fields, in their order.

    So that a retry from before an upgrade is still the same request, never move a field, and list
    each new one in `added_later`.
    """

    added_later: ClassVar[tuple[str, ...]] = ()

    def for_checksum(self) -> Raw:
        """Its fields as JSON, without those that were added later and are not given."""
        members = (
            codec.encode_sorted({name: value})[1:-1]
            for name, value in asdict(self).items()
            if value is not None or name not in self.added_later
        )
        return Raw(b"{%b}" % b",".join(members))


def about(help_text: str, placeholder: str = "TEXT") -> Meta:
    """A field's help. The placeholder stands for its value, as in `--at TIME`."""
    return Meta(description=help_text, extra={"placeholder": placeholder})


Reason = Annotated[str, about(WHY)]
OptionalReason = Annotated[str | None, about(WHY)]
DryRun = Annotated[bool, about(DRY_RUN)]
