"""Reads files through into parcels, and refuses one that is ambiguous or wrong throughout."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cache
from itertools import islice

import msgspec
from msgspec.structs import replace

from meterbook import codec
from meterbook.errors import InvalidFile
from meterbook.event import FIELDS
from meterbook.intake import files, json_rows, parquet_rows, table_rows
from meterbook.intake.files import FilePath, InputFile
from meterbook.intake.options import FileOptions, Progress, Wanted
from meterbook.intake.shapes import Fields
from meterbook.intake.spool import Parcel, Spool
from meterbook.intake.validation import Row, Validator
from meterbook.log.imports import Chunk

_PIECE_ROWS = 5_000
_decode_lines = msgspec.json.Decoder(Fields, float_hook=Decimal).decode_lines


class Reader:
    def __init__(
        self,
        spool: Spool,
        options: FileOptions,
        wanted: Wanted,
        now: int,
        progress: Progress,
        replay: bool = False,
    ) -> None:
        self._spool, self._options, self._wanted = spool, options, wanted
        self._now, self._progress, self._replay = now, progress, replay

    def file(self, path: FilePath) -> Parcel:
        with files.opened(path, self._options.encoding) as file:
            return self.opened(file)

    def opened(self, file: InputFile) -> Parcel:
        def pieces(validator: Validator) -> Iterator[Chunk]:
            options = self._options
            made: Iterator[Chunk]
            if file.format == "json" and json_rows.has_lines(file, _event_keys(options)):
                made = (_of_lines(*block, validator) for block in json_rows.blocks(file))
            else:
                made = _validated(rows_of(file, options, self._wanted), validator)
            for piece in made:
                self._progress(f"Reading {file.name}", file.position, file.size)
                yield piece

        return self._parcel(file.name, pieces, self._options)

    def records(self, name: str, records: Iterable[Mapping[str, object]]) -> Parcel:
        listed = list(records)
        return self._parcel(
            name, lambda one: _validated(json_rows.numbered(listed), one), self._options
        )

    def _parcel(
        self, name: str, pieces: Callable[[Validator], Iterable[Chunk]], options: FileOptions
    ) -> Parcel:
        parcel = self._spool.parcel(name)
        validator = Validator(options, self._wanted, self._now, parcel.content_id, self._replay)
        for piece in pieces(validator):
            parcel.add(piece)
        try:
            order = validator.times.dates.settled_order()
        except ValueError as error:
            raise InvalidFile(f"{name}, {error}") from None
        if order:
            return self._parcel(name, pieces, replace(options, date_order=order))
        _refuse_if_all_wrong(parcel, validator)
        return parcel


def rows_of(file: InputFile, options: FileOptions, wanted: Wanted) -> Iterator[Row]:
    if file.format == "json":
        return json_rows.rows(file, _event_keys(options))
    taken = {*options.map, *options.set} - wanted.fields
    known = {*FIELDS, "ingested_at", "source"} - taken | {*options.columns, *wanted.fields}
    if file.format == "parquet":
        return parquet_rows.rows(file, known)
    return table_rows.rows(file, known, options, wanted)


def _event_keys(options: FileOptions) -> set[str]:
    return {*FIELDS, "specversion", *options.columns} - {"data"}


def _of_lines(numbers: range, block: str, validator: Validator) -> Chunk:
    """A block of JSON Lines, decoded in one call if every line has just an event's fields."""
    shaped = []
    if validator.shape.as_is:
        with suppress(ValueError, ArithmeticError, RecursionError):
            shaped = _decode_lines(block)
    if len(shaped) != len(numbers):
        return validator.chunk(json_rows.line_rows(numbers, block))
    lines = cache(block.split)
    return validator.shaped_chunk(numbers, shaped, lambda at: codec.decode_exact(lines("\n")[at]))


def _validated(rows: Iterator[Row], validator: Validator) -> Iterator[Chunk]:
    while (piece := validator.chunk(islice(rows, _PIECE_ROWS))).events.num_rows or piece.rejects:
        yield piece


def _refuse_if_all_wrong(parcel: Parcel, validator: Validator) -> None:
    """Refuse a file with no good row if an option would mend it, or one cause explains it."""
    if parcel.events or not validator.faults:
        return
    faults = list(validator.faults.values())
    mendable = [found for found in faults if found[1].remedy]
    one_cause = len(faults) == 1 and faults[0][1].cause and parcel.rejects > 1
    if mendable or one_cause or validator.faults.keys() == {"not JSON"}:
        row, fault = (mendable or faults)[0]
        raise InvalidFile(
            f"{parcel.name}, row {row}: {fault.reason}\nNo row can be read, so nothing was stored."
        )
