"""Another biller's invoices from a file: a plain list, or one of Stripe's exports."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.core import codec
from meterbook.core.decimals import total
from meterbook.core.errors import InvalidFile, quoted
from meterbook.core.instants import zone_named
from meterbook.ingest.files import input_files, money_rows
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.files.money_rows import CURRENCIES, Row
from meterbook.ingest.options import FileOptions
from meterbook.integrations.stripe.amounts import major

_FIELDS: money_rows.Fields = {
    "customer": ["customer_id", "external_customer_id"],
    "period_start": ["Period Start (UTC)", "billing_period_start", "period"],
    "period_end": ["Period End (UTC)", "billing_period_end"],
    "total": ["invoice_total"],
    "currency": [],
    "invoice": ["number", "invoice_number", "invoice_id"],
    "id": [],
    "status": [],
    "issued_at": ["Finalized At (UTC)", "finalized_at", "Date (UTC)"],
    "email": ["customer_email"],
    "meter": ["line", "item"],
    "description": [],
    "quantity": ["line_quantity"],
    "amount": ["line_amount"],
}
_DATES = ("period_start", "period_end", "issued_at")
_NOT_BILLED = ("void", "voided", "draft", "deleted", "cancelled", "canceled")


class TheirLine(Struct, frozen=True):
    label: str
    quantity: Decimal | None
    amount: Decimal | None


class TheirInvoice(Struct, frozen=True, kw_only=True):
    """A time with no zone is on the customer's clock."""

    name: str  # its number, or else its row
    customer: str
    email: str | None
    start: datetime
    end: datetime | None
    issued_at: datetime | None
    currencies: frozenset[str] | None  # that it could be in; None if the file does not say
    total: Decimal
    lines: Sequence[TheirLine]

    @property
    def has_no_period(self) -> bool:
        """As Stripe's first invoice of a subscription, and any that is made by hand."""
        return self.start == self.end and self.start.tzinfo is not None

    def could_be_in(self, currency: str) -> bool:
        return not self.currencies or currency in self.currencies


class TheirFile(Struct, frozen=True):
    name: str
    invoices: Sequence[TheirInvoice]
    skipped: int  # drafts, and void invoices


def read(path: FilePath, options: FileOptions) -> TheirFile:
    with input_files.opened(path, options.encoding) as file:
        records = [*money_rows.records(file, _FIELDS, options)]
    try:
        rows = _rows([row for record in records for row in _with_its_lines(*record)], options)
        groups = _by_invoice(rows)
        billed = [its for its in groups if _is_billed(its[0][1])]
        invoices = [*map(_invoice, billed)]
    except ValueError as error:
        raise InvalidFile(f"{file.name}, {error}") from None
    if not invoices:
        raise InvalidFile(f"{file.name}: has no invoice{' but drafts and void ones' * bool(rows)}")
    return TheirFile(file.name, invoices, len(groups) - len(billed))


def _is_billed(cells: Mapping[str, Any]) -> bool:
    return str(cells.get("status")).lower() not in _NOT_BILLED


def _with_its_lines(number: int, record: dict[str, Any]) -> Iterator[Row]:
    """A row for each of the lines that are nested in it."""
    if record.get("object") == "invoice":
        record = _from_stripes_api(number, record)
    if isinstance(lines := record.get("lines") or [], str):
        lines = codec.decode_exact(lines) if lines.startswith("[") else []
    if not (isinstance(lines, list) and all(isinstance(line, dict) for line in lines)):
        raise ValueError(f"row {number}: lines: must be a list of objects")
    own = {"id": f"row {number}"} | record if lines else record
    yield from ((number, line | own) for line in lines or [{}])


def _from_stripes_api(number: int, invoice: Mapping[str, Any]) -> dict[str, Any]:
    """Its amounts are in minor units, and its times in seconds."""
    try:
        code, customer, lines = invoice["currency"], invoice["customer"], invoice.get("lines")
        same = ("id", "number", "status", "currency", "customer_email", *_DATES[:2])
        return {key: invoice.get(key) for key in same} | {
            "customer": customer["id"] if isinstance(customer, dict) else customer,
            "total": major(int(invoice["total"]), code),
            "issued_at": (invoice.get("status_transitions") or {}).get("finalized_at"),
            "lines": [
                {key: line.get(key) for key in ("description", "quantity")}
                | {"amount": major(int(line["amount"]), code)}
                for line in (lines["data"] if isinstance(lines, dict) else ())
            ],
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"row {number}: is not an invoice as Stripe gives it: {error}") from None


