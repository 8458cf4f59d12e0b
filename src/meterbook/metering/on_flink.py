"""Measures on Flink, from the archive's batches up to the cut.

One bounded job reads each event for each meter. DuckDB does that for the odd events, and for the
backfills and corrections in the database. A second job aggregates them all.
"""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from msgspec.structs import asdict

from meterbook import codec, decimals
from meterbook.catalog.model import Meter
from meterbook.event import STORED
from meterbook.flink.script import Script, check_read, check_whole, workplace
from meterbook.instants import to_micros
from meterbook.log import archive as archives
from meterbook.log.archive import Archive
from meterbook.log.rehearsal import FIRST_REHEARSED
from meterbook.log.scope import Scope
from meterbook.log.view import View
from meterbook.metering import flink_sql, sql, tables
from meterbook.metering.jobs import Job, Measurement, Shared, Standing
from meterbook.metering.values import Values
from meterbook.pricing.usage import Tally
from meterbook.workbench import workbench

_EVENT = {
    "seq": "BIGINT",
    "corrects": "BIGINT",
    "backfill": "BOOLEAN",
    "customer": "STRING",
    "occurred_at": "BIGINT",
}
_SEQS = "ARRAY<BIGINT>"
_WAIVER = {"after": "BIGINT", "through": "BIGINT", "spared": _SEQS, "age_cut": "BIGINT"}
_CELL = "job INT, place INT, m INT, dims STRING"


def take_share(
    view: View, jobs: Sequence[Job], meters: Sequence[Shared], results: Sequence[Measurement]
) -> list[Shared]:
    """Fills in the usage of Flink's meters, unless the archive is small. Gives the other meters."""
    types = view.flink_types
    theirs = [one for one in meters if one[0].event in types]
    times = (
        (job.customer, 0 if meter.carries_over and job.carry else job.edges[0], job.edges[-1])
        for meter, usages in theirs
        for job in (jobs[number] for number in usages)
    )
    scope = Scope.covering(times, {meter.event for meter, _ in theirs})
    if not theirs or (archive := view.archive(scope)).is_small:
        return list(meters)
    _Metering(view, archive, scope, jobs, theirs).fill(results)
    return [one for one in meters if one[0].event not in types]


