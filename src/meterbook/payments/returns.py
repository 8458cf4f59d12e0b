"""The commands that settle a row of money going out. Only a person knows which one is right."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal

from meterbook.core.decimals import minus, plain, total
from meterbook.core.display import shown
from meterbook.payments.position import Earlier, Position
from meterbook.payments.repeats import is_on_its_day
from meterbook.payments.transfers import Transfer

_MOST_PAYMENTS = 3


def advice(position: Position, transfer: Transfer, size: Decimal) -> Iterator[str]:
    named, by_reference = transfer.named.invoices, defaultdict[str, list[Earlier]](list)
    for its in position.standing(named):
        if its.amount > 0:
            by_reference[its.reference].append(its)
        elif its.is_a_return and is_on_its_day(transfer, its):
            # A bank's fee makes the amounts differ, and a second payment must not go for it.
            yield (
                f"if it is the return of {shown(its.amount.copy_abs())} that was recorded for"
                f" {its.day}, there is nothing more to record"
            )
    sums = {name: total(its.amount for its in parts) for name, parts in by_reference.items()}
    for name in sorted(sums, key=lambda name: minus(sums[name], size).copy_abs())[:_MOST_PAYMENTS]:
        yield (
            f"if the payment of {shown(sums[name])} of {by_reference[name][0].day} came back, run"
            f" {to_take_back(position, transfer, by_reference[name])}"
        )
    if len(sums) > _MOST_PAYMENTS:
        yield "`meterbook payments list` shows the references of the other payments"
    if len(named) == 1 and transfer.reference and (sums or position.owed[named[0]].open < 0):
        number, amount = position.owed[named[0]].number, ("--amount", plain(size))
        command = _command(transfer, "refund", number, transfer.reference, *amount)
        yield f"if it is a refund, run {command}"
    else:
        yield "if it is a refund, use `meterbook payments refund` with this row's reference"


def to_take_back(position: Position, transfer: Transfer, parts: Sequence[Earlier]) -> str:
    """By the payment's own reference: that of a row which returns it would take back nothing."""
    return (
        " and ".join(
            _command(transfer, "fail", position.number_of(its.invoice), its.reference)
            for its in parts
            if its.stands and its.amount > 0
        )
        or "`meterbook payments reverse` for what was recorded"
    )


def _command(transfer: Transfer, verb: str, number: str, reference: str, *more: str) -> str:
    day = ["--date", transfer.row.at.date().isoformat()] if transfer.row.at else []
    words = [verb, "--invoice", number, "--reference", reference, *more, *day]
    return f"`meterbook payments {shlex.join(words)}`"
