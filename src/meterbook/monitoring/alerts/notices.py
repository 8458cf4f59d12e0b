"""Announces states that last: periods that are blocked, or that wait for a person."""

from collections.abc import Iterator, Sequence

from meterbook.core import codec
from meterbook.events import outbox
from meterbook.events.store.chain import Log
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.run import Closing, close


def announce_waiting(log: Log, closing: Closing) -> None:
    """After a scheduled close: what is blocked, and a preview of what only a person may issue."""
    outbox.announce_new(
        log,
        "invoice.blocked",
        _by_period(closing.blocked),
    )
    left = {_subject(*period): period[0] for period in closing.left_to_a_person}
    with log.database.read() as tx:
        new = outbox.unannounced(tx, "invoice.ready", left)
    if new:
        preview = close(
            log, CloseOptions(dry_run=True, customers={left[subject] for subject in new})
        )
        outbox.announce_new(log, "invoice.ready", dict(_previews(preview)))
        outbox.announce_new(log, "invoice.blocked", _by_period(preview.blocked))


def _by_period(blocked: Sequence[Blocked]) -> dict[str, Blocked]:
    return {
        _subject(block.customer, block.period_start, block.subscription): block for block in blocked
    }


def _previews(preview: Closing) -> Iterator[tuple[str, object]]:
    for invoice, subscription in zip(preview.issued, preview.issued_for, strict=True):
        if invoice.purpose == "period":
            yield _subject(invoice.customer, invoice.period_start, subscription), invoice


def _subject(*parts: object) -> str:
    return codec.encode(parts)
