"""Records from Parquet."""

from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from meterbook.errors import InvalidFile
from meterbook.event import EXPORT_MARK, FIELDS
from meterbook.intake import columns
from meterbook.intake.files import InputFile
from meterbook.intake.shapes import with_data_unpacked
from meterbook.intake.validation import Row


def rows(file: InputFile, wanted: Collection[str]) -> Iterator[Row]:
    try:
        parquet = pq.ParquetFile(file.binary(), pre_buffer=False, buffer_size=1 << 20)
        is_export = EXPORT_MARK in (parquet.schema_arrow.metadata or {})
        names = (
            [*FIELDS, "ingested_at"]
            if is_export
            else columns.matched(parquet.schema_arrow.names, wanted)
        )
        first = 1
        for batch in parquet.iter_batches(5_000):
            if is_export:
                batch = batch.filter(batch["standing"]).select(names)
            for number, values in enumerate(zip(*map(_values, batch.columns), strict=True), first):
                yield number, with_data_unpacked(dict(zip(names, values, strict=True)))
            first += batch.num_rows
    except (pa.ArrowException, ValueError) as error:
        raise InvalidFile(f"{file.name}: cannot be read as Parquet: {error}") from error


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_floating(column.type):
        # The shortest decimal that gives this float is what its writer meant. NaN is a gap.
        texts = column.cast(pa.string()).to_pylist()
        return [None if text in (None, "nan") else Decimal(text) for text in texts]
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        try:
            column = column.cast(pa.large_string())  # some writers do not mark text as such
        except pa.ArrowInvalid:
            return [value and value.hex() for value in column.to_pylist()]
    return list(column.cast(_readable(column.type)).to_pylist(maps_as_pydicts="lossy"))


def _readable(kind: pa.DataType) -> pa.DataType:
    """The type with its times as text, since Python's own hold no nanoseconds."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_readable(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_readable(kind.value_type))
    is_time = pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind)
    return pa.string() if is_time else kind
