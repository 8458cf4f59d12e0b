"""An invoice or credit note, composed from its inputs."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from meterbook.catalog.model import Seller
from meterbook.core import codec
from meterbook.core.decimals import ZERO, minus, round_half_up, total
from meterbook.core.instants import EPOCH
from meterbook.core.tax import category_of
from meterbook.credits.wallet import Charge
from meterbook.invoicing.documents.draw_lines import by_period, line_of_draw
from meterbook.invoicing.documents.inputs import (
    BillTo,
    ClosedBy,
    Heading,
    InvoiceInputs,
    Item,
    Purpose,
)
from meterbook.invoicing.documents.tax import TaxAmount, tax_lines, taxes_in_format_0001, taxes_on
from meterbook.rating.adjustments import differences, reversal
from meterbook.rating.advance import less_advance, lines_of, with_taxes
from meterbook.rating.lines import ChildShare, Line, LineRef, total_of
from meterbook.rating.shares import amounts_by_child

Kind = Literal["invoice", "credit_note", "statement"]

_PURPOSES = {
    "advance": "in advance",
    "one_off": "one-off",
    "prepaid": "prepaid",
    "commitment": "commitment",
    "interim": "interim",
}


class Checksums(Struct, frozen=True):
    log: str  # of every event and decision up to the cut
    basis: str  # of its inputs


class CustomerShare(Struct, frozen=True):
    """What a parent's document comes to for one child, or for the parent alone."""

    customer: str
    subtotal: Decimal
    tax: Decimal
    total: Decimal


class Invoice(Struct, frozen=True, kw_only=True):
    number: str | None  # None on a preview
    kind: Kind
    purpose: Purpose
    customer: str
    currency: str
    period_start: datetime
    period_end: datetime
    period: str
    timezone: str
    amends: str | None
    cancels: str | None
    replaces: str | None
    issued_at: datetime
    issue_date: date
    due_date: date
    subtotal: Decimal
    tax: Decimal
    total: Decimal
    lines: tuple[Line, ...]
    taxes: tuple[TaxAmount, ...] = ()  # each rate that any line bears
    shares: tuple[CustomerShare, ...] = ()  # they add up to it; none if no child has a part
    seller: Seller
    bill_to: BillTo
    paid_by: str | None = None  # on a child's share of a document: their parent's name
    closed_by: ClosedBy | None
    cut: int
    checksums: Checksums

    def __post_init__(self) -> None:
        if not self.taxes and any(line.tax_rate is not None for line in self.lines):
            force_setattr(self, "taxes", tuple(taxes_in_format_0001(self.lines)))

    @property
    def rounding(self) -> Decimal:
        return minus(self.total, total([self.subtotal, self.tax]))

    @property
    def title(self) -> str:
        return self.kind.replace("_", " ").capitalize()

    @property
    def tie(self) -> str:
        """What it does to another document."""
        ties = {"cancels": self.cancels, "replaces": self.replaces, "amends": self.amends}
        if self.purpose == "write_off" and not (self.cancels or self.replaces):
            ties = {"writes off" if self.total < 0 else "reverses the write-off of": self.amends}
        return next((f"{verb} {number}" for verb, number in ties.items() if number), "")

    @property
    def remark(self) -> str:
        """What sets it apart from the plain invoice of a period."""
        adjusts = any(line.adjustment_for_period for line in self.lines)
        return self.tie or _PURPOSES.get(self.purpose, "with adjustments" * adjusts)


class Draft(Struct, frozen=True, dict=True):
    """A document with no number yet. It is composed once, when its inputs are final."""

    inputs: InvoiceInputs
    comes_first: bool = False  # among a run's documents, whatever its period

    @cached_property
    def invoice(self) -> Invoice:
        return compose(self.inputs)

    @property
    def customer(self) -> str:
        return self.inputs.heading.customer

    @property
    def order(self) -> tuple[datetime, str]:
        """A run numbers its documents by this, and then as they were drafted."""
        return EPOCH if self.comes_first else self.inputs.heading.period.end, self.customer