class _Metering:
    def __init__(
        self,
        view: View,
        archive: Archive,
        scope: Scope,
        jobs: Sequence[Job],
        shared: Sequence[Shared],
    ) -> None:
        self._view, self._archive, self._scope, self._jobs = view, archive, scope, jobs
        self._meters, self._usages = [one[0] for one in shared], [one[1] for one in shared]
        self._columns = _EVENT | flink_sql.columns_of(self._meters)

    def fill(self, results: Sequence[Measurement]) -> None:
        with workplace(self._archive) as work:
            self._read(reading := Script("read events", work))
            check_whole(reading, self._archive)
            in_database = self._view.in_database().standing(self._scope, [*tables.COLUMNS, "data"])
            others = _readings(chain(in_database, _as_tables(reading.rows("odd"))), self._meters)
            (work / "readings").write("others", map(codec.encode_sorted, others))
            self._aggregate(job := Script("meter", work))
            for row in job.rows("counts"):
                sums = (
                    row["events"],
                    row["first_at"],
                    row["recent"],
                    int(row["seqs"]),
                    int(row["squares"]),
                )
                results[row["job"]].count(Standing(row["standing"]), *sums)
            self._take_tallies(job)
            self._take_levels(job)

    def _aggregate(self, job: Script) -> None:
        job.files("readings", job.work / "readings", _declared(self._columns), format="json")
        self._place(job)
        low = "MOD(seq, 2147483648)"
        job.wanted(
            "counts",
            "job INT, standing INT, events BIGINT, first_at BIGINT, recent BIGINT,"
            " seqs STRING, squares STRING",
            f"""SELECT job, standing, COUNT(*), MIN(occurred_at),
                COUNT(*) FILTER (WHERE seq > since),
                CAST(SUM(CAST(seq AS DECIMAL(38, 0))) AS STRING),
                CAST(SUM(CAST({low} * {low} AS DECIMAL(38, 0))) AS STRING)
            FROM placed WHERE {" OR ".join(f"(u{n} AND r{n})" for n in range(len(self._meters)))}
            GROUP BY job, standing""",
        )
        job.wanted(
            "tallies",
            f"{_CELL}, unreadable BIGINT, seq BIGINT, {flink_sql.TALLY_COLUMNS}",
            f"""SELECT job, place, m, dims, COUNT(*) - COUNT(v), MIN(seq) FILTER (WHERE v IS NULL),
                {flink_sql.TALLY}
            FROM ({self._by_meter("placed")}) GROUP BY job, place, m, dims""",
        )
        self._count_distinct(job)
        self._find_areas(job)
        job.run()

    def _read(self, job: Script) -> None:
        withdrawn = self._view.withdrawn
        void, times = set(withdrawn.imports.to_pylist()), self._scope.times or {}
        kept = [
            f"base + n NOT BETWEEN {one.base + part.first} AND {one.base + part.last}"
            for one in self._archive.manifests
            for part in one.parts
            if part.import_id in void
        ]
        job.archived(self._archive, "events")
        check_read(job)
        job.given(
            "revised", "origin BIGINT", ({"origin": it} for it in withdrawn.origins.to_pylist())
        )
        owners = ({"owner": name, "lo": lo, "hi": hi} for name, (lo, hi) in times.items())
        job.given("owners", "owner STRING, lo BIGINT, hi BIGINT", owners)
        job.view(
            "events",
            f"""SELECT /*+ BROADCAST(owners, revised) */
                base + n AS seq, CAST(NULL AS BIGINT) AS corrects, FALSE AS backfill,
                customer, `type`, occurred_at, `data`
            FROM archived_events
            JOIN owners ON customer = owner AND lo <= occurred_at AND occurred_at < hi
            LEFT JOIN revised ON base + n = origin
            WHERE {" AND ".join(["origin IS NULL", *kept])}""",
        )
        flink_sql.read(job, "events", self._meters)
        job.wanted(
            "odd",
            "seq BIGINT, customer STRING, `type` STRING, occurred_at BIGINT, `data` STRING",
            "SELECT seq, customer, `type`, occurred_at, `data` FROM event_readings WHERE NOT plain",
        )
        plain = f"SELECT {', '.join(self._columns)} FROM event_readings WHERE plain"
        job.wanted("readings", _declared(self._columns), plain)
        job.run()

    def _place(self, job: Script) -> None:
        numbers = sorted({number for usages in self._usages for number in usages})
        dialect = flink_sql.Flink(max(len(self._jobs[n].bounds.waivers) for n in numbers))
        columns = {
            "job": "INT",
            "owner": "STRING",
            "since": "BIGINT",
            "up_to": "INT",
            "carry": "BOOLEAN",
        }
        columns |= {
            "starts": "BIGINT",
            "ends": "BIGINT",
            "age_cut": "BIGINT",
            "moved_in": _SEQS,
            "ageless": _SEQS,
        }
        columns |= {f"u{n}": "BOOLEAN" for n in range(len(self._meters))}
        columns |= {
            f"w{n}_{it}": kind for n in range(dialect.waivers) for it, kind in _WAIVER.items()
        }
        job.given("jobs", _declared(columns), map(self._job_row, numbers))
        slices = (
            {"slice_of": n, "place": place, "lo": to_micros(span.start), "hi": to_micros(span.end)}
            for n in numbers
            for place, span in enumerate(self._jobs[n].slices)
        )
        job.given("slices", "slice_of INT, place INT, lo BIGINT, hi BIGINT", slices)
        job.view(
            "judged",
            f"""SELECT /*+ BROADCAST(jobs) */
                *, {sql.standing(FIRST_REHEARSED, dialect)} AS standing
            FROM readings JOIN jobs ON customer = owner AND occurred_at < ends""",
        )
        job.view(
            "placed",
            """SELECT /*+ BROADCAST(slices) */ *
            FROM judged JOIN slices ON job = slice_of AND lo <= occurred_at AND occurred_at < hi""",
        )

    def _job_row(self, number: int) -> dict[str, object]:
        job = self._jobs[number]
        row = asdict(job.bounds) | {"job": number, "owner": job.customer, "since": job.since}
        row |= {
            "up_to": int(job.up_to),
            "carry": job.carry,
            "starts": job.edges[0],
            "ends": job.edges[-1],
        }
        row |= {f"u{n}": number in usages for n, usages in enumerate(self._usages)}
        waivers = enumerate(map(asdict, job.bounds.waivers))
        return row | {f"w{n}_{name}": value for n, one in waivers for name, value in one.items()}

    def _by_meter(self, source: str, aggregation: str | None = None) -> str | None:
        if not (meters := flink_sql.numbered(self._meters, aggregation)):
            return None
        return flink_sql.by_meter(
            meters, source, lambda n: f"u{n} AND r{n} AND {sql.measured('standing')}"
        )

    def _count_distinct(self, job: Script) -> None:
        """Count values by the set of cells that each is in. Any union of cells is then exact."""
        if values := self._by_meter("placed", "unique_count"):
            cell = "'[' || CAST(place AS STRING) || ',' || dims || ']'"
            job.wanted(
                "uniques",
                "job INT, m INT, cells STRING, events BIGINT",
                f"""SELECT job, m, cells, COUNT(*) FROM (
                    SELECT job, m, LISTAGG({cell}) AS cells
                    FROM (SELECT DISTINCT job, m, v, place, dims FROM ({values}))
                    WHERE v IS NOT NULL GROUP BY job, m, v
                ) GROUP BY job, m, cells""",
            )

    def _find_areas(self, job: Script) -> None:
        if not (reports := self._by_meter("judged", "time_weighted")):
            return
        job.view("reports", f"{reports} AND carry")
        job.view(
            "steps",
            """SELECT job, m, dims, CAST(level AS DECIMAL(30, 12)) AS level, since,
                COALESCE(LEAD(since) OVER (PARTITION BY job, m, dims ORDER BY since), ends) AS upto
            FROM (
                SELECT job, m, dims, ends, occurred_at AS since, MAX(num) AS level
                FROM reports WHERE num IS NOT NULL GROUP BY job, m, dims, ends, occurred_at)""",
        )
        # A level times microseconds can pass 38 digits, so its two halves are summed apart.
        lasts = "CAST(LEAST(upto, hi) - GREATEST(since, lo) AS DECIMAL(16, 0))"
        whole = "CAST(FLOOR(level) AS DECIMAL(19, 0))"
        job.wanted(
            "areas",
            f"{_CELL}, whole STRING, fraction STRING",
            f"""SELECT job, place, m, dims, CAST(SUM({whole} * {lasts}) AS STRING),
                CAST(SUM(CAST(level - {whole} AS DECIMAL(13, 12)) * {lasts}) AS STRING)
            FROM steps JOIN slices ON job = slice_of AND since < hi AND lo < upto
            GROUP BY job, place, m, dims""",
        )
        job.wanted(
            "carried_in",
            "job INT, m INT, readable BIGINT, broken STRING",
            """SELECT job, m, MAX(occurred_at) FILTER (WHERE v IS NOT NULL),
                MAX(LPAD(CAST(occurred_at AS STRING), 20, '0') || ' ' || CAST(seq AS STRING))
                    FILTER (WHERE v IS NULL AND occurred_at < starts)
            FROM reports WHERE occurred_at <= starts GROUP BY job, m, dims""",
        )

    def _take_tallies(self, job: Script) -> None:
        for row in job.rows("tallies"):
            for usage in self._usages[row["m"]][row["job"]]:
                if row["unreadable"]:
                    usage.add_unreadable(row["unreadable"], row["seq"])
                if row["events"]:
                    usage.add(_cell(row), flink_sql.tally_of(self._meters[row["m"]], row))
        for row in job.rows("uniques"):
            cells = frozenset(
                (n, tuple(dims)) for n, dims in codec.decode_exact(f"[{row['cells']}]")
            )
            for usage in self._usages[row["m"]][row["job"]]:
                usage.distinct[cells] = usage.distinct.get(cells, 0) + row["events"]

    def _take_levels(self, job: Script) -> None:
        for row in job.rows("areas"):
            if area := decimals.total([Decimal(row["whole"]), Decimal(row["fraction"])]):
                for usage in self._usages[row["m"]][row["job"]]:
                    usage.add(_cell(row), Tally(0, area))
        for row in (one for one in job.rows("carried_in") if one["broken"]):
            at, seq = map(int, row["broken"].split())
            for usage in self._usages[row["m"]][row["job"]] if at >= (row["readable"] or 0) else ():
                usage.add_unreadable(1, seq)


