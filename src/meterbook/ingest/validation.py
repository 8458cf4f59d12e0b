"""Makes events of records, a column at a time, and rejects those that cannot be one."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from meterbook.core import codec
from meterbook.core.errors import quoted
from meterbook.events import event
from meterbook.events.event import FURTHEST_AHEAD, INCOMING, LARGEST_EVENT, Chunk, Reject
from meterbook.ingest import scalars, times
from meterbook.ingest.faults import BadRow
from meterbook.ingest.options import FileOptions, Wanted
from meterbook.ingest.scalars import ABSENT
from meterbook.ingest.shapes import CloudFields, EventFields, Record, Shaper, as_object, missing

T = TypeVar("T")

_FEW = 8  # rows, which are read more quickly one by one
_LONGEST_REASON = 2_000

# A row's number in its file, and the record or why there is none.
Row = tuple[int, Record | BadRow]
ContentId = Callable[[str, str, int, str], str]

# For a replay, a batch also says when and by which source each event claims to have arrived.
REPLAYED = pa.schema([*INCOMING, ("ingested_at", pa.int64()), ("source", pa.string())])


class Validator:
    def __init__(
        self,
        options: FileOptions,
        wanted: Wanted,
        now: int,
        content_id: ContentId | None = None,
        replay: bool = False,
        live: bool = False,
    ) -> None:
        """`live` is for senders' records: each stands alone, and no file option can mend it."""
        self.suggests_options = not live
        self.times = times.TimeReader(options.timezone, options.date_order, alone=live)
        self.shape = Shaper(options, wanted)
        self.content_id = content_id if options.id_from_content else None
        self.now, self.replay, self.meters_source = now, replay, "source" in wanted.fields
        # The first fault of each cause, with its row.
        self.faults: dict[str | None, tuple[int, BadRow]] = {}
        self.skipped = 0

    def chunk(self, rows: Iterable[Row]) -> Chunk:
        numbers, shaped, records, rejects = [], [], [], []
        for number, record in rows:
            try:
                if isinstance(record, BadRow):
                    raise record
                if self.shape.skips(record):
                    self.skipped += 1
                    continue
                shaped.append(self.shape(record))
            except BadRow as fault:
                rejects.append(self._reject(number, record, fault))
            else:
                numbers.append(number)
                records.append(record)
        good = self.shaped_chunk(numbers, shaped, records.__getitem__)
        return Chunk(good.events, sorted([*rejects, *good.rejects], key=lambda reject: reject.row))

    def shaped_chunk(
        self,
        numbers: Sequence[int],
        shaped: Sequence[EventFields],
        record_at: Callable[[int], Record],
    ) -> Chunk:
        if not shaped:
            return Chunk((REPLAYED if self.replay else INCOMING).empty_table(), [])
        piece = _Piece(self, numbers, shaped, record_at)
        events = piece.table()
        faults = sorted(piece.faults.items(), key=lambda found: found[0])
        return Chunk(
            events, [self._reject(numbers[at], record_at(at), fault) for at, fault in faults]
        )

    def learn_from(self, other: "Validator") -> None:
        """Take in what a copy has found in later rows."""
        self.faults = other.faults | self.faults
        self.skipped += other.skipped
        self.shape.unseen &= other.shape.unseen
        self.times.dates.learn_from(other.times.dates)

    def _reject(self, number: int, record: Record | BadRow, fault: BadRow) -> Reject:
        if fault.cause not in self.faults or number < self.faults[fault.cause][0]:
            self.faults[fault.cause] = number, fault
        try:
            text = fault.content or codec.encode(record)
        except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
            text = reprlib.repr(record)
        reason = fault.reason if self.suggests_options else str(fault)
        reason = reason.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
        return Reject(
            number, reason[:_LONGEST_REASON], text[:LARGEST_EVENT].encode(errors="backslashreplace")
        )


