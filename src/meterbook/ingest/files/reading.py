"""Reads files through into the spool, and refuses one that is ambiguous or wrong throughout."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from meterbook.core.errors import InvalidFile, quoted
from meterbook.core.runtime.threads import CORES
from meterbook.events.event import FIELDS, Chunk
from meterbook.ingest.files import (
    input_files,
    json_rows,
    last_rows,
    nested_rows,
    parquet_rows,
    table_rows,
    workers,
)
from meterbook.ingest.files.input_files import FilePath, InputFile
from meterbook.ingest.files.spool import ImportSpool, SpooledFile
from meterbook.ingest.options import FileOptions, Progress, Wanted
from meterbook.ingest.shapes import EventFields
from meterbook.ingest.validation import Row, Validator

_PIECE_ROWS = 5_000
_IN_MEMORY = "(records)"


class Reader:
    def __init__(
        self,
        spool: ImportSpool,
        options: FileOptions,
        wanted: Callable[[], Wanted],
        now: int,
        progress: Progress,
        replay: bool = False,
    ) -> None:
        self._spool, self._options, self._wanted = spool, options, wanted
        self._now, self._progress, self._replay = now, progress, replay

    def file(self, path: FilePath) -> SpooledFile:
        with input_files.opened(path, self._options.encoding) as file:
            return self.opened(file)

    def opened(self, file: InputFile) -> SpooledFile:
        def pieces(validator: Validator) -> Iterator[Chunk]:
            for piece in self._pieces(file, validator):
                self._progress(f"Reading {file.name}", file.position, file.size)
                yield piece

        return self._import_file(file.name, pieces, self._options)

    def _pieces(self, file: InputFile, validator: Validator) -> Iterator[Chunk]:
        options = self._options
        is_plain_json = file.format == "json" and not options.rows
        if not (is_plain_json and json_rows.has_lines(file, _event_keys(options))):
            return _validated(rows_of(file, options, self._wanted()), validator)
        if file.size > workers.WORTH_STARTING and CORES > 1 and not options.id_from_content:
            return workers.validated(json_rows.blocks(file), validator)
        return (json_rows.validated_lines(block, validator) for block in json_rows.blocks(file))

    def records(self, records: Iterable[Mapping[str, object]]) -> SpooledFile:
        listed: list[Any] = list(records)
        if self._options.rows:
            listed = [row for _, row in nested_rows.rows(json_rows.numbered(listed), self._options)]
        return self._import_file(_IN_MEMORY, partial(_in_pieces, listed), self._options)

    def _import_file(
        self, name: str, pieces: Callable[[Validator], Iterable[Chunk]], options: FileOptions
    ) -> SpooledFile:
        import_file = self._spool.import_file(name, is_file=name != _IN_MEMORY)
        import_file.timezone = options.timezone
        # Events that need no reshaping are spared a look at the catalog.
        wanted = self._wanted() if options.map or options.id or self._replay else Wanted()
        validator = Validator(options, wanted, self._now, import_file.content_id, self._replay)
        validator.suggests_options = import_file.is_file
        read = pieces(validator)
        for piece in last_rows.kept(read) if options.keep_last else read:
            import_file.add(piece)
        try:
            order = validator.times.dates.settled_order()
        except ValueError as error:
            raise InvalidFile(f"{name}, {error}") from None
        if order:
            return self._import_file(name, pieces, replace(options, date_order=order))
        _refuse_if_all_wrong(import_file, validator)
        _refuse_unseen_columns(import_file, validator)
        return import_file


def rows_of(file: InputFile, options: FileOptions, wanted: Wanted) -> Iterator[Row]:
    outermost = _outermost_rows(file, options, wanted)
    return nested_rows.rows(outermost, options) if options.rows else outermost


def _outermost_rows(file: InputFile, options: FileOptions, wanted: Wanted) -> Iterator[Row]:
    if file.format == "json":
        return json_rows.rows(file, _event_keys(options), whole=bool(options.rows))
    taken = {*options.map, *options.set} - wanted.fields
    known = {*FIELDS, "ingested_at", "source"} - taken | {*options.columns, *wanted.fields}
    if file.format == "parquet":
        return parquet_rows.rows(file, known)
    return table_rows.rows(file, known, options, wanted)


def _event_keys(options: FileOptions) -> set[str]:
    return {*FIELDS, "specversion", *options.columns} - {"data"}


def _in_pieces(records: list[Any], validator: Validator) -> Iterable[Chunk]:
    if len(records) <= _PIECE_ROWS:
        return [of_records(records, validator)]
    return _validated(json_rows.numbered(records), validator)


def of_records(records: list[Any], validator: Validator) -> Chunk:
    if validator.shape.as_is:
        with suppress(msgspec.ValidationError):  # unless each has just an event's fields
            shaped = msgspec.convert(records, list[EventFields])
            return validator.shaped_chunk(range(1, len(records) + 1), shaped, records.__getitem__)
    return validator.chunk(json_rows.numbered(records))


def _validated(rows: Iterator[Row], validator: Validator) -> Iterator[Chunk]:
    while piece := list(islice(rows, _PIECE_ROWS)):
        yield validator.chunk(piece)


def _refuse_unseen_columns(import_file: SpooledFile, validator: Validator) -> None:
    if import_file.is_file and validator.shape.unseen and (import_file.events or validator.skipped):
        column = quoted(min(validator.shape.unseen))
        raise InvalidFile(f"{import_file.name}: no row has the column {column}")


def _refuse_if_all_wrong(import_file: SpooledFile, validator: Validator) -> None:
    """Refuse a file with no good row if an option would mend it, or one cause explains it."""
    if import_file.events or not validator.faults:
        return
    faults = list(validator.faults.values())
    mendable = [found for found in faults if found[1].remedy]
    one_cause = len(faults) == 1 and faults[0][1].cause and import_file.rejects > 1
    if mendable or one_cause or validator.faults.keys() == {"not JSON"}:
        row, fault = (mendable or faults)[0]
        raise InvalidFile(
            f"{import_file.name}, row {row}: {fault.reason if import_file.is_file else fault}\n"
            "No row can be read, so nothing was stored."
        )