def compose(inputs: InvoiceInputs) -> Invoice:
    heading = inputs.heading
    currency, issued = heading.currency, inputs.issued_at.astimezone(ZoneInfo(heading.timezone))
    is_by_itself = inputs.amends or inputs.purpose in ("commitment", "void", "amendment")
    billed_in = f"{issued:%B}" if is_by_itself else _short(heading.label)
    lines = [
        _in_section(line, section, inputs) if inputs.joined else line
        for section in inputs.sections
        for line in _lines(section, billed_in)
    ]
    lines += (_line_of(item) for item in inputs.items if item.kind != "retax")
    lines = [line.with_tax(None) for line in lines] if inputs.leaves_tax_due else lines
    lines = sorted(_with_retaxing(inputs, lines), key=_section)
    lines = [*map(reversal, lines)] if inputs.cancels else lines
    taxes = taxes_on(lines, inputs)
    included = total(tax.amount for tax in taxes if tax.is_included)
    whole = [*lines, *tax_lines(taxes)]
    whole += _rounding_line(inputs, total_of(whole))
    owed = currency.round(total_of(whole))
    return Invoice(
        number=None,
        kind=_kind(inputs, owed, taxes),
        purpose=inputs.purpose,
        customer=heading.customer,
        currency=currency.code,
        period_start=heading.period.start,
        period_end=heading.period.end,
        period=heading.label,
        timezone=heading.timezone,
        amends=inputs.amends,
        cancels=inputs.cancels or inputs.voids,
        replaces=inputs.replaces,
        issued_at=inputs.issued_at,
        issue_date=issued.date(),
        due_date=issued.date() + timedelta(days=inputs.seller.days_to_pay),
        subtotal=currency.round(minus(total_of(lines), included)),
        tax=currency.total(tax.amount for tax in taxes),
        total=owed,
        lines=tuple(whole),
        taxes=tuple(taxes),
        shares=tuple(_shares(heading, lines, taxes, owed)),
        seller=inputs.seller,
        bill_to=inputs.bill_to,
        closed_by=inputs.closed_by,
        cut=inputs.cut,
        checksums=Checksums(inputs.log_checksum, codec.checksum(inputs.as_json)),
    )


def _rounding_line(inputs: InvoiceInputs, exact: Decimal) -> list[Line]:
    currency, amount = inputs.heading.currency, inputs.rounding
    if amount is None and (step := inputs.seller.round_totals_to.get(currency.code)):
        steps = round_half_up(Fraction(exact) / Fraction(step), 0)
        amount = minus(currency.round(Fraction(steps) * Fraction(step)), exact)
    elif amount and inputs.cancels:
        amount = minus(ZERO, amount)
    ref = LineRef("rounding").text
    return [Line(kind="rounding", description="Rounding", amount=amount, ref=ref)] if amount else []


def _shares(
    heading: Heading, lines: Sequence[Line], taxes: Sequence[TaxAmount], owed: Decimal
) -> Iterator[CustomerShare]:
    if not (charged := amounts_by_child(lines)):
        return
    add, shares = heading.currency.total, []
    taxed = [(tax, {its.customer: its.amount for its in tax.shares}) for tax in taxes]
    for child, amount in charged.items():
        own = [(tax, by_child.get(child, ZERO)) for tax, by_child in taxed]
        subtotal = minus(amount, total(part for tax, part in own if tax.is_included))
        tax = add(part for _, part in own)
        shares.append(CustomerShare(child, add([subtotal]), tax, add([subtotal, tax])))
    yield from shares
    included = total(tax.amount for tax in taxes if tax.is_included)
    rest = [
        minus(minus(total_of(lines), included), total(share.subtotal for share in shares)),
        minus(total(tax.amount for tax in taxes), total(share.tax for share in shares)),
        minus(owed, total(share.total for share in shares)),
    ]
    if any(rest):
        yield CustomerShare(heading.customer, *(add([amount]) for amount in rest))


