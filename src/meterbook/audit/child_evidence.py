"""A child's evidence. It proves their quantities; a pooled amount needs everyone's events."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import ZERO, minus, plain, total
from meterbook.events.store.integrity import Mismatch
from meterbook.invoicing.documents.inputs import BillTo, InvoiceInputs, RatedPeriod
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.metering.measure import measure
from meterbook.metering.queries import EventReader
from meterbook.rating.adjustments import reversal
from meterbook.rating.lines import Line
from meterbook.rating.period import rate
from meterbook.rating.shares import as_seen_by


def inputs_for(inputs: InvoiceInputs, child: str) -> InvoiceInputs:
    """Made afresh of what the child may see, so that nothing else gets in."""
    return InvoiceInputs(
        purpose=inputs.purpose,
        heading=inputs.heading,
        rated_periods=tuple(
            RatedPeriod(
                _terms_for(rated.terms, child),
                rated.bounds,
                as_seen_by(child, rated.rated),
                None if rated.billed is None else as_seen_by(child, rated.billed),
                {},
                {},
            )
            for section in inputs.sections
            for rated in section.rated_periods
            if child in rated.terms.customers
        ),
        seller=inputs.seller,
        bill_to=BillTo(child, None, None, None, None),
        issued_at=inputs.issued_at,
        cut=inputs.cut,
        log_checksum=inputs.log_checksum,
    )


def _terms_for(terms: Terms, child: str) -> Terms:
    slices = (
        replace(part, plan=replace(part.plan, fee=None, minimum=None, credit=None))
        for part in terms.slices
    )
    children = tuple(membership for membership in terms.children if membership.child == child)
    return replace(terms, slices=tuple(slices), children=children, grant_scopes=(), credit_ends=())


def check_share(events: EventReader, share: Invoice, inputs: InvoiceInputs) -> Iterator[Mismatch]:
    measured = measure(events, [rated.query() for rated in inputs.rated_periods])
    shown, counted = list[Line](), list[Line]()
    for rated, measurement in zip(inputs.rated_periods, measured, strict=True):
        counted += as_seen_by(share.customer, rate(rated.terms, measurement.usage).lines)
        shown += rated.billed or ()
    shown += (reversal(line) if share.cancels else line for line in share.lines)
    # Seats are shown less what was billed ahead for them.
    plans = (part.plan for rated in inputs.rated_periods for part in rated.terms.slices)
    seats = {name for plan in plans for name in plan.in_advance}
    issued, again = _quantities(shown), _quantities(counted)
    for meter in sorted({*issued, *again} - seats):
        if minus(was := issued[meter], now := again[meter]):
            problem = f"issued as {plain(was)}, recomputed as {plain(now)}"
            yield Mismatch(f"{share.number}, the quantity of {meter}", problem)


def _quantities(lines: Sequence[Line]) -> dict[str, Decimal]:
    found = defaultdict[str, Decimal](lambda: ZERO)
    for line in lines:
        if line.meter and not line.advance_for_period:
            found[line.meter] = total([line.quantity or ZERO], found[line.meter])
    return found
