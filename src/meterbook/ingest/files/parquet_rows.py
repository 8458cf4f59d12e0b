"""Records from Parquet."""

from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from meterbook.core.errors import InvalidFile
from meterbook.events.event import EXPORT_MARK
from meterbook.ingest.files import columns
from meterbook.ingest.files.input_files import InputFile
from meterbook.ingest.shapes import with_data_unpacked
from meterbook.ingest.validation import Row

_OF_THE_LOG = ("seq", "source", "import_id", "corrects", "backfill", "standing")


def rows(file: InputFile, wanted: Collection[str]) -> Iterator[Row]:
    try:
        parquet = pq.ParquetFile(file.binary(), pre_buffer=False, buffer_size=1 << 20)
        stored = parquet.schema_arrow
        is_export = EXPORT_MARK in (stored.metadata or {})
        kept = [name for name in stored.names if not (is_export and name in _OF_THE_LOG)]
        names, first = columns.matched(kept, wanted), 1
        for batch in parquet.iter_batches(5_000):
            if is_export:
                standing = batch.filter(batch["standing"]) if "standing" in stored.names else batch
                batch = standing.select(kept)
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
    if pa.types.is_decimal(column.type) and not column.type.scale:
        return [None if value is None else int(value) for value in column.to_pylist()]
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
    if pa.types.is_duration(kind):
        return pa.int64()
    is_time = pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind)
    return pa.string() if is_time else kind
