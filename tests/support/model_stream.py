"""A model of Kafka and of the Flink job, which writes a real archive. It needs no Java.

`integrations/test_flink.py` checks that the real job gives the same rows.
"""

import json
from collections import Counter
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq

from meterbook.catalog import catalog_store
from meterbook.core.instants import to_micros
from meterbook.events import partitions, stream_progress
from meterbook.events.store import ownership
from meterbook.events.stream_progress import StreamProgress
from meterbook.events.topics import Origin
from meterbook.ingest.deliveries.passing_on import RELAYED, relayed
from meterbook.ingest.files.reading import of_records
from meterbook.ingest.options import FileOptions, Wanted
from meterbook.ingest.validation import Validator
from meterbook.integrations.flink.following import Follower

_TIME = pa.timestamp("us", "UTC")
ROWS = pa.schema(
    {"topic": pa.string(), "partition": pa.int32(), "offset": pa.int64(), "outcome": pa.string()}
    | {field.name: field.type for field in RELAYED if field.name != "known"}
    | {"timestamp": pa.timestamp("ms", "UTC")}
    | {"occurred_at": _TIME, "first_at": _TIME, "value": pa.binary(), "headers": pa.string()}
)


def streaming(folder, *types, topic='topic = "usage"'):
    return f"""
        [streaming]
        types = {json.dumps(types)}
        brokers = "127.0.0.1:1"
        archive = "{folder}"
        {topic}
    """


def as_relayed(records, now, **alike):
    validator = Validator(FileOptions(), Wanted(), to_micros(now), live=True)
    return relayed(of_records(list(records), validator).events, **alike)


class ModelStream:
    """The books' catalog must have a [streaming] table already."""

    def __init__(self, shop, folder, partitions=2):
        self._shop, self.folder, self.partitions = shop, folder, partitions
        self._waiting, self._ends, self._first = [], Counter(), {}
        self._commit = {"number": 0, "id": ""}
        with shop.log.database.write() as tx:
            self._streaming = catalog_store.current_catalog(tx).streaming
            where = str(folder), "127.0.0.1:1", "relay"
            stream_progress.save(tx, StreamProgress(*where, books=ownership.mark_of(tx)))
        self.declare()
        self.restart()

    def restart(self):
        self.follower = Follower(self._shop.log, self._streaming, self.send, self.declare)

    def declare(self):
        if source := self._streaming.source:
            starts = dict.fromkeys(range(self.partitions), 0)
            partitions.declare(self._shop.log, source, Origin("model"), starts)

    def types(self):
        with self._shop.log.database.read() as tx:
            return catalog_store.current_catalog(tx).streamed_types

    def send(self, events):
        for event in events.to_pylist():
            self._add("relay", 0, event | {"outcome": "known" if event["known"] else None})
        return {0: self._ends["relay", 0]}

    def produce(self, partition, *messages):
        """The job reads a dict, and leaves bytes unread."""
        for message in messages:
            if isinstance(message, dict):
                (row,) = as_relayed([message], self._shop.now).to_pylist()
            else:
                row = {"outcome": "unread", "value": message, "headers": "[]"}
            self._add(
                self._streaming.topic, partition, {"stamped": False, "attributed": False} | row
            )

    def _add(self, topic, partition, row):
        place = {"topic": topic, "partition": partition, "offset": self._ends[topic, partition]}
        self._waiting.append(place | {"timestamp": 0} | row)
        self._ends[topic, partition] += 1

    def checkpoint(self, files=2):
        rows, self._waiting = list(map(self._identified, self._waiting)), []
        (self.folder / "commits").mkdir(parents=True, exist_ok=True)
        size, listed = -(-len(rows) // files), []
        for start in range(0, len(rows), size or 1):
            table = pa.Table.from_pylist(rows[start : start + size], ROWS)
            pq.write_table(table, self.folder / (name := f"{uuid4()}.parquet"))
            listed.append({"path": name, "rows": len(table)})
        if listed:
            number, previous = self._commit["number"] + 1, self._commit["id"]
            self._commit = {"number": number, "id": uuid4().hex, "previous": previous}
            path = self.folder / f"commits/{number:012}.json"
            path.write_text(json.dumps(self._commit | {"files": listed}))
        return rows

    def _identified(self, row):
        if row.get("outcome") == "unread":
            return row
        said, found = (row["occurred_at"], row["data"]), set()
        keys = [(row["customer"], row["type"], row["id"])]
        if row["vendor"] == "orb":
            keys.append((row["customer"], row["id"]))
        elif row["request_id"]:
            keys.append((row["customer"], row["type"], row["occurred_at"], row["request_id"]))
        for key in keys:
            first = (self._first.pop if row.get("outcome") == "known" else self._first.get)(
                key, None
            )
            found.add("accepted" if not first else "duplicate" if first == said else "doubtful")
            if self._first.setdefault(key, said)[0] != said[0]:
                row["first_at"] = first[0]
        return row | {
            "outcome": row.get("outcome") or (found.pop() if len(found) == 1 else "doubtful")
        }

    def step(self):
        self.checkpoint()
        return self.follower.take()

    def settle(self):
        """Until all that was sent is in the books, and the job knows all that they have."""
        while self.step():
            pass
        self.follower.announce()
        self.step()
