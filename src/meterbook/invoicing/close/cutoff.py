"""Which periods a close run may close."""

from collections.abc import Collection
from datetime import datetime, timedelta

from msgspec import Struct
from sqlalchemy import Connection

from meterbook.catalog.model import Policy
from meterbook.core import names
from meterbook.core.errors import Fields, Refused
from meterbook.core.instants import FOREVER, When, instant_of, rfc3339
from meterbook.core.periods import Span
from meterbook.events.store import chain
from meterbook.events.store.ownership import RESTORE
from meterbook.events.watermark import Positions
from meterbook.invoicing.documents.inputs import ClosedBy

RESUME = "books.resume"


def are_restored(tx: Connection) -> bool:
    return chain.last_decision(tx, RESTORE) > chain.last_decision(tx, RESUME)


class CloseOptions(Struct, frozen=True):
    through: When | None = None
    force: bool = False
    reason: str | None = None
    dry_run: bool = False
    customers: Collection[str] | None = None  # None is everyone
    scheduled: bool = False  # no person asked for it
    # For billing files: no period closes that began after their last event; once they are known
    # to be complete, every other period does.
    last_event: datetime | None = None
    complete: bool = False
    # A person asked. Their preview is remembered, and a close for some customers must match it.
    as_previewed: bool = False


class CloseCutoff(Struct, frozen=True):
    closed_by: ClosedBy
    time: datetime | None  # the watermark, or the time that a person gave
    begun_by: datetime
    reason: str | None = None
    scheduled: bool = False
    restored: bool = False  # from a backup, and no person has closed since
    ended_by: datetime = FOREVER  # later periods wait for a source's first delivery

    @classmethod
    def of(cls, request: CloseOptions, positions: Positions, now: datetime) -> "CloseCutoff":
        begun_by = request.last_event or now
        if request.force and request.through is None:
            raise Refused(
                Fields("force"), " needs ", Fields(through="TIME"), ", to say how far to close"
            )
        reason = names.reason(request.reason) if request.force or request.reason else None
        if request.complete:
            return cls("through", FOREVER, begun_by, "the files are complete")
        if request.through is None:
            watermark = positions.watermark and min(positions.watermark, now)
            return cls(
                "watermark",
                watermark,
                begun_by,
                reason,
                scheduled=request.scheduled,
                ended_by=positions.awaited_from,
            )
        through = instant_of(request.through)
        behind = positions.behind(through)
        if not request.dry_run:  # a preview may look ahead
            if through > now:
                raise Refused(
                    f"{rfc3339(through)} is in the future; for a preview of open periods, add ",
                    Fields("dry_run"),
                )
            if behind and not request.force:
                raise Refused(
                    f"these sources have not reached {rfc3339(through)}: {', '.join(behind)}."
                    " Wait for them, or close without them: ",
                    Fields("force", reason="TEXT"),
                )
        return cls("forced" if behind else "through", through, begun_by, reason)

    def leaves_to_a_person(self, policy: Policy) -> bool:
        return self.scheduled and (self.restored or policy.issue == "manual")

    def present(self, now: datetime) -> datetime:
        """For what needs no usage, and so no watermark: a fee in advance."""
        return min(now, self.begun_by, (self.closed_by != "watermark" and self.time) or now)

    def allows(self, period: Span, grace: timedelta) -> bool:
        wait = grace if self.closed_by == "watermark" else timedelta()
        reached = self.time and period.end + wait <= self.time
        return bool(reached and period.start <= self.begun_by and period.end <= self.ended_by)
