"""Files of JSON Lines, as a batch for the archive."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct
from sqlalchemy import Connection

from meterbook.errors import InvalidFile
from meterbook.event import FIELDS
from meterbook.flink.script import Script
from meterbook.intake import files, json_rows
from meterbook.intake.files import FilePath
from meterbook.log import sources
from meterbook.log.archive import Part
from meterbook.storage.folders import Folder


class Files(Struct):
    paths: Sequence[FilePath]
    source: str | None

    def copy(self, script: Script, raw: Folder) -> Sequence[Part]:
        """Here, since Flink cannot say which line of a file came first."""
        parts: list[Part] = []
        for place, path in enumerate(self.paths):
            before = last = parts[-1].last if parts else 0
            with files.opened(path, None) as file, raw.writing(f"file-{place}") as copy:
                if file.format != "json" or not json_rows.has_lines(file, set(FIELDS) - {"data"}):
                    raise InvalidFile(f"{file.name}: Flink takes only JSON Lines")
                for numbers, block in json_rows.blocks(file):
                    lines = zip(numbers, block.split("\n"), strict=False)
                    numbered = (
                        f"{before + n}\tt\t{it}\n" for n, line in lines if (it := line.strip())
                    )
                    copy.write("".join(numbered).encode())
                    last = before + numbers[-1]
                parts.append(Part(file.name, self.source, before + 1, max(last, before + 1), 1))
        script.files("raw_lines", raw)
        return parts

    def move(self, tx: Connection, part: Part, now: datetime, reach: datetime | None) -> None:
        if self.source:
            sources.record_delivery(tx, self.source, now, reach)
