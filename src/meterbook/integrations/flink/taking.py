"""Takes some of the archive's commits into the books, in one transaction."""

from collections import Counter
from collections.abc import Callable, Mapping
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.catalog.model import Streaming
from meterbook.core.errors import Refused
from meterbook.core.instants import from_micros, to_micros
from meterbook.events import imports, partitions, reservations, sources, stream_progress
from meterbook.events.append import Appended, append, arrived
from meterbook.events.deduplication import keys
from meterbook.events.deduplication.archived_keys import with_keys
from meterbook.events.deduplication.attribution import VENDOR
from meterbook.events.deduplication.deduplicator import Counts, Mode
from meterbook.events.event import INCOMING, STORED, Chunk, with_column
from meterbook.events.imports import Import
from meterbook.events.store import archived, chain, outlines, samples, summary_store
from meterbook.events.store.archived import ArchivedBatch
from meterbook.events.stream_progress import Offsets, StreamProgress
from meterbook.ingest.deliveries.passing_on import relayed
from meterbook.integrations.flink import unread
from meterbook.integrations.flink.commits import Commit
from meterbook.integrations.flink.intake import Intake, by_sender
from meterbook.integrations.flink.unread import Decode
from meterbook.metering.queries import SIGNED_BITS

_APPENDED_AT_ONCE = 50_000
_AS_SENT = [(name, "ascending") for name in ("topic", "partition", "offset")]
_NOTHING = STORED.empty_table()

Send = Callable[[pa.Table], Offsets]


