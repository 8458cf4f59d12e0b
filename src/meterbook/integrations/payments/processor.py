"""What passes between the books and a payment processor."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from importlib import import_module
from typing import Literal, Protocol

from msgspec import Struct

from meterbook.catalog.model import SyncRule
from meterbook.core.decimals import ZERO
from meterbook.core.errors import MeterbookError, Refused
from meterbook.integrations.payments.lines import OutgoingLine
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.sync_queue import Payment


class Failed(MeterbookError):
    """The processor did not do what was asked. It is safe to ask again."""


class Unreachable(Failed):
    """The processor is down, or refuses our key. Other customers would fail too."""


class Outgoing(Struct, frozen=True, kw_only=True):
    invoice: Invoice
    lines: Sequence[OutgoingLine]
    customer: str  # the processor's id for them
    email: str | None  # for a processor that has none
    begun: str | None  # its id for this one, if an earlier try came that far
    since: datetime | None  # it cannot have been sent before this, by the processor's clock
    is_held: bool = False  # less than its total is owed, so it is not collected until `release`


class Movement(Struct, frozen=True, kw_only=True):
    """Money that the processor moved, or tried to."""

    kind: Literal["payment", "failure", "refund", "chargeback"]
    reference: str
    amount: Decimal  # never negative
    at: datetime
    reason: str | None = None
    undone_at: datetime | None = None  # the refund failed, or the dispute was won


class Remote(Struct, frozen=True, kw_only=True):
    """Something at the processor that stands for one of our documents, or changes one."""

    # A "credit" gives part of a credit note straight to the customer's balance. An "adjustment"
    # changes the balance, or lowers an invoice, for what happened later, such as a refund.
    kind: Literal["invoice", "credit_note", "credit", "adjustment"]
    id: str
    customer: str  # the processor's id for them
    number: str  # a credit note that was made by hand has that of its invoice
    checksum: str
    currency: str
    total: Decimal
    state: Payment | Literal["draft"]
    is_by_hand: bool = False  # a revision or a credit note that a person made there
    to_balance: Decimal = ZERO  # what it added to the customer's balance; positive is owed by them
    # The rest is of invoices alone.
    url: str | None = None
    paid_at: datetime | None = None
    remaining: Decimal = ZERO
    creditable: Decimal = ZERO
    is_pending: bool = False  # a payment is on its way
    is_held: bool = False
    movements: Sequence[Movement] = ()
    paid_outside: Sequence[Movement] = ()  # as a person said there
    reported: Sequence[Decimal] = ()  # paid outside the processor, as we said

    @property
    def stands(self) -> bool:
        return self.state not in ("draft", "void")


class BalanceChange(Struct, frozen=True):
    customer: str  # the processor's id for them
    currency: str
    amount: Decimal
    cause: str  # the id of the invoice or credit note that made it, or else its own


class Snapshot(Struct, frozen=True):
    remotes: Sequence[Remote]  # the oldest of each kind first
    balance_changes: Sequence[BalanceChange]


class Hint(Struct, frozen=True):
    """Whom an event is about. Nothing else in it is used, so its order and repeats are harmless."""

    customer: str | None  # the processor's id for them
    reference: str | None  # of a payment
    number: str | None


class Processor(Protocol):
    """It is made from the environment and the catalog's rule, and shared among threads.

    However often a change is asked for, and wherever it is cut short, it is made once. A `turn` is
    how many changes of that sort the caller has seen, and tells a repeat from the next one.
    """

    def __init__(self, settings: Mapping[str, str], rule: SyncRule) -> None: ...

    def is_live(self) -> bool:
        """Whether its key moves real money. It refuses if there is no key."""

    def fit(self, invoice: Invoice, lines: Sequence[OutgoingLine]) -> Sequence[OutgoingLine]:
        """The lines as it would send them. It needs no key."""

    def read(
        self, customer: str | None, known: Collection[str], since: datetime | None
    ) -> Snapshot:
        """All about one of its customers, and about any other who has a `known` invoice."""

    def read_all(self, since: datetime | None) -> Snapshot: ...

    def bill(self, outgoing: Outgoing, begun: Callable[[str], None]) -> None:
        """Make an invoice. A negative one goes to the customer's balance."""

    def credit(self, note: Invoice, against: Remote, amount: Decimal, turn: int) -> None:
        """Whatever is beyond the invoice's `remaining` goes to the customer's balance."""

    def waive(self, cause: Invoice, invoice: Remote, amount: Decimal, turn: int) -> None:
        """Ask for less. It fails rather than put anything in the customer's balance."""

    def change_balance(
        self, cause: Invoice, customer: str, amount: Decimal, turn: int, is_adjustment: bool
    ) -> None: ...

    def report_payment(self, invoice: Remote, amount: Decimal) -> None:
        """Tell it of money that it did not collect."""

    def release(self, invoice: Remote) -> None: ...

    def give_up(self, invoice: Remote) -> None:
        """Stop asking for the money. The customer can still pay."""

    def discard(self, draft: Remote) -> None: ...

    def events(self, cursor: str | None) -> tuple[Sequence[Hint] | None, str]:
        """Those after a cursor, or None if some may have been forgotten; and the next cursor."""

    def has_webhooks(self) -> bool: ...

    def webhook(self, body: bytes, signature: str) -> Hint | None:
        """It raises `Unauthorized` unless the processor signed it. It needs no key."""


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

    def books_money(self) -> bool:
        """A test card's payment must not become cash in real books."""
        return self.sandbox or self.is_live()

    def real(self, time: datetime) -> datetime | None:
        """A test clock means nothing to the processor."""
        return None if self.sandbox else time
