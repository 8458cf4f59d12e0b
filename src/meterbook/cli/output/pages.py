"""Invoices and other results, laid out for a person."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from meterbook.accounts.editing.edits import Edited
from meterbook.cli.output.text import indented, table
from meterbook.core.decimals import ZERO, total
from meterbook.core.display import counted, named, shown, some
from meterbook.core.reports import as_plain
from meterbook.events.corrections import Voiding
from meterbook.events.deduplication.deduplicator import Counts
from meterbook.ingest.importing import Ingested
from meterbook.invoicing.close.run import Closing
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.invoices import Related
from meterbook.invoicing.documents.rendering.layout import (
    grouped,
    is_after_allowance,
    quantity_of,
    readable,
    volume_of,
)
from meterbook.invoicing.documents.rendering.localization.language import ENGLISH
from meterbook.invoicing.documents.rendering.tax_words import legal_words
from meterbook.invoicing.late_usage.review_groups import ReviewGroup
from meterbook.invoicing.late_usage.reviews import Review
from meterbook.invoicing.unbilled.entries import Unbilled
from meterbook.monitoring.status import Status
from meterbook.rating.lines import Line
from meterbook.replay.bill import Bill

_MOST_IN_FULL, _MOST_CHANGES = 12, 200


def invoice(document: Invoice) -> Iterator[str]:
    tie = f", which {document.tie}" if document.tie else ""
    number = document.number or "(preview)"
    yield f"{document.title} {number}: {document.bill_to.name}, {document.period}{tie}"
    yield from indented(lines(document.lines, f"Total {document.currency}", document.total))
    for tax in document.taxes:
        included = f"{tax.words}: {shown(tax.amount)}" if tax.is_included else None
        said = included, legal_words(tax, document, ENGLISH)
        yield from indented(line for words in said if words for line in words.splitlines())
    if document.shares:
        shares = ((share.customer, share.total) for share in document.shares)
        yield from ["", *indented(table(["of which", ">amount"], shares))]


def invoice_in_full(document: Invoice, related: Related) -> Iterator[str]:
    yield from invoice(document)
    seller, buyer = document.seller, document.bill_to
    facts = {
        "From": _joined(seller.name, seller.address, seller.tax_id),
        "To": _joined(buyer.name, buyer.address, buyer.tax_id),
        "Order": buyer.po_number,
        "Note": _joined(buyer.note),
        "Period": f"{shown(document.period_start)} to {shown(document.period_end)}"
        f" ({document.timezone})",
        "Issued": f"{document.issue_date}, due {document.due_date}",
        "Terms": _joined(seller.payment_terms, seller.footer),
        "Void": (related.replaced_by and f"cancelled, and reissued as {related.replaced_by}")
        or (related.voided_by and f"cancelled by {related.voided_by}"),
        "Payment": (owed := related.receivable).number == document.number
        and f"{owed.state.replace('_', ' ')}, with {shown(owed.open)} open",
        "Sync": related.invoice_sync
        and f"{related.invoice_sync.state}, at {related.invoice_sync.processor}",
        "Cut": f"seq {document.cut}"
        + (f", closed by: {document.closed_by}" if document.closed_by else ""),
    }
    yield ""
    yield from (f"  {label:7} {fact}" for label, fact in facts.items() if fact)


def _joined(*parts: str | None) -> str:
    return ", ".join(line for part in parts if part for line in part.splitlines())


def lines(
    listed: Sequence[Line], total_label: str = "", total: object = None, exact: bool = False
) -> Iterator[str]:
    rows: list[Sequence[object]] = []
    for (*_, other), of_period in groupby(enumerate(listed), lambda pair: _period_of(pair[1])):
        rows += [(f"For {other}:", "", "", "")] * bool(other)
        for group in grouped(list(of_period)):
            if group.title:
                rows.append((f"{group.title}, {shown(group.subtotal)} in all", "", "", ""))
            indent = "  " * bool(group.title)
            for _, line in group.lines:
                rows += ((indent + words, *rest) for words, *rest in _rows(line, exact))
    return table(
        ["", ">quantity", ">price", ">amount"],
        [*rows, (total_label, "", "", total)] if total_label else rows,
    )


def _period_of(line: Line) -> tuple[object, ...]:
    return line.adjustment_for_period, line.advance_for_period, line.period


def _rows(line: Line, exact: bool) -> Iterator[tuple[str, object, str, object]]:
    figure = shown if exact else readable
    if exact:
        quantity = "" if line.quantity is None else shown(line.quantity)
        yield line.description, quantity, _price(line, line.unit_price), line.amount
    else:
        price = "" if line.transactions else _price(line, line.unit_price)
        yield line.description, quantity_of(line), price, line.amount
    if volume := volume_of(line):
        yield f"  {volume}", "", "", ""
    if line.credits:
        yield "  in credits", figure(line.credits), "", ""
    for tier in line.tiers:
        bound = "last tier" if tier.up_to is None else f"tier up to {shown(tier.up_to)}"
        flat = f" + {figure(tier.flat)}" if tier.flat else ""
        yield f"  {bound}", figure(tier.quantity), _price(line, tier.unit_price) + flat, ""
    if line.included and not line.adjustment_for_period:
        yield "  included", figure(line.included), "", ""
    if line.included and is_after_allowance(line):
        yield f"  after the period's allowance of {figure(line.included)}", "", "", ""
    for share in line.shares if line.meter else ():
        yield f"  {share.customer}", figure(share.quantity or ZERO), "", share.amount
    for use in line.breakdown if len(line.breakdown) > 1 else ():
        yield f"  {named(use.dimensions)}", figure(use.quantity), "", ""


def _price(line: Line, price: object) -> str:
    if price is None:
        return ""
    return shown(price) + (f" per {shown(line.per)}" if line.per not in (None, 1) else "")


def invoice_table(listed: Sequence[Invoice]) -> Iterator[str]:
    rows = (
        (
            document.number or "(preview)",
            document.customer,
            document.period,
            document.total,
            document.currency,
            document.remark,
        )
        for document in listed
    )
    return table(["number", "customer", "period", ">total", "", ""], rows, "No invoices.")


def invoice_rows(listed: Sequence[Invoice]) -> Iterator[dict[str, Any]]:
    wanted = ["number", "kind", "customer", "period_start", "period_end", "issue_date", "due_date"]
    wanted += ["currency", "subtotal", "tax", "total", "amends", "cancels", "replaces", "purpose"]
    return ({key: getattr(document, key) for key in wanted} for document in listed)


def line_rows(document: Invoice) -> Iterator[dict[str, Any]]:
    (heading,) = invoice_rows([document])
    shared = {key: heading[key] for key in ("number", "customer", "period_start", "currency")}
    return (shared | as_plain(line) for line in document.lines)


def in_full(listed: Sequence[Invoice]) -> Iterator[str]:
    if len(listed) > _MOST_IN_FULL:
        yield from invoice_table(listed)
        yield ""
        return
    for document in listed:
        yield from invoice(document)
        yield ""


def closing(result: Closing, dry_run: bool) -> Iterator[str]:
    yield from in_full(result.issued)
    sums = ", ".join(
        f"{shown(total(new.total for new in result.issued if new.currency == code))} {code}"
        for code in sorted({document.currency for document in result.issued})
    )
    issued = counted(len(result.issued), "document")
    yield f"{'Would issue' if dry_run else 'Issued'} {issued}.{f' In all: {sums}.' * bool(sums)}"
    if result.statements:
        yield f"Skipped {counted(result.statements, 'invoice')} that came to nothing."
    yield from blocked(result)
    if result.held:
        yield "Held for review (`meterbook reviews`):"
        yield from indented(reviews(result.held))
    if result.waiting_for or not (result.issued or result.blocked):
        yield waiting(result)


def blocked(result: Closing | Status | Bill) -> Iterator[str]:
    for block in result.blocked:
        period = f", the period from {shown(block.period_start)}" if block.period_start else ""
        yield f"Blocked: {block.customer}{period}: {block.reason}"


def waiting(state: Closing | Status) -> str:
    if state.next_close is None:
        return "No period is waiting to close."
    words = f"The next period closes when the watermark reaches {shown(state.next_close)}."
    if state.waiting_for:
        return f"{words} Waiting for: {some(state.waiting_for, 20)}."
    known = state.sources if isinstance(state, Status) else ()
    if silent := [source.name for source in known if source.active and not source.position]:
        return f"{words} There is no watermark until these have delivered: {some(silent, 20)}."
    if state.watermark is None:
        return (
            f"{words} There is no watermark: ingest with --source, or use `close --through TIME`."
        )
    return words


def bill(result: Bill) -> Iterator[str]:
    yield from ingested(result.events, "Replayed by arrival time" if result.replayed else "Read")
    yield ""
    yield from in_full(result.issued)
    if not result.issued and not result.blocked:
        yield "No invoice: no subscription has a period by the time of the last event."
    yield from bill_notes(result)


def bill_notes(result: Bill) -> Iterator[str]:
    yield from blocked(result)
    if result.unbilled:
        yield "Not billed:"
        yield from indented(unbilled(result.unbilled))


def counts(result: Counts) -> str:
    names = ("accepted", "duplicate", "conflict", "corrected", "rejected")
    return ", ".join(
        f"{getattr(result, n):,} {n}" for n in names if getattr(result, n) or n == "accepted"
    )


def ingested(result: Ingested, verb: str) -> Iterator[str]:
    files = result.files[0].file if len(result.files) == 1 else counted(len(result.files), "file")
    yield f"{verb}: {files}: {counts(result)}."
    yield from intake_notes(result)


def intake_notes(result: Ingested) -> Iterator[str]:
    yield from (f"  Check: {slip}" for slip in result.slips)
    yield from (
        f"  {problem.file}, row {problem.row}: {problem.reason}" for problem in result.problems
    )
    if (more := result.rejected - len(result.problems)) > 0:
        yield f"  and {more:,} more rejected."
    if result.conflict:
        yield "  In a conflict the first version stands; `ingest --correct` replaces it."
    if result.still_voided:
        voided = counted(result.still_voided, "duplicate")
        yield f"  {voided} of voided events, which stay void; `ingest --correct` brings them back."


def review_groups(groups: Sequence[ReviewGroup]) -> Iterator[str]:
    rows = (
        (
            *(group.cause, group.first_arrived, group.last_arrived, group.customers),
            ", ".join(f"{shown(amount)} {code}" for code, amount in group.amounts.items()),
            some([*map(str, group.ids)]),
        )
        for group in groups
    )
    headers = ["cause", "first arrived", "last arrived", ">customers", ">due", "reviews"]
    return table(headers, rows, "Nothing is held.")


def unbilled(entries: Sequence[Unbilled]) -> Iterator[str]:
    def detail(entry: Unbilled) -> str:
        quantities = ", ".join(f"{name} {shown(n)}" for name, n in entry.quantities.items())
        return "; ".join(filter(None, [quantities, entry.detail]))

    rows = (
        (e.customer, e.period, e.reason, e.amount, e.currency or "", e.events, detail(e))
        for e in entries
    )
    return table(
        ["customer", "period", "reason", ">amount", "", ">events", ""], rows, "Nothing is unbilled."
    )


def reviews(listed: Sequence[Review]) -> Iterator[str]:
    rows = (
        (
            str(r.id or "-"),
            r.customer,
            r.period,
            r.amount,
            r.currency,
            r.billed,
            r.limit,
            r.late_events,
            "; ".join(filter(None, [r.state, r.detail, _approved_before(r)])),
        )
        for r in listed
    )
    headers = [
        ">id",
        "customer",
        "period",
        ">amount",
        "",
        ">billed so far",
        ">limit",
        ">late events",
        "state",
    ]
    return table(headers, rows, "No reviews.")


def _approved_before(review: Review) -> str | None:
    if review.approved and review.state == "open":
        return f"{shown(review.approved)} of it was approved before, and a waiver leaves that"
    return None


def edited(result: Edited, dry_run: bool) -> Iterator[str]:
    yield from map(str, result.changes[:_MOST_CHANGES])
    if len(result.changes) > _MOST_CHANGES:
        yield f"and {len(result.changes) - _MOST_CHANGES:,} more, which --json or --csv shows"
    yield from (f"Retroactive: {repricing}" for repricing in result.retroactive)
    yield from (f"Scheduled: {scheduled}" for scheduled in result.scheduled[:_MOST_CHANGES])
    changes = counted(len(result.changes), "change")
    if not result.changes:
        yield "Nothing to change."
    else:
        yield (
            f"Would make {changes}."
            if dry_run
            else f"Made {changes}; the catalog is at version {result.version}."
        )


def voiding(voided: Voiding) -> Iterator[str]:
    yield f"Import {voided.import_id} ({voided.file}): {counted(voided.voided, 'event')} to void."
    if voided.voided:
        shares = [f"{name} {count:,}" for name, count in voided.by_customer.items()]
        yield f"  By customer: {some(shares, 10)}."
    if voided.corrections_undone:
        yield f"  Corrections undone: {voided.corrections_undone:,}."
    if voided.also_delivered:
        others = some([*map(str, voided.also_delivered_by)])
        yield f"  {voided.also_delivered:,} of them were also delivered by import {others}:"
        yield f"    {', '.join(voided.also_delivered_ids)}"
