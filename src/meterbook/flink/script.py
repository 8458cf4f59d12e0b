"""One Flink job as SQL, with the files that it is given and the files that it gives back."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import pyarrow as pa

from meterbook import codec
from meterbook.errors import Damaged
from meterbook.flink import runner
from meterbook.log.archive import ALIAS_COLUMNS, EVENT_COLUMNS, Archive, Kind
from meterbook.sql_text import literal
from meterbook.storage.folders import Folder

TAB = "'\t'"
DIGEST = "COUNT(*), SUM(CAST(HASH_CODE(line) AS BIGINT))"


def matches(text: str, pattern: str) -> str:
    return f"REGEXP({text}, {literal(_WHOLE.format(pattern))})"


_WHOLE = r"\A(?:{})\z"


def once(source: str, **columns: str) -> str:
    """A source with more columns. In a plain view, Flink would compute each at every mention."""
    values, first = ", ".join([*columns.values(), "0"]), next(iter(columns))
    names = ", ".join([*columns, f"unused_{first}"])  # a row of one would not be unpacked
    return f"{source} CROSS JOIN UNNEST(ARRAY[ROW({values})]) AS added_{first} ({names})"


def split(columns: Mapping[str, pa.DataType]) -> str:
    """The columns of a tab-separated `line`."""
    cells = (f"NULLIF(SPLIT_INDEX(line, {TAB}, {place}), '')" for place in range(len(columns)))
    return ", ".join(
        f"CAST({cell} AS {'BIGINT' if kind == pa.int64() else 'STRING'}) AS `{name}`"
        for cell, (name, kind) in zip(cells, columns.items(), strict=True)
    )


def joined(columns: Iterable[str]) -> str:
    cells = (f"COALESCE(CAST(`{name}` AS STRING), '')" for name in columns)
    return f"CONCAT_WS({TAB}, {', '.join(cells)})"


class Script:
    """`work` is a folder for this job alone."""

    def __init__(self, name: str, work: Folder) -> None:
        self.name, self.work = name, work
        self.statements: list[str] = []
        self.inserts: list[str] = []

    def __str__(self) -> str:
        together = [
            "EXECUTE STATEMENT SET BEGIN\n" + "".join(f"{it};\n" for it in self.inserts) + "END"
        ]
        return "".join(f"{one};\n" for one in [*self.statements, *together])

    def table(self, name: str, columns: str, options: Mapping[str, str], more: str = "") -> None:
        pairs = ", ".join(f"{literal(key)} = {literal(value)}" for key, value in options.items())
        self.statements.append(f"CREATE TEMPORARY TABLE `{name}` ({columns}) {more} WITH ({pairs})")

    def files(
        self,
        name: str,
        folder: Folder,
        columns: str = "line STRING",
        more: str = "",
        **options: str,
    ) -> None:
        self.table(
            name,
            columns,
            {"connector": "filesystem", "path": folder.uri, "format": "raw", **options},
            more,
        )

    def view(self, name: str, query: str) -> None:
        self.statements.append(f"CREATE TEMPORARY VIEW `{name}` AS {query}")

    def given(self, name: str, columns: str, rows: Iterable[Mapping[str, object]]) -> None:
        """A table from these rows. Give fractions as text: the JSON format would round them."""
        (self.work / name).write("rows", map(codec.encode_sorted, rows))
        self.files(name, self.work / name, columns, format="json")

    def wanted(self, name: str, columns: str, query: str, **options: str) -> None:
        self.files(name, self.work / name, columns, **{"format": "json", **options})
        self.inserts.append(f"INSERT INTO `{name}` {query}")

    def lines_into(self, name: str, folder: Folder, query: str) -> None:
        self.files(name, folder.make())
        self.inserts.append(f"INSERT INTO `{name}` {query}")

    def archived(self, archive: Archive, kind: Kind) -> None:
        """A view named `archived_KIND`, of these batches alone: a folder may hold a failed one."""
        columns = EVENT_COLUMNS if kind == "events" else ALIAS_COLUMNS
        batches = [one for one in archive.manifests if one.files[kind]]
        bases = ({"batch": one.batch, "base": one.base} for one in batches)
        self.given(f"{kind}_batches", "batch STRING, base BIGINT", bases)
        if batches:
            self.files(
                f"{kind}_lines",
                archive.root / kind,
                "line STRING, batch STRING",
                "PARTITIONED BY (batch)",
            )
            names = ", ".join(literal(one.batch) for one in batches)
            lines = f"(SELECT * FROM {kind}_lines WHERE batch IN ({names}))"
        else:
            lines = f"(SELECT batch AS line, batch FROM {kind}_batches)"
        self.view(
            f"archived_{kind}",
            f"""SELECT /*+ BROADCAST({kind}_batches) */ line, batch, base, {split(columns)}
            FROM {lines} JOIN {kind}_batches USING (batch)""",
        )

    def run(self, on: runner.Runner | None = None, **config: str) -> None:
        config = {
            "execution.runtime-mode": "batch",
            "pipeline.name": f"meterbook: {self.name}",
            **config,
        }
        (on or runner.shared()).run(self.statements, self.inserts, config)

    def rows(self, name: str) -> Iterator[Any]:
        return map(codec.decode_exact, (self.work / name).lines())


@contextmanager
def workplace(archive: Archive) -> Iterator[Folder]:
    folder = (archive.root / "work" / uuid4().hex).make()
    try:
        yield folder
    finally:
        folder.remove()


def check_read(script: Script) -> None:
    """Have the job count and hash what it reads, for `check_whole`."""
    script.wanted(
        "digests",
        "batch STRING, events BIGINT, digest BIGINT",
        f"SELECT batch, {DIGEST} FROM archived_events GROUP BY batch",
    )


def check_whole(script: Script, archive: Archive) -> None:
    read = {row["batch"]: (row["events"], row["digest"]) for row in script.rows("digests")}
    for one in archive.manifests:
        if read.get(one.batch, (0, 0)) != (one.events, one.digest):
            raise Damaged(
                f"{archive.folder('events', one.batch).address} is not as it was archived"
            )
