"""What passes between the books and a payment processor."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from importlib import import_module
from typing import Literal, Protocol

from msgspec import Struct

from meterbook.catalog.model import SyncRule
from meterbook.core.decimals import total
from meterbook.core.display import shown
from meterbook.core.errors import MeterbookError, Refused
from meterbook.core.periods import Span
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.documents.sync_queue import Payment


class Failed(MeterbookError):
    """The processor did not do what was asked. It is safe to ask again."""


class Unreachable(Failed):
    """Nor is it likely to, for anyone, just now."""


class OutgoingLine(Struct, frozen=True):
    description: str
    amount: Decimal
    period: Span
    is_tax: bool = False


class Outgoing(Struct, frozen=True, kw_only=True):
    invoice: Invoice
    lines: Sequence[OutgoingLine]
    customer: str  # the processor's id for them
    corrects: str | None  # its id for the document that this one amends or cancels
    begun: str | None  # its id for this one, if an earlier try came that far
    since: datetime | None  # it cannot have been sent before this, by the processor's clock


class Remote(Struct, frozen=True, kw_only=True):
    """One of our documents, as the processor has it."""

    id: str
    number: str
    checksum: str
    currency: str
    total: Decimal
    state: Payment | Literal["draft"]
    url: str | None = None
    paid_at: datetime | None = None


class Processor(Protocol):
    """It is made from the environment and the catalog's rule, and shared among threads."""

    def __init__(self, settings: Mapping[str, str], rule: SyncRule) -> None: ...

    def is_live(self) -> bool:
        """Whether its key moves real money. It refuses if there is no key."""

    def fit(self, invoice: Invoice, lines: Sequence[OutgoingLine]) -> Sequence[OutgoingLine]:
        """The lines as it would send them. It needs no key."""

    def send(self, outgoing: Outgoing, begun: Callable[[str], None]) -> Remote | None:
        """However often it is called and wherever it is cut short, one document results.

        None results if it cancels one that is void there.
        """

    def settled(self, ids: Collection[str]) -> Iterator[Remote]:
        """At least those of these documents that are no longer open."""

    def every(self, since: datetime | None) -> Iterator[Remote]: ...


class ProcessorLink(Struct, frozen=True):
    """A processor, as some books are joined to it."""

    name: str
    processor: Processor
    sandbox: bool

    @classmethod
    def to(
        cls, name: str, rule: SyncRule, settings: Mapping[str, str], sandbox: bool
    ) -> "ProcessorLink":
        try:
            module = import_module(f"meterbook.integrations.{name}.processor")
        except ModuleNotFoundError:
            raise Refused(f"{name} needs its SDK: install the extra '{name}'") from None
        return cls(name, getattr(module, f"{name.title()}Processor")(settings, rule), sandbox)

    def is_live(self) -> bool:
        if (live := self.processor.is_live()) and self.sandbox:
            raise Refused(f"these books are a sandbox, and the key for {self.name} is a live one")
        return live

    def real(self, time: datetime) -> datetime | None:
        """A test clock means nothing to the processor."""
        return None if self.sandbox else time


def lines_of(document: Document) -> list[OutgoingLine]:
    """Its lines, each with the period that it is for."""
    periods = {
        (section.subscription_id, charge.period.start): charge.period
        for section in document.inputs.sections
        for charge in reversed([*section.charges(), *(draw.charge for draw in section.draws)])
    }
    return [
        OutgoingLine(
            line.description + (f" ({shown(line.quantity)})" if line.meter else ""),
            line.amount,
            periods[line.subscription or document.subscription_id, start]
            if (start := line.adjustment_for_period or line.advance_for_period)
            else document.inputs.section_of(line.subscription).heading.period,
            line.kind == "tax",
        )
        for line in document.invoice.lines
    ]


def folded(lines: Sequence[OutgoingLine], most: int) -> list[OutgoingLine]:
    """At most that many. The last give way to one for each period, and tax stays apart."""
    if len(lines) <= most:
        return list(lines)
    taxes, kept = (
        [line for line in lines if line.is_tax],
        [line for line in lines if not line.is_tax],
    )
    room, rest = most - len(taxes), defaultdict[Span, list[OutgoingLine]](list)
    while kept and len(kept) + len(rest) > room:
        rest[kept[-1].period].append(kept.pop())
    groups = [rest[period] for period in sorted(rest)]
    if len(groups) > room:
        groups[room - 1 :] = [[line for group in groups[room - 1 :] for line in group]]
    return [*kept, *map(_as_one, groups), *taxes]


def _as_one(lines: Sequence[OutgoingLine]) -> OutgoingLine:
    if len(lines) == 1:
        return lines[0]
    span = Span(min(line.period.start for line in lines), max(line.period.end for line in lines))
    return OutgoingLine(f"{len(lines):,} more lines", total(line.amount for line in lines), span)
