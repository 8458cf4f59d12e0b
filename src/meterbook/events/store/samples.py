"""A few events of each archived batch, from which alerts judge how late events come."""

from collections.abc import Iterable, Iterator, Sequence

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
    for batch in batches:
        if xxh3_64_intdigest(batch.last_seq.to_bytes(8)) % step:
            continue
        for sample in summary_store.load(tx, batch, [NAME]).values():
            sample = sample.set_column(0, "seq", pc.add(sample["seq"], batch.first_seq))
            yield sample.append_column("ingested_at", pa.repeat(to_micros(batch.at), len(sample)))
