"""The log as one Parquet file that any warehouse can read."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from meterbook.core.errors import Refused
from meterbook.core.runtime.duckdb_sessions import gathered
from meterbook.core.runtime.new_files import new_file
from meterbook.events.corrections import with_standing
from meterbook.events.event import EXPORTED, STORED
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.events.store.view import View

_SCHEMA = EXPORTED.append(pa.field("standing", pa.bool_()))
_OTHER_FORMATS = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".gz"}


def export_events(view: View, path: Path, everything: bool, customer: str | None) -> int:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise Refused(f"an export is Parquet, so end its name in .parquet, not {path.suffix}")
    scope, written = Scope({customer: ALWAYS} if customer else None), 0
    with new_file(path) as partial, pq.ParquetWriter(partial, _SCHEMA, compression="zstd") as file:
        for part in gathered(view.versions(scope, STORED.names), 100_000):
            events = with_standing(view, part)
            # By default a plain sum over the file is right.
            events = events if everything else events.filter(events["standing"])
            file.write_table(events.cast(_SCHEMA))
            written += events.num_rows
    return written
