"""Reads some commits' files, outside the write lock, and gathers what the books will store."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection

from meterbook.catalog.model import Meter
from meterbook.core.errors import Damaged
from meterbook.core.instants import to_micros
from meterbook.core.runtime.threads import in_order
from meterbook.events import sources
from meterbook.events.store import archive_files, outlines, samples
from meterbook.events.store.archive_rewriting import changed_file
from meterbook.events.store.archived import ArchivedFile, intact
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import events_in
from meterbook.integrations.flink.commits import CommittedFile
from meterbook.integrations.flink.triage import Rules, Triaged, triage
from meterbook.metering import batch_summaries


class Intake:
    def __init__(self, log: Log, root: str, topic: str, rules: Rules, now: datetime) -> None:
        """`topic` is what the books call the one that producers write to."""
        self._log, self._root, self.topic, self._rules, self._now = log, root, topic, rules, now
        self.files: list[ArchivedFile] = []
        self.summaries: dict[str, bytes] = {}
        self._outlines, self._samples = list[pa.Table](), list[pa.Table]()
        self._offsets = defaultdict[tuple[str, int], list[pa.Array]](list)
        self.requests: list[pa.Table] = []  # of the events that are taken
        self.others: list[Triaged] = []
        # By sender and source.
        self.accepted, self.duplicates = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        # By Kafka's topic and partition. A last message is its offset and its timestamp.
        self.last_messages: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        self.reaches: dict[str, dict[int, int]] = defaultdict(dict)

    def read(self, files: Sequence[CommittedFile], meters: Mapping[str, Meter]) -> None:
        self.summaries = batch_summaries.summarize_batch(self._new_events(files), meters)

    def outline(self) -> pa.Table:
        return outlines.merged(self._outlines)

    def sample(self) -> pa.Table:
        return samples.merged(self._samples)

    def ends(self, topic: str) -> dict[int, int]:
        return {number: offset + 1 for number, (offset, _) in self.last_messages[topic].items()}

    def offsets(self, topic: str, partition: int) -> pa.ChunkedArray:
        """Of the messages that the job read as events."""
        return pa.chunked_array(self._offsets[topic, partition], pa.int64())

    def is_overtaken(self, tx: Connection, cut: int) -> bool:
        """Whether the books have stored one of these events themselves since the cut."""
        later = list(
            events_in(tx, Scope(types=self._rules.streamed, after=cut), ["id", "request_id"])
        )
        if not (self.files and sum(map(len, later))):
            return False
        theirs = pa.concat_tables(later)
        for file in self.files:
            ours = archive_files.messages_in(intact(self._root, file), ["id", "request_id"])
            for name in ours.column_names:
                among = pc.is_in(ours[name].filter(file.which()), theirs[name].drop_null())
                if pc.any(among).as_py():
                    return True
        return False

    def _new_events(self, files: Sequence[CommittedFile]) -> Iterator[pa.Table]:
        seq = 0
        for file, parquet, messages in in_order(self._opened, files):
            with self._log.database.read() as tx:
                triaged = triage(tx, messages, self._rules)
            self._note_places(messages)
            self.duplicates.update(by_sender(triaged.duplicates))
            self.others.append(triaged.without_bulk())
            numbered = messages.append_column("seq", pa.arange(seq, seq + len(messages)))
            if len(events := numbered.filter(triaged.taken)):
                seq += len(messages)
                self.files.append(ArchivedFile.of(file.path, parquet, triaged.taken))
                self.accepted.update(by_sender(events))
                self._outlines.append(outlines.of_events(events))
                self._samples.append(samples.of_events(events))
                if self._rules.ends_reservations:
                    self.requests.append(events.select(["customer", "request_id"]).drop_null())
                yield events.select(batch_summaries.COLUMNS)

    def _opened(self, file: CommittedFile) -> tuple[CommittedFile, pa.Buffer, pa.Table]:
        parquet = archive_files.fetch(self._root, file.path)
        try:
            parquet = parquet and self._trimmed(file, parquet)
            messages = None if parquet is None else archive_files.messages_in(parquet)
        except (pa.ArrowException, OSError):
            messages = None
        if messages is None or len(messages) != file.rows:
            raise Damaged(f"{file.path} in the archive at {self._root} is missing or damaged")
        return file, parquet, archive_files.with_senders(messages, self.topic).combine_chunks()

    def _trimmed(self, file: CommittedFile, parquet: pa.Buffer) -> pa.Buffer:
        """The job archives all that it reads. No checksum covers the file yet, so it can change."""
        trimming = self._rules.trimming
        if not (trimming and (new := changed_file(parquet, trimming.events))):
            return parquet
        archive_files.write(self._root, file.path, new)
        return pa.py_buffer(new)

    def _note_places(self, messages: pa.Table) -> None:
        arrival = pa.repeat(to_micros(self._now), len(messages))
        reach = sources.reaches(messages.append_column("ingested_at", arrival))
        groups = messages.append_column("reach", reach).group_by(["topic", "partition"])
        furthest = groups.aggregate([("offset", "max"), ("reach", "max")])
        lasts = messages.filter(pc.is_in(messages["offset"], furthest["offset_max"]))
        for last in furthest.to_pylist():
            topic, number, offset = last["topic"], last["partition"], last["offset_max"]
            is_it = pc.field("offset") == offset
            is_it &= (pc.field("partition") == number) & (pc.field("topic") == topic)
            message = offset, lasts.filter(is_it)["timestamp"][0].as_py()
            known = self.last_messages[topic]
            known[number] = max(message, known.get(number, message))
            self.note_reach(topic, number, last["reach_max"])
        events = messages.select(["topic", "partition", "offset"]).filter(
            pc.is_valid(messages["id"])
        )
        lists = events.group_by(["topic", "partition"]).aggregate([("offset", "list")])
        for topic, number, offsets in zip(*lists.columns, strict=True):
            self._offsets[topic.as_py(), number.as_py()].append(offsets.values)

    def note_reach(self, topic: str, number: int, reach: int | None) -> None:
        if reach:
            self.reaches[topic][number] = max(reach, self.reaches[topic].get(number, 0))


def by_sender(messages: pa.Table) -> dict[tuple[str, str], int]:
    counts = messages.group_by(["sender", "source"]).aggregate([([], "count_all")])
    return {(row["sender"], row["source"]): row["count_all"] for row in counts.to_pylist()}
