"""Makes events of records, and rejects those that cannot be one."""

import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import pyarrow as pa

from meterbook import codec, event, names
from meterbook.errors import quoted
from meterbook.event import FURTHEST_AHEAD, INCOMING, LARGEST_EVENT
from meterbook.intake.faults import BadRow
from meterbook.intake.options import FileOptions, Wanted
from meterbook.intake.scalars import encoded, name_from
from meterbook.intake.shapes import Record, Shaper, as_object, missing
from meterbook.intake.times import TimeReader
from meterbook.log.imports import Chunk
from meterbook.log.set_aside import Reject

# A row's number in its file, and the record or why there is none.
Row = tuple[int, Record | BadRow]

# For a replay, a batch also says when and by which source each event claims to have arrived.
REPLAYED = pa.schema([*INCOMING, ("ingested_at", pa.int64()), ("source", pa.string())])


class Validator:
    def __init__(
        self,
        options: FileOptions,
        wanted: Wanted,
        now: int,
        content_id: Callable[[str, str, int, str], str],
        replay: bool = False,
    ) -> None:
        self.times = TimeReader(options.timezone, options.date_order)
        self.schema = REPLAYED if replay else INCOMING
        # The first fault of each cause, with its row.
        self.faults: dict[str | None, tuple[int, BadRow]] = {}
        self.first_doubtful_row: int | None = None
        self._shape = Shaper(options, wanted)
        self._content_id = content_id if options.id_from_content else None
        self._now, self._replay, self._meters_source = now, replay, "source" in wanted.fields

    def chunk(self, rows: Iterable[Row]) -> Chunk:
        events, rejects = [], []
        for number, record in rows:
            try:
                if isinstance(record, BadRow):
                    raise record
                events.append(self._event(number, record))
            except BadRow as fault:
                self.faults.setdefault(fault.cause, (number, fault))
                rejects.append(Reject(number, fault.reason, _content(record, fault)))
            if self.times.doubtful and not self.first_doubtful_row:
                self.first_doubtful_row = number
        if not events:
            return Chunk(self.schema.empty_table(), rejects)
        columns = map(pa.array, zip(*events, strict=True), self.schema.types)
        return Chunk(pa.table(list(columns), schema=self.schema), rejects)

    def _event(self, number: int, record: Record) -> tuple[Any, ...]:
        fields = self._shape(record)
        if lacking := [name for name in ("occurred_at", "customer", "type") if name not in fields]:
            raise self._all_missing(lacking, fields, record)
        if fields["occurred_at"] in (None, ""):
            raise BadRow("occurred_at: is blank")
        occurred_at = self.times.read(fields["occurred_at"], "occurred_at")
        customer, kind = _required(fields, "customer"), _required(fields, "type")
        data = as_object(fields.get("data"))
        arrival = self._claimed_arrival(data) if self._replay else ()
        if occurred_at > ((arrival and arrival[0]) or self._now) + FURTHEST_AHEAD:
            problem = f"{quoted(fields['occurred_at'])} is more than 24 hours in the future"
            raise BadRow(f"occurred_at: {problem}", "future occurred_at")
        spelled = encoded(data)
        text = spelled.decode()

        own_id = name_from(fields.get("id"), "id", names.LONGEST_ID)
        request_id = name_from(fields.get("request_id"), "request_id", names.LONGEST_ID)
        of_request = request_id and event.request_identity(request_id, occurred_at)
        if not (event_id := own_id or of_request):
            if self._content_id:
                event_id = self._content_id(customer, kind, occurred_at, text)
            elif "id" in fields or "request_id" in fields:
                raise BadRow("id: is blank, and there is no request_id")
            else:
                raise missing(["id"], record)
        return (
            *(customer, kind, occurred_at, event_id, request_id or None, text, number),
            event.key_of(event_id),
            event.key_of(of_request) if of_request and of_request != event_id else None,
            event.fingerprint_of(occurred_at, spelled),
            not (own_id or request_id),
            *arrival,
        )

    def _all_missing(self, lacking: list[str], fields: Record, record: Record) -> BadRow:
        if not (self._content_id or "id" in fields or "request_id" in fields):
            lacking.append("id")
        return missing(lacking, record)

    def _claimed_arrival(self, data: Record) -> tuple[int | None, str | None]:
        # The way an event came is no part of what it says, so a retry by another is a duplicate.
        source = data.get("source")
        if data.get("ingested_at") in (None, ""):
            return None, None
        if not self._meters_source:
            data.pop("source", None)
        return self.times.read(data["ingested_at"], "ingested_at"), name_from(
            source, "source"
        ) or None


def _required(fields: Record, field: str) -> str:
    if not (name := name_from(fields[field], field)):
        raise BadRow(f"{field}: is blank")
    return name


def _content(record: Record | BadRow, fault: BadRow) -> bytes:
    try:
        text = fault.content or codec.encode(record)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
        text = reprlib.repr(record)
    return text[:LARGEST_EVENT].encode(errors="backslashreplace")
