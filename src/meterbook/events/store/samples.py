"""A few events of each archived batch, from which to judge how late a large stream is."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection
from xxhash import xxh3_64_intdigest

from meterbook.core.instants import to_micros
from meterbook.events.store import summary_store
from meterbook.events.store.archived import ArchivedBatch

NAME = "sample"
COLUMNS = ["seq", "customer", "source", "occurred_at"]  # seqs count from the batch's first
_MOST_EVENTS, _MOST_BATCHES = 500, 1_000


def of_events(events: pa.Table) -> pa.Table:
    step = -(-len(events) // _MOST_EVENTS)
    return events.select(COLUMNS).take(pa.arange(0, len(events), step))


def merged(samples: Iterable[pa.Table]) -> pa.Table:
    return of_events(pa.concat_tables(samples))


def load(tx: Connection, batches: Sequence[ArchivedBatch]) -> Iterator[pa.Table]:
    """Of some of the batches: much the same ones from one call to the next."""
    step = 1 << (len(batches) // _MOST_BATCHES).bit_length()
    return chain.from_iterable(_of(tx, batch) for batch in batches if not _drawn(batch) % step)


def thinned(tx: Connection, batch: ArchivedBatch, one_in: int) -> Iterator[pa.Table]:
    """One of the batch's events in so many, on average. One may stand for several."""
    wanted = (batch.events + _drawn(batch) % one_in) // one_in
    for sample in _of(tx, batch) if wanted else ():
        places = (_drawn(batch) + n * len(sample) // wanted for n in range(wanted))
        yield sample.take([place % len(sample) for place in places])


def _drawn(batch: ArchivedBatch) -> int:
    return xxh3_64_intdigest(batch.last_seq.to_bytes(8))


def _of(tx: Connection, batch: ArchivedBatch) -> Iterator[pa.Table]:
    for sample in summary_store.load(tx, batch, [NAME]).values():
        sample = sample.set_column(0, "seq", pc.add(sample["seq"], batch.first_seq))
        for name, value in ("ingested_at", to_micros(batch.at)), ("backfill", False):
            sample = sample.append_column(name, pa.repeat(value, len(sample)))
        yield sample
