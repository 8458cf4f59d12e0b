"""A customer and their subscriptions."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, get_args
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.commitments.model import Commitment
from meterbook.accounts.overrides import Override
from meterbook.catalog.limits import Limits, TopUp
from meterbook.catalog.tax_rates import TaxSetting
from meterbook.core.instants import EPOCH, FOREVER
from meterbook.core.money import Currency
from meterbook.core.periods import Align, Interval, Span

# The subscription id that is stored for what belongs to none, such as the sale of a grant.
NO_SUBSCRIPTION = 0


# What a parent's children may share.
Pooled = Literal["tiers", "allowances", "credit"]


class ParentChange(Struct, frozen=True):
    at: datetime
    parent: str | None  # None leaves the customer to pay for themselves


class Membership(Struct, frozen=True, order=True):
    """A time in which one customer pays for another's usage."""

    child: str
    span: Span

    def within(self, span: Span) -> "Membership":
        return Membership(self.child, self.span.within(span))


class Customer(Struct, frozen=True):
    id: str
    name: str | None = None
    address: str | None = None
    tax_id: str | None = None
    po_number: str | None = None
    note: str | None = None
    hold: bool = False
    timezone: str = "UTC"
    tax: TaxSetting | None = None  # None is the catalog's default
    spend_thresholds: tuple[Decimal, ...] = ()
    external_ids: dict[str, str] | tuple[str, ...] = ()
    metadata: dict[str, Any] = {}
    skip_zero_invoices: bool | None = None  # None leaves it to the policy
    combine_invoices: bool = False  # of subscriptions that close together
    commitments: tuple[Commitment, ...] = ()
    parent: str | None = None  # until the first of the changes
    parent_changes: tuple[ParentChange, ...] = ()
    pooled: tuple[Pooled, ...] = get_args(Pooled)
    children: tuple[Membership, ...] = ()  # every edit keeps these as the children's parents say
    # The fields of `Limits`, which take the place of their plans'.
    spend_limit: Decimal | None = None
    prepaid_only: bool | None = None
    quotas: dict[str, Decimal] = {}
    features: tuple[str, ...] = ()
    invoice_threshold: Decimal | None = None
    top_up: TopUp | None = None
    country: str | None = None
    locale: str | None = None
    email: str | None = None

    @property
    def limits(self) -> Limits:
        return Limits(*(getattr(self, name) for name in Limits.__struct_fields__))

    @property
    def is_watched(self) -> bool:
        """Whether their own terms call for anything to be done as they spend."""
        acts = self.spend_thresholds or self.invoice_threshold or self.top_up
        return bool(acts) or self.limits.can_refuse

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    @property
    def parents(self) -> list[tuple[str, Span]]:
        """Each that they have had or will have, with its time."""
        if not (self.parent or self.parent_changes):
            return []
        changes = [ParentChange(EPOCH, self.parent), *self.parent_changes]
        ends = [*(change.at for change in self.parent_changes), FOREVER]
        spans = ((its.parent, Span(its.at, end)) for its, end in zip(changes, ends, strict=True))
        return [(parent, span) for parent, span in spans if parent]

    def parent_at(self, time: datetime) -> str | None:
        return next((parent for parent, span in self.parents if span.holds(time)), None)

    def children_in(self, span: Span) -> tuple[Membership, ...]:
        return tuple(its.within(span) for its in self.children if its.span.overlaps(span))

    def id_at(self, system: str) -> str | None:
        return self.external_ids.get(system) if isinstance(self.external_ids, dict) else None


class PlanChange(Struct, frozen=True):
    """A new plan, discount or price of a credit. None leaves one as it was."""

    at: datetime
    plan: str | None = None
    discount: Decimal | None = None
    credit_rate: Decimal | None = None


class Coverage(Struct, frozen=True):
    """A span of time, and the meters that a subscription prices in it."""

    span: Span
    meters: tuple[str, ...]


class Progress(Struct, frozen=True):
    """How far a subscription has been invoiced, and what that has fixed."""

    closed_through: datetime
    aged_through: datetime  # the age bound has counted periods up to here; it runs on past the end
    currency: Currency
    interval: Interval
    timezone: str
    grace: timedelta
    covered: tuple[Coverage, ...]


class Subscription(Struct, frozen=True):
    plan: str
    start: datetime
    end: datetime | None = None
    align: Align = "calendar"
    discount: Decimal | None = None
    bill_from: datetime | None = None
    changes: tuple[PlanChange, ...] = ()
    # Set on a default subscription, whose periods count from the catalog's start, not its own.
    default_start: datetime | None = None
    id: int | None = None  # None until stored
    progress: Progress | None = None  # None until its first invoice
    overrides: tuple[Override, ...] = ()
    credit_rate: Decimal | None = None  # in place of its plans'
    # Set where it takes over from a subscription with another interval, which ends as it starts.
    is_a_move: bool = False

    @property
    def key(self) -> int:
        """What its periods are filed under. Until it is stored, nothing is."""
        return NO_SUBSCRIPTION if self.id is None else self.id

    @property
    def span(self) -> Span:
        return Span(self.start, self.end or FOREVER)

    @property
    def open_span(self) -> Span:
        """The time that is still to be invoiced."""
        start = self.progress.closed_through if self.progress else self.bill_from or self.start
        return Span(start, self.end or FOREVER)

    @property
    def finished(self) -> bool:
        """Whether its last period has closed."""
        return bool(self.progress and self.end and self.progress.closed_through >= self.end)

    def plan_at(self, time: datetime) -> str:
        changed = [change.plan for change in self.changes if change.plan and change.at <= time]
        return changed[-1] if changed else self.plan

    def discount_at(self, time: datetime) -> Decimal | None:
        changed = [
            change.discount
            for change in self.changes
            if change.discount is not None and change.at <= time
        ]
        return changed[-1] if changed else self.discount

    def credit_rate_at(self, time: datetime) -> Decimal | None:
        begun = (change.credit_rate for change in self.changes if change.at <= time)
        return [self.credit_rate, *filter(None, begun)][-1]

    def in_place_of(self, stored: "Subscription") -> "Subscription":
        """These terms, with what only the books know of the stored subscription."""
        default_start = stored.default_start if self.align == stored.align else None
        return replace(
            self,
            id=stored.id,
            progress=stored.progress,
            default_start=default_start,
            is_a_move=self.is_a_move or stored.is_a_move,
        )


class Account(Struct, frozen=True):
    customer: Customer
    subscriptions: tuple[Subscription, ...] = ()
    revision: int = 0  # 0 until stored
    examined: int = 0

    @property
    def closed_through(self) -> datetime:
        """The end of the latest period that has closed."""
        ends = (own.progress.closed_through for own in self.subscriptions if own.progress)
        return max(ends, default=EPOCH)

    @property
    def is_by_default(self) -> bool:
        """Whether the default subscription is all that they have."""
        return bool(self.subscriptions) and all(own.default_start for own in self.subscriptions)
