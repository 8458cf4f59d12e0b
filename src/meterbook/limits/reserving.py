"""Sets money aside. All who reserve take the write lock, so no two can be given the same room."""

from collections.abc import Sequence

from msgspec.structs import replace

from meterbook.core.decimals import ZERO
from meterbook.core.instants import from_micros, to_micros
from meterbook.events import reservations
from meterbook.events.reservations import Reservation
from meterbook.events.store.chain import Log
from meterbook.limits.checks import Check, Position, Question, decide


def reserve(log: Log, asked: Sequence[tuple[Question, Position]]) -> list[Check]:
    """In order, and in one transaction."""
    answers, made = [], []
    with log.database.write() as tx:
        now = log.now()
        payers = {position.standing.payer for _, position in asked}
        by_payer = reservations.uncounted(tx, min(its.cut for _, its in asked), now, payers)
        reported = reservations.reported(tx, {question.request_id or "" for question, _ in asked})
        for question, position in asked:
            key, payer = (position.customer, question.request_id or ""), position.standing.payer
            held = [its for its in by_payer.get(payer, ()) if its.ended_seq > position.cut]
            if key in reported:
                only_asking = replace(question, reserve=ZERO, reserve_quantity=ZERO)
                answers.append(decide(only_asking, position, held))
                continue
            amount, meter, quantity = question.reserve, question.meter, question.reserve_quantity
            until = to_micros(now + question.expires_in)
            new = Reservation(*key, payer, amount, meter, quantity, question.dimensions, until)
            old = next((its for its in held if (its.customer, its.request_id) == key), None)
            check = decide(question, position, [its for its in held if its is not old])
            was_granted = old and replace(new, expires_at=old.expires_at) == old
            if was_granted and check.reason != "feature":
                check = replace(check, allowed=True, reason=None, detail=None)
            elif check.allowed:
                by_payer[payer] = [*(its for its in by_payer.get(payer, ()) if its is not old), new]
                made.append(old := new)
            answers.append(replace(check, reserved_until=old and from_micros(old.expires_at)))
        reservations.save(tx, made)
    return answers
