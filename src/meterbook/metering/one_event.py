"""Readers that show what one event does: it alone, and the log without it."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from meterbook.events.event import STORED
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View


class Alone:
    """The event counts here, even if it has been voided or replaced."""

    def __init__(self, view: View, customer: str, at: int, seq: int) -> None:
        scope = Scope({customer: (at, at + 1)}, after=seq - 1, through=seq)
        self._events = pa.concat_tables(view.versions(scope, STORED.names))
        self._customer, self._at = customer, at

    def standing(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
        start, end = (scope.times or {}).get(self._customer, (0, 0))
        if start <= self._at < end:
            yield self._events


class Without:
    def __init__(self, view: View, seq: int) -> None:
        self._view, self._seq = view, seq

    def standing(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
        for events in self._view.standing(scope, columns):
            yield events.filter(pc.field("seq") != self._seq)