def _kind(inputs: InvoiceInputs, owed: Decimal, taxes: Sequence[TaxAmount]) -> Kind:
    is_nothing = not (owed or any(tax.amount for tax in taxes))
    if is_nothing and inputs.skips_zero and not inputs.cancels:
        return "statement"
    is_credit = owed < 0 or ((inputs.cancels or inputs.voids) and not owed)
    return "credit_note" if is_credit else "invoice"


def _in_section(line: Line, section: InvoiceInputs, whole: InvoiceInputs) -> Line:
    is_its_own = not (line.adjustment_for_period or line.advance_for_period)
    label = section.heading.label if is_its_own else None
    period = None if label == whole.heading.label else label
    return replace(line, subscription=section.subscription_id, period=period)


def _section(line: Line) -> tuple[bool, bool, datetime | None, str]:
    """Its own period, then the adjustments by period, then what is billed in advance."""
    adjusted = line.adjustment_for_period
    return bool(line.advance_for_period), bool(adjusted), adjusted, line.period or ""


def _lines(inputs: InvoiceInputs, billed_in: str) -> Iterator[Line]:
    charges, ahead = inputs.charges(), inputs.advance_after or inputs.advance_before
    own = charges[0] if inputs.purpose == "period" else None
    coming = charges[-1] if inputs.advance_after or (ahead and not own) else None

    def placed(line: Line, charge: Charge) -> Line:
        start = charge.period.start
        if own and charge.period_key == own.period_key:
            return line
        if coming and charge.period_key == coming.period_key:
            words = f"In advance for {charge.label}: {line.description}"
            return replace(
                line, description=words, advance_for_period=start, advance_period=charge.label
            )
        what = line.kind.capitalize() if line.kind in ("fee", "usage") else "Adjustment"
        words = f"{what} for {charge.label}, billed in {billed_in}"
        return replace(
            line,
            description=f"{words}: {line.description}",
            adjustment_for_period=start,
            adjusted_period=charge.label,
        )

    for rated_period, charge in zip(inputs.rated_periods, charges, strict=False):
        changed = rated_period.rated
        if rated_period.billed is not None:
            changed = tuple(
                differences(rated_period.billed, rated_period.rated, rated_period.afresh)
            )
        taxed = [placed(line, charge) for line in with_taxes(rated_period.terms, changed)]
        yield from less_advance(taxed, inputs.taken_off) if charge is own else taxed
    if coming:
        after = inputs.advance_after
        fees = less_advance(lines_of(after), None if own else inputs.taken_off, after)
        yield from (placed(line, coming) for line in fees)
    for draw in by_period(inputs.draws):
        yield placed(line_of_draw(draw, inputs.heading.currency), draw.charge)


def _line_of(item: Item) -> Line:
    kind: Any = item.kind if item.is_for_a_grant or item.kind == "interim" else "manual"
    return Line(
        kind=kind,
        description=item.description,
        amount=item.amount,
        tax_category=category_of(item.tax),
        shares=(ChildShare(item.child, None, item.amount),) if item.child else item.shares,
        grant=item.id if item.is_for_a_grant else None,
        ref=LineRef(item.kind, number=item.id).text,
    ).with_tax(item.tax)


def _with_retaxing(inputs: InvoiceInputs, lines: list[Line]) -> list[Line]:
    """A credit that is one whole line simply takes its other rate. Any other needs its pair."""
    pairs = [item for item in inputs.items if item.kind == "retax"]
    for off, onto in zip(pairs[::2], pairs[1::2], strict=True):
        credit = "fee", onto.amount, off.tax or ZERO
        same = (
            n
            for n, line in enumerate(lines)
            if (line.kind, line.amount, line.tax or ZERO) == credit
        )
        if (place := next(same, None)) is None:
            lines += [_line_of(off), _line_of(onto)]
        else:
            lines[place] = lines[place].with_tax(onto.tax)
    return lines


def _short(label: str) -> str:
    """April, for April 2026."""
    month, *rest = label.split()
    return month if len(rest) == 1 and month.isalpha() else label
