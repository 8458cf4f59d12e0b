"""What is open of each invoice. Its reissues, credit notes and payments all count with it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal
from zoneinfo import ZoneInfo

from msgspec import Struct
from sqlalchemy import Connection, Row, bindparam, select, update

from meterbook.core.decimals import ZERO, minus, plain, total
from meterbook.core.errors import NotFound, quoted
from meterbook.core.instants import FOREVER
from meterbook.events import outbox
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.payments import payment
from meterbook.payments.payment import Payment
from meterbook.storage import rows
from meterbook.storage.schema import invoice_syncs, payments, receivables

# "in_credit" is money that the customer has overpaid, or has been credited and not yet had.
State = Literal["unpaid", "part_paid", "paid", "in_credit", "credited", "void", "written_off"]

_columns = receivables.c
_Row = Row[*tuple[Any, ...]]


class Receivable(Struct, frozen=True, kw_only=True):
    number: str  # of its last reissue
    customer: str
    currency: str
    issue_date: date
    due_date: date
    total: Decimal
    credited: Decimal  # by its credit notes, and from the credit on other documents
    written_off: Decimal
    paid: Decimal  # less refunds
    open: Decimal  # negative if it is owed to the customer
    state: State
    age_days: int  # since it was first issued
    days_overdue: int
    paid_at: datetime | None  # of its last payment that stands
    failed_at: datetime | None  # if its last payment, or attempt at one, failed
    is_void: bool
    first_number: str

    @property
    def refundable(self) -> Decimal:
        """What they have paid, or are owed if that is more."""
        return max(self.paid, minus(ZERO, self.open), ZERO)


def add_documents(tx: Connection, first_id: int, issued: Sequence[Invoice]) -> None:
    stored: dict[str | None, dict[str, Any]] = {}
    changed, overdue_at = set[str](), dict[str, datetime]()

    def row_of(number: str | None) -> Any:
        return number and (stored.get(number) or _row(tx, number)._asdict())

    for key, invoice in enumerate(issued, first_id):
        applies_to, kind = _place_of(
            invoice, row_of(invoice.cancels or invoice.replaces or invoice.amends)
        )
        is_its_own = applies_to == invoice.number
        changed |= set() if is_its_own else {applies_to}
        due = datetime.combine(
            invoice.due_date + timedelta(days=1), time(), ZoneInfo(invoice.timezone)
        )
        if invoice.replaces and kind == "document":
            overdue_at[applies_to] = due
        stored[invoice.number] = {
            "id": key,
            **{name: getattr(invoice, name) for name in ("number", "customer", "currency")},
            "applies_to": applies_to,
            "kind": kind,
            "total": plain(invoice.total),
            "issued_at": invoice.issued_at,
            "due_date": invoice.due_date.isoformat(),
            "timezone": invoice.timezone,
            "is_open": is_its_own and bool(invoice.total),
            "overdue_at": due if is_its_own else None,
        }
    rows.add(tx, receivables, list(stored.values()))
    for number, due in overdue_at.items():
        tx.execute(update(receivables).where(_columns.number == number), {"overdue_at": due})
    refresh(tx, changed, issued[0].issued_at)


def _place_of(invoice: Invoice, named: Any) -> tuple[str, str]:
    """The invoice that it counts with, and as what. `named` is the row of the one that it names."""
    if invoice.replaces or (invoice.cancels and invoice.purpose != "void"):
        return named["applies_to"], named["kind"]
    if invoice.purpose in ("void", "write_off"):
        return named["applies_to"], invoice.purpose
    if named and invoice.total < 0 < Decimal(named["total"]):
        return named["applies_to"], "credit"
    return str(invoice.number), "document"


def refresh(tx: Connection, first_numbers: Collection[str], now: datetime) -> None:
    if flags := [
        {"it": its.first_number, "flag": bool(its.open)} for its in load(tx, first_numbers, now)
    ]:
        same = _columns.number == bindparam("it")
        tx.execute(update(receivables).where(same).values(is_open=bindparam("flag")), flags)


def _row(tx: Connection, number: str) -> _Row:
    if (row := tx.execute(select(receivables).where(_columns.number == number)).first()) is None:
        raise NotFound(
            f"there is no document {quoted(number)}; `meterbook invoices list` shows them"
        )
    return row


def find(tx: Connection, number: str, now: datetime) -> Receivable:
    """By the number of the invoice, or of any document that counts with it."""
    return load(tx, [_row(tx, number).applies_to], now)[0]


def numbers_with(tx: Connection, number: str, *kinds: str) -> list[str]:
    """All the documents that count with this one, in order; or only those of some kinds."""
    query = select(_columns.number).where(_columns.applies_to == _row(tx, number).applies_to)
    query = query.where(_columns.kind.in_(kinds)) if kinds else query
    return list(tx.scalars(query.order_by(_columns.id)))


def by_number(tx: Connection, numbers: Collection[str], now: datetime) -> dict[str, Receivable]:
    query = select(*_columns["number", "applies_to"])
    firsts = {row.number: row.applies_to for row in rows.among(tx, query, _columns.number, numbers)}
    found = {its.first_number: its for its in load(tx, set(firsts.values()), now)}
    return {number: found[first] for number, first in firsts.items()}


def still_open(tx: Connection, now: datetime, customer: str | None = None) -> list[Receivable]:
    query = select(_columns.number).where(_columns.is_open, *_of(customer))
    return load(tx, tx.scalars(query).all(), now)


def all_of(tx: Connection, customer: str, now: datetime) -> list[Receivable]:
    """Open or settled."""
    query = select(_columns.applies_to).where(_columns.customer == customer)
    return load(tx, set(tx.scalars(query)), now)


def open_at(tx: Connection, then: datetime, customer: str | None = None) -> Iterator[Receivable]:
    """By the documents that had been issued by then, and the money that had moved."""
    query = select(_columns.number).where(_columns.number == _columns.applies_to, *_of(customer))
    for part in rows.in_parts(tx.scalars(query.order_by(_columns.id)).all()):
        yield from (its for its in load(tx, part, then, through=then) if its.open)


def with_write_offs(tx: Connection, customers: Collection[str], now: datetime) -> list[Receivable]:
    query = select(_columns.applies_to).where(_columns.kind == "write_off")
    firsts = {row.applies_to for row in rows.among(tx, query, _columns.customer, customers)}
    return [its for its in load(tx, firsts, now) if its.written_off > 0]


def with_a_processor(tx: Connection) -> set[str]:
    """The first numbers of those whose payments a processor reports."""
    query = select(_columns.applies_to).join(
        invoice_syncs, invoice_syncs.c.number == _columns.number
    )
    return set(tx.scalars(query.where(invoice_syncs.c.state.not_in(["skipped", "void"]))))


def _of(customer: str | None) -> list[Any]:
    return [] if customer is None else [_columns.customer == customer]


def load(
    tx: Connection, first_numbers: Collection[str], now: datetime, through: datetime = FOREVER
) -> list[Receivable]:
    """In the order that they were first issued."""
    documents, moves = (
        defaultdict[str, list[_Row]](list),
        defaultdict[str | None, list[Payment]](list),
    )
    query = select(receivables).order_by(_columns.id)
    for row in rows.among(tx, query, _columns.applies_to, first_numbers):
        documents[row.applies_to].append(row)
    for part in rows.in_parts(first_numbers):
        for its in payment.load(tx, payments.c.applies_to.in_(part)):
            moves[its.applies_to] += [its] * (its.paid_at <= through)
        for its in payment.load(tx, payments.c.source.in_(part)):
            moves[its.source] += [its] * (its.paid_at <= through)
    return [
        _receivable(own[0], [row for row in own if row.issued_at <= through], moves[number], now)
        for number, own in sorted(documents.items(), key=lambda pair: pair[1][0].id)
    ]


def _receivable(
    first: _Row, documents: Sequence[_Row], moves: Sequence[Payment], now: datetime
) -> Receivable:
    nothing = minus(*[Decimal(first.total)] * 2)

    def sum_of(*kinds: str) -> Decimal:
        return total((Decimal(row.total) for row in documents if row.kind in kinds), nothing)

    standing = [first, *(row for row in documents if row.kind == "document")][-1]
    applied = total(
        minus(ZERO, its.applied) if its.source == first.number else its.applied for its in moves
    )
    credited, written_off = (
        minus(applied, sum_of("credit", "void")),
        minus(ZERO, sum_of("write_off")),
    )
    paid = total((its.amount for its in moves), nothing)
    left = minus(sum_of("document"), total([credited, written_off, paid]))
    is_void, zone = any(row.kind == "void" for row in documents), ZoneInfo(standing.timezone)
    issued, today = (instant.astimezone(zone).date() for instant in (standing.issued_at, now))
    due, taken_back = date.fromisoformat(standing.due_date), {its.reverses for its in moves}
    received = (its.paid_at for its in moves if its.kind == "payment" and its.id not in taken_back)
    tries = sorted(
        (its for its in moves if its.kind in ("payment", "failure")), key=lambda its: its.paid_at
    )
    return Receivable(
        number=standing.number,
        customer=first.customer,
        currency=first.currency,
        issue_date=issued,
        due_date=due,
        total=sum_of("document"),
        credited=credited,
        written_off=written_off,
        paid=paid,
        open=left,
        state=_state(left, paid, credited, written_off, is_void),
        age_days=max((today - first.issued_at.astimezone(zone).date()).days, 0),
        days_overdue=max((today - due).days, 0) if left > 0 else 0,
        paid_at=max(received, default=None),
        failed_at=tries[-1].paid_at if tries and tries[-1].kind == "failure" else None,
        is_void=is_void,
        first_number=first.number,
    )


def _state(
    left: Decimal, paid: Decimal, credited: Decimal, written_off: Decimal, is_void: bool
) -> State:
    if left:
        return "in_credit" if left < 0 else "part_paid" if paid > 0 else "unpaid"
    if is_void or written_off:
        return "void" if is_void else "written_off"
    return "credited" if credited and paid <= 0 else "paid"


def announce_overdue(log: Log) -> int:
    """Each invoice once, and again if it is reissued and misses its new date."""
    now = log.now()

    def overdue(tx: Connection) -> Iterable[Receivable]:
        query = select(_columns.number).where(_columns.is_open, _columns.overdue_at <= now)
        return [its for its in load(tx, tx.scalars(query).all(), now) if its.open > 0]

    with log.database.read() as tx:
        if not overdue(tx):
            return 0
    with log.database.write() as tx:
        outbox.announce(tx, "invoice.overdue", found := list(overdue(tx)), now)
        for part in rows.in_parts([its.first_number for its in found]):
            tx.execute(update(receivables).where(_columns.number.in_(part)), {"overdue_at": None})
    return len(found)