class _Piece:
    """Some rows. A column that is plain throughout is read at once, and any other row by row."""

    def __init__(
        self,
        validator: Validator,
        numbers: Sequence[int],
        shaped: Sequence[EventFields],
        record_at: Callable[[int], Record],
    ) -> None:
        self._validator, self._numbers = validator, numbers
        self._shaped, self._record_at = shaped, record_at
        self.faults: dict[int, BadRow] = {}

    def table(self) -> pa.Table:
        shaped, replay = self._shaped, self._validator.replay
        columns = {
            "occurred_at": self._times([fields.occurred_at for fields in shaped]),
            "customer": self._names([fields.customer for fields in shaped], "customer"),
            "type": self._names([fields.type for fields in shaped], "type"),
            "row": pa.array(self._numbers, pa.int64()),
            "stamped": pa.repeat(False, len(shaped)),
            "extensions": (
                pa.array([getattr(fields, "extensions", None) for fields in shaped], pa.string())
                if CloudFields in set(map(type, shaped))
                else pa.nulls(len(shaped), pa.string())
            ),
        }
        data = [
            fields.data if type(fields.data) is dict else as_object(fields.data)
            for fields in shaped
        ]
        if replay:
            arrivals = zip(*self._each(self._claimed_arrival, (None, None), data), strict=True)
            columns |= zip(
                REPLAYED.names[-2:], map(pa.array, arrivals, REPLAYED.types[-2:]), strict=True
            )
        self._check_not_ahead(columns["occurred_at"], columns.get("ingested_at"))
        spelled = scalars.all_encoded(data) or self._each(scalars.encoded, b"{}", data)
        columns["data"] = event.texts_of(spelled)
        columns["fingerprint"] = event.fingerprints_of(columns["occurred_at"], spelled)
        columns |= self._identities(columns)
        events = pa.table(columns, schema=REPLAYED if replay else INCOMING)
        if not self.faults:
            return events
        return events.filter(pa.array([at not in self.faults for at in range(len(shaped))]))

    def _each(self, read: Callable[..., T], stand_in: T, *columns: Iterable[Any]) -> list[T]:
        """Read each row that has no fault yet."""
        results = []
        for place, values in enumerate(zip(*columns, strict=True)):
            try:
                results.append(stand_in if place in self.faults else read(*values))
            except BadRow as fault:
                self.faults[place] = fault
                results.append(stand_in)
        return results

    def _times(self, values: list[Any]) -> pa.Array:
        def read(value: object, row: int) -> int:
            if value is None or value == "":
                raise BadRow("occurred_at: is blank")
            return self._validator.times.read(value, "occurred_at", row)

        plain = times.all_plain(values) if len(values) > _FEW else None
        return (
            pa.array(self._each(read, 0, values, self._numbers), pa.int64())
            if plain is None
            else plain
        )

    def _names(self, values: list[Any], field: str) -> pa.Array:
        read = partial(scalars.required_name, field=field)
        with suppress(TypeError):
            if all(map(scalars.is_plain_name, set(values))):
                return pa.array(values, pa.string())
        return pa.array(self._each(read, "", values), pa.string())

    def _claimed_arrival(self, data: Record) -> tuple[Any, Any]:
        if data.get("ingested_at") in (None, ""):
            return None, None
        # The way an event came is no part of what it says, so a retry by another is a duplicate.
        source = data.get("source") if self._validator.meters_source else data.pop("source", None)
        arrival = self._validator.times.read(data["ingested_at"], "ingested_at")
        return arrival, scalars.name_from(source, "source") or None

    def _check_not_ahead(self, occurred_at: pa.Array, claimed: pa.Array | None) -> None:
        now = self._validator.now
        latest = pc.add(now if claimed is None else claimed.fill_null(now), FURTHEST_AHEAD)
        for place in pc.indices_nonzero(pc.greater(occurred_at, latest)).to_pylist():
            problem = (
                f"{quoted(self._shaped[place].occurred_at)} is more than 24 hours in the future"
            )
            self.faults.setdefault(place, BadRow(f"occurred_at: {problem}", "future occurred_at"))

    def _identities(self, columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
        shaped, wanted = self._shaped, ("id", "request_id", "key", "request_key", "by_content")
        if len(shaped) > _FEW and all(fields.request_id is ABSENT for fields in shaped):
            ids = scalars.all_plain_ids([fields.id for fields in shaped])
            if ids is not None:
                none = pa.nulls(len(ids))
                found = ids, none.cast(pa.string()), event.keys_of(ids), none.cast(pa.binary())
                return dict(zip(wanted, (*found, pa.repeat(False, len(ids))), strict=True))
        content = (
            columns[name].to_pylist() for name in ("customer", "type", "occurred_at", "data")
        )
        rows = self._each(
            self._identity, ("", None, b"", None, False), range(len(shaped)), *content
        )
        return {
            name: pa.array(values, INCOMING.field(name).type)
            for name, values in zip(wanted, zip(*rows, strict=True), strict=True)
        }

    def _identity(
        self, place: int, customer: str, kind: str, at: int, data: str
    ) -> tuple[Any, ...]:
        fields = self._shaped[place]
        own_id = scalars.id_from(fields.id, "id")
        request_id = scalars.id_from(fields.request_id, "request_id")
        of_request = request_id and event.request_identity(request_id, at)
        if not (event_id := own_id or of_request):
            if self._validator.content_id:
                event_id = self._validator.content_id(customer, kind, at, data)
            elif fields.id is ABSENT and fields.request_id is ABSENT:
                raise missing(["id"], self._record_at(place))
            else:
                raise BadRow("id: is blank, and there is no request_id")
        return (
            event_id,
            request_id or None,
            event.key_of(event_id),
            event.request_key_of(event_id, request_id, at),
            not (own_id or request_id),
        )