class Taking:
    def __init__(self, intake: Intake, streaming: Streaming, decode: Decode, now: datetime) -> None:
        self._intake, self._streaming = intake, streaming
        self._unread = unread.validated(self._all("unread"), decode, now)
        for read in self._unread:
            reaches = sources.reaches(arrived(read.chunk.events, to_micros(now), None, 0))
            intake.note_reach(read.topic, read.partition, pc.max(reaches).as_py())
        self._sent: list[tuple[Offsets, bool]] = []
        self._imports: dict[str, Import] = {}
        self.counts = Counts()

    def _all(self, kind: str) -> pa.Table:
        return pa.concat_tables(getattr(triaged, kind) for triaged in self._intake.others)

    def pass_on(self, send: Send) -> None:
        """If what follows fails, they are sent again, and the job finds the repeats."""
        names = (self._name_of(read.partition) for read in self._unread)
        first = [
            relayed(read.chunk.events, sender=name, source=name)
            for name, read in zip(names, self._unread, strict=True)
        ]
        for parts, again in (
            (first, False),
            ([relayed(self._all("renamed"), attributed=True)], True),
        ):
            if any(map(len, parts)):
                self._sent.append((send(pa.concat_tables(parts)), again))

    def _name_of(self, partition: int) -> str:
        return partitions.name_of(self._intake.topic, partition)

    def write(self, tx: Connection, last: Commit, now: datetime) -> None:
        for offsets, again in self._sent:
            sources.wait_for_stream(tx, offsets, now, again)
        self._record_batch(tx, now)
        for sender, count in self._intake.duplicates.items():
            self._count(self._import_of(tx, sender, now), Counts(duplicate=count))
        for read in self._unread:
            if rejects := read.chunk.rejects:
                record = self._import_of(tx, (name := self._name_of(read.partition), name), now)
                imports.receive(tx, record, Chunk(INCOMING.empty_table(), rejects), now)
                self.counts.rejected += len(rejects)
        self._append(tx, self._all("unstreamed"), now, has_rivals=False)
        self._append(tx, self._all("doubtful").sort_by(_AS_SENT), now, has_rivals=True)
        for record in self._imports.values():
            imports.save(tx, record)
        self._advance(tx, last, now)

    def _import_of(self, tx: Connection, sender: tuple[str, str | None], now: datetime) -> Import:
        name, source = sender
        if name not in self._imports:
            self._imports[name] = imports.of_hour(tx, name, source, None, now)
        return self._imports[name]

    def _count(self, record: Import, counts: Counts, seqs: range = range(0)) -> None:
        record.received += counts.accepted + counts.duplicate
        record.add(Appended({record.id: counts}, _NOTHING, _NOTHING, seqs))
        self.counts += counts

    def _record_batch(self, tx: Connection, now: datetime) -> None:
        if not (intake := self._intake).files:
            return
        records = {sender: self._import_of(tx, sender, now) for sender in intake.accepted}
        outline, by_source = intake.outline(), Counter[str]()
        for (_, source), count in intake.accepted.items():
            by_source.update({source: count} if source else {})
        packed = summary_store.packed(outline)
        rows = sum(file.rows for file in intake.files)
        batch = ArchivedBatch(
            after=archived.latest(tx)[0],
            first_seq=(first_seq := _first_seq(chain.head_of(tx).seq, rows)),
            last_seq=first_seq + rows - 1,
            first_at=pc.min(outline["first_at"]).as_py(),
            last_at=pc.max(outline["last_at"]).as_py(),
            types=tuple(pc.unique(outline["type"]).to_pylist()),
            import_ids=tuple(record.id for record in records.values()),
            outline=summary_store.digest_of(packed),
            at=now,
            events=intake.accepted.total(),
            files=tuple(intake.files),
            topic=intake.topic,
            senders=tuple(name for name, _ in records),
            sizes=tuple(intake.accepted[sender] for sender in records),
            sources=by_source,
        )
        archived.record(tx, batch)
        derived = {outlines.NAME: packed, samples.NAME: summary_store.packed(intake.sample())}
        summary_store.save(tx, batch, derived | intake.summaries)
        pairs = zip(outline["customer"].to_pylist(), outline["type"].to_pylist(), strict=True)
        keys.add_streams(tx, set(pairs))
        seqs = range(batch.first_seq, batch.last_seq + 1)
        for sender, record in records.items():
            self._count(record, Counts(accepted=intake.accepted[sender]), seqs)
        if intake.requests:
            reservations.end(tx, pa.concat_tables(intake.requests), batch.last_seq, now)

    def _append(self, tx: Connection, messages: pa.Table, now: datetime, has_rivals: bool) -> None:
        """The books decide on these by their own rules, and store any that are new."""
        for start in range(0, len(messages), _APPENDED_AT_ONCE):
            part = messages.slice(start, _APPENDED_AT_ONCE)
            records = {}
            for sender, count in by_sender(part).items():
                records[sender[0]] = record = self._import_of(tx, sender, now)
                record.received += count
            times = {*part["occurred_at"].to_pylist(), *part["first_at"].drop_null().to_pylist()}
            mode = Mode(rivals_at=times if has_rivals else ())
            appended = append([tx], _incoming(part, records, now), now, mode)
            for record in records.values():
                record.add(appended)
            self.counts += appended.counts

    def _advance(self, tx: Connection, last: Commit, now: datetime) -> None:
        intake, topic = self._intake, self._streaming.topic or ""
        known, progress = partitions.of_topic(tx, intake.topic), progress_of(tx)
        chunks = {read.partition: read.chunk for read in self._unread if read.topic == topic}
        for number, end in intake.ends(topic).items():
            if number in progress.rewound.get(intake.topic, ()):
                continue  # this job has skipped offsets, which the rebuilt one must still read
            offsets = range(known[number].next, max(end, known[number].next))
            reach = from_micros(at) if (at := intake.reaches[topic].get(number)) else None
            rejections = unread.rejections(chunks.get(number), intake.offsets(topic, number))
            partitions.advance(tx, intake.topic, number, offsets, now, reach, None, rejections)
        lasts = {**progress.last_messages, **intake.last_messages[topic]}
        moved = progress.after_taking(intake.ends(progress.relay))
        stream_progress.save(
            tx, replace(moved, commit=last.number, commit_id=last.id, last_messages=lasts)
        )


def progress_of(tx: Connection) -> StreamProgress:
    if (progress := stream_progress.load(tx)) is None:
        raise Refused("the job has never run on these books; start it with `meterbook flink run`")
    return progress


def _first_seq(head: int, rows: int) -> int:
    """A summary's part in a signature can be worked out only if the signed bits do not wrap."""
    return (
        head + 1
        if ((head + 1) & SIGNED_BITS) + rows <= SIGNED_BITS
        else ((head + 1) | SIGNED_BITS) + 1
    )


def _incoming(messages: pa.Table, records: Mapping[str, Import], now: datetime) -> pa.Table:
    events = with_keys(messages).rename_columns({"offset": "row"})
    events = events.append_column("by_content", pa.repeat(False, len(events)))
    events = arrived(events.select(INCOMING.names).cast(INCOMING), to_micros(now), None, 0)
    which = pc.index_in(messages["sender"], pa.array(records.keys(), pa.string()))
    import_ids = pa.array([record.id for record in records.values()], pa.int64()).take(which)
    events = with_column(with_column(events, "import_id", import_ids), "source", messages["source"])
    return events.append_column(VENDOR, messages[VENDOR])
