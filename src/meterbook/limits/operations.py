"""Checks and reservations, for a program that has the books open."""

from threading import Lock
from typing import Unpack

from meterbook.core import names
from meterbook.core.errors import Damaged
from meterbook.events import reservations
from meterbook.events.store.chain import Log
from meterbook.limits.checks import Check
from meterbook.limits.loading import routes_of
from meterbook.limits.questions import Asked, question_of
from meterbook.limits.reserving import reserve
from meterbook.limits.standings import Standings
from meterbook.limits.tracker import Tracker
from meterbook.limits.use import LimitsInUse, limits_in_use


def checks_tracker(log: Log) -> Tracker:
    return Tracker(log, lambda payer: payer.is_limited)


class Checks:
    """It keeps in memory those whom it has been asked about, so that later checks are quick."""

    def __init__(self, log: Log) -> None:
        self._log, self._lock = log, Lock()
        self._tracker, self._standings = checks_tracker(log), Standings()

    def check(self, customer: str, **asked: Unpack[Asked]) -> Check:
        """Whether a request may go ahead, by all that the books hold now."""
        question = question_of(customer, **asked)
        with self._lock:
            self._standings.apply(update := self._tracker.step([question.customer]))
            if not (position := self._standings.position_of(question.customer)):
                raise Damaged(update.failed[question.customer])
            question = self._standings.understood(question, position)
            if not (question.reserves and position.standing.is_limited(position.customer)):
                return self._standings.answer(question, position, update.as_of)
        return reserve(self._log, [(question, position)])[0]

    def in_use(self, customer: str) -> LimitsInUse:
        """The limits of whoever pays for them, and of that payer's children, with what is used."""
        return limits_in_use(self._log, names.required(customer, "customer"))

    def release(self, customer: str, request_id: str) -> bool:
        """End a reservation whose request did not go ahead. False if there was none."""
        name = names.required(customer, "customer")
        request = names.required(request_id, "request's id", names.LONGEST_ID)
        with self._log.database.write() as tx:
            owner = routes_of(tx, [name], now := self._log.now())[name].customer
            return reservations.release(tx, owner, request, now)