def _rows(records: Sequence[Row], options: FileOptions) -> list[Row]:
    headers = money_rows.headers_of(records, _FIELDS, options)
    has = {*headers, *["total"] * ("amount" in headers)}
    for field in (
        its for its in ("customer", "period_start", "total") if records and its not in has
    ):
        found = quoted(", ".join(records[0][1]))
        raise ValueError(f"no row has a {field}, among {found}; name it with --map {field}=COLUMN")
    rows = money_rows.by_field(records, headers, options)
    if not headers.keys() & {"meter", "quantity", "amount"}:  # it is then a memo, and no line
        for _, cells in rows:
            cells.pop("description", None)
    rows = [(number, _as_total(cells)) for number, cells in rows]
    money_rows.read_amounts(rows, ["total", "amount", "quantity"], options.decimal)
    money_rows.read_dates(rows, _DATES, options)
    given = zone_named(options.timezone) if options.timezone else None
    for field in headers.keys() & _DATES:
        zone = UTC if "utc" in headers[field].lower() else given
        for _, cells in rows:
            if field in cells and not cells[field].tzinfo:
                cells[field] = cells[field].replace(tzinfo=zone)
    return rows


def _as_total(cells: dict[str, Any]) -> dict[str, Any]:
    """A line that is called Total is no line."""
    label = str(cells.get("meter") or cells.get("description")).lower()
    if label != "total" or "amount" not in cells:
        return cells
    rest = cells.keys() - {"meter", "description", "quantity", "amount"}
    return {field: cells[field] for field in rest} | {"total": cells["amount"]}


def _by_invoice(rows: Sequence[Row]) -> list[list[Row]]:
    groups = defaultdict[object, list[Row]](list)
    totals, begun = dict[object, object](), dict[object, int]()
    has_lines = any(cells.keys() & {"amount", "quantity"} for _, cells in rows)
    for number, cells in rows:
        for field in ("customer", "period_start"):
            if field not in cells and _is_billed(cells):
                raise ValueError(f"row {number}: has no {field}")
        period = cells.get("customer"), cells.get("period_start"), cells.get(CURRENCIES)
        name = cells.get("invoice") or (None if _has_line_ids(cells) else cells.get("id"))
        # With no numbers, lines are of one invoice until one gives another total.
        if "total" in cells and totals.setdefault(period, cells["total"]) != cells["total"]:
            totals[period], begun[period] = cells["total"], number
        key = name or (begun.get(period) if has_lines else number)
        groups[period, key].append((number, cells))
    return [*groups.values()]


def _has_line_ids(cells: Mapping[str, Any]) -> bool:
    return "amount" in cells and not str(cells.get("id")).startswith(("in_", "row "))


def _invoice(rows: Sequence[Row]) -> TheirInvoice:
    number, first = rows[0]
    if first.keys() & {"invoice", "id"}:  # exports that overlap list it twice
        rows = _without_copies(rows)
    totals = [cells["total"] for _, cells in rows if "total" in cells]
    amounts = [cells["amount"] for _, cells in rows if "amount" in cells]
    labels = [str(cells.get("meter") or cells.get("description") or "") for _, cells in rows]
    # Where lines have no amounts of their own, totals that differ are those.
    has_line_totals = not amounts and len({*totals}) > 1 and any(labels)
    if len({*totals}) > 1 and not has_line_totals:
        raise ValueError(f"row {rows[-1][0]}: gives the invoice of row {number} another total")
    if not (totals or amounts):
        raise ValueError(f"row {number}: has no total")
    is_the_whole = len(rows) == 1 and not amounts and "meter" in first
    field = "total" if has_line_totals or is_the_whole else "amount"
    return TheirInvoice(
        name=str(first.get("invoice") or first.get("id") or f"row {number}"),
        customer=str(first["customer"]),
        email=first.get("email"),
        start=first["period_start"],
        end=first.get("period_end"),
        issued_at=first.get("issued_at"),
        currencies=first.get(CURRENCIES),
        total=total(totals if has_line_totals else totals[:1] or amounts),
        lines=[
            TheirLine(label, cells.get("quantity"), cells.get(field))
            for label, (_, cells) in zip(labels, rows, strict=True)
            if label
        ],
    )


def _without_copies(rows: Sequence[Row]) -> Sequence[Row]:
    """Two equal lines are no copies, if nothing else gives the invoice's total."""
    cells = [its for _, its in rows]
    half = len(cells) // 2
    is_twice = half and cells[:half] == cells[half:] and "total" in cells[0]
    if is_twice and total(its.get("amount", Decimal()) for its in cells) != cells[0]["total"]:
        return rows[:half]
    return rows
