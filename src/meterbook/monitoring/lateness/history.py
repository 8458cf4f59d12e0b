"""The log's past, minute by minute: the cut, and the watermark, at any time."""

from bisect import bisect_left, bisect_right
from datetime import datetime
from itertools import accumulate
from typing import Any

from meterbook.core.instants import HOUR, MICROSECOND, MINUTE, from_micros, to_micros
from meterbook.core.runtime.duckdb_sessions import duckdb_session
from meterbook.events import sources
from meterbook.events.sources import Source
from meterbook.events.store import chain
from meterbook.events.store.scope import Scope
from meterbook.invoicing.snapshot import Snapshot
from meterbook.monitoring.lateness.arrivals import in_log, load_arrivals


class History:
    def __init__(self, snapshot: Snapshot) -> None:
        believed = f"occurred_at <= ingested_at + {sources.SKEW // MICROSECOND}"
        with duckdb_session() as session:
            # An event that was voided later had moved the watermark all the same.
            load_arrivals(session, in_log(snapshot.view, Scope(), voided_too=True))
            minutes = session.execute(f"""
                SELECT max(ingested_at), source, max(seq), max(occurred_at) FILTER ({believed})
                FROM arrivals WHERE NOT backfill GROUP BY source, ingested_at // {MINUTE}
                ORDER BY 1""").fetchall()
        self._now, self._last_cut = to_micros(snapshot.now), snapshot.head.seq
        self._database = snapshot.view.database
        self._arrived = [row[0] for row in minutes]
        self._cuts: list[int] = list(accumulate((row[2] for row in minutes), max))
        with snapshot.view.database.read() as tx:
            self._retired = {
                name: source.heard_at for name, source in sources.load(tx).items() if source.retired
            }
            heartbeats = sources.past_heartbeats(tx)
        steps: list[tuple[int, Any, Any, Any]] = [
            (at, Source.delivered, name, reach) for at, name, _, reach in minutes if name
        ]
        steps += ((at, Source.heard, name, reach) for at, name, reach in heartbeats)
        self.has_sources = bool(steps)
        self._times, self._watermarks = list[int](), list[int]()
        if steps:
            self._follow(snapshot, steps)

    def cut_at(self, time: datetime) -> int:
        if to_micros(time) >= self._now:
            return self._last_cut
        place = bisect_right(self._arrived, to_micros(time))
        # Replayed books commit many arrivals at once, so their events say more than their batches.
        with self._database.read() as tx:
            return max(chain.cut_at(tx, time), self._cuts[place - 1] if place else 0)

    def passed(self, watermark: datetime) -> datetime | None:
        """When the watermark first reached a time."""
        place = bisect_left(self._watermarks, to_micros(watermark))
        return from_micros(self._times[place]) if place < len(self._times) else None

    def _follow(self, snapshot: Snapshot, steps: list[tuple[int, Any, Any, Any]]) -> None:
        rules, start = snapshot.catalog.sources, min(step[0] for step in steps)
        known = {
            name: Source(name, from_micros(start), rule=rule, declared=True)
            for name, rule in rules.items()
        }
        if any(rule.idle_after is not None for rule in rules.values()):
            steps += ((at, None, None, None) for at in range(start, self._now, HOUR))
        for at, move, name, reach in sorted(steps, key=lambda step: step[0]):
            now = from_micros(at)
            if move:
                known[name] = move(
                    known.get(name) or Source(name, now), now, reach and from_micros(reach)
                )
            # A source that has been retired is waited for until it was last heard.
            awaited = {
                k: source
                for k, source in known.items()
                if k not in self._retired or now < self._retired[k]
            }
            watermark = sources.positions_of(awaited, now).watermark
            if watermark and to_micros(watermark) > (
                self._watermarks[-1] if self._watermarks else 0
            ):
                self._times.append(at)
                self._watermarks.append(to_micros(watermark))