def _cell(row: Any) -> tuple[int, tuple[str | None, ...]]:
    return row["place"], tuple(codec.decode_exact(row["dims"]))


def _declared(columns: dict[str, str]) -> str:
    return ", ".join(f"`{name}` {kind}" for name, kind in columns.items())


def _as_tables(odd: Iterator[Any]) -> Iterator[pa.Table]:
    schema = pa.schema(map(STORED.field, tables.COLUMNS))
    while some := list(islice(odd, 100_000)):
        events = pa.Table.from_pylist([one | {"backfill": False} for one in some], schema)
        yield events.append_column("data", archives.canonical([one["data"] for one in some]))


def _readings(parts: Iterable[pa.Table], meters: Sequence[Meter]) -> Iterator[dict[str, object]]:
    """What the embedded engine reads in these events, in the columns that Flink has."""
    fields = sql.Fields(meters)
    with workbench() as bench:
        for part in parts:
            bench.register("part", part.select([*tables.COLUMNS, "data"]))
            bench.execute(f"CREATE OR REPLACE TEMP TABLE readings AS {fields.added_to('part')}")
            unread = {f"r{n}": False for n in range(len(meters))}
            rows = {one["seq"]: one | unread for one in part.select(list(_EVENT)).to_pylist()}
            for n, meter in enumerate(meters):
                values = Values(sql.MeterSql(meter, fields), "readings", "true")
                columns = ", ".join(["seq", "CAST(value AS VARCHAR)", *values.dimensions])
                for seq, value, *dims in bench.execute(
                    f"SELECT {columns} FROM {values.exact(bench)}"
                ).fetchall():
                    rows[seq] |= {f"r{n}": True, f"v{n}": value}
                    rows[seq] |= {f"d{n}_{place}": one for place, one in enumerate(dims)}
            yield from rows.values()
