"""Gives each event that a meter reads its exact value."""

from contextlib import suppress

import pyarrow as pa

from meterbook.core import decimals
from meterbook.core.runtime.duckdb_sessions import DuckDBSession
from meterbook.metering.sql import MeterSql


class Values:
    """Queries for a meter's events in a table, with `value` and the dimensions `d0`, `d1`, ..."""

    def __init__(self, sql: MeterSql, table: str, test: str) -> None:
        self._sql, self._table, self._test = sql, table, f"{test} AND {sql.reads()}"
        self.dimensions = [f"d{place}" for place in range(len(sql.meter.dimensions))]

    def quick(self) -> str:
        """Right wherever `value` is not null."""
        return self._query(self._sql.value(), "")

    def exact(self, session: DuckDBSession) -> str:
        """Right for every event: a null `value` means that it is unreadable."""
        meter, quick = self._sql.meter, self._sql.value()
        expression = meter.expression
        if expression is None or not (meter.number_fields or meter.formula):
            return self.quick()
        texts = [self._sql.text(name) for name in meter.value_fields] or ["''"]
        left_over = f"FROM {self._table} WHERE {self._test} AND ({quick}) IS NULL"
        solved = []
        for row in session.execute(f"SELECT DISTINCT {', '.join(texts)} {left_over}").fetchall():
            with suppress(ValueError):
                fields = dict(zip(meter.value_fields, row, strict=False))
                solved.append((*row, meter.value_of(fields)))
        if not solved:
            return self.quick()
        *keys, numbers = zip(*solved, strict=True)
        columns = {f"text{place}": pa.array(key) for place, key in enumerate(keys)}
        exact = pa.array(numbers, pa.decimal128(38, decimals.PLACES))
        session.register("solved", pa.table({**columns, "exact": exact}))
        same = " AND ".join(f"{text} = {key}" for text, key in zip(texts, columns, strict=True))
        return self._query(
            self._sql.unless_too_long(f"coalesce({quick}, exact)"), f"LEFT JOIN solved ON {same}"
        )

    def _query(self, value: str, join: str) -> str:
        named = zip(self._sql.dimensions(), self.dimensions, strict=True)
        columns = "".join(f", {dimension} AS {name}" for dimension, name in named)
        return f"(SELECT *, {value} AS value{columns} FROM {self._table} {join} WHERE {self._test})"
