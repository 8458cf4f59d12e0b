"""Tells the job of the events of streamed types that the books stored themselves.

They come from before a type was moved over, from files, and from doubtful messages. Until the job
knows their keys, it may take a conflict for a duplicate, so the books check those customers.
"""

from collections.abc import Collection, Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from meterbook.events import stream_progress
from meterbook.events.event import CONTENT
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.events.stream_progress import Announcement, Offsets, furthest
from meterbook.ingest.deliveries.passing_on import relayed
from meterbook.integrations.flink.taking import Send, progress_of


def announce(log: Log, types: Collection[str], send: Send) -> None:
    """One announcement at a time."""
    with log.database.read() as tx:
        progress, cut = progress_of(tx), chain.head_of(tx).seq
    if progress.announcement or all(progress.known.get(kind) == cut for kind in types):
        return
    offsets: Offsets = {}
    since = {kind: progress.known.get(kind, 0) for kind in types}
    for events in _stored(View(log.database, cut), since, [field.name for field in CONTENT]):
        offsets = furthest(offsets, send(relayed(events, sender="", known=True)))
    with log.database.write() as tx:
        if (latest := progress_of(tx)).relay == progress.relay and not latest.announcement:
            sent = replace(latest, announcement=Announcement(tuple(types), cut, offsets))
            stream_progress.save(tx, sent.after_taking({}))


class Unannounced:
    """The customers who have such events. It remembers them, since a whole history may be new."""

    def __init__(self) -> None:
        self._known: Mapping[str, int] = {}
        self._cut, self._customers = 0, set[str]()

    def at(self, view: View, known: Mapping[str, int]) -> set[str]:
        """`known` has a cut for each streamed type."""
        if known != self._known:
            self._known, self._cut, self._customers = known, 0, set()
        since = {kind: max(cut, self._cut) for kind, cut in known.items()}
        for events in _stored(view, since, []):
            self._customers.update(pc.unique(events["customer"]).to_pylist())
        self._cut = view.cut
        return self._customers


def _stored(view: View, since: Mapping[str, int], columns: list[str]) -> Iterator[pa.Table]:
    for after in set(since.values()):
        types = [kind for kind, cut in since.items() if cut == after]
        yield from view.in_books(Scope(types=types, after=after), columns)
