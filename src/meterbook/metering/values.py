"""Gives each event that a meter reads its exact value, and its dimensions."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from meterbook.catalog.model import Meter
from meterbook.core import decimals, formula
from meterbook.core.formula import Formula, Inputs
from meterbook.core.runtime.duckdb_sessions import DuckDBSession
from meterbook.metering.sql import MeterSql


class _Computed(NamedTuple):
    """A column that Python works out wherever SQL cannot be sure of it."""

    expression: Formula
    evaluate: Callable[[Inputs], object]
    type: pa.DataType


def dimension_columns(meter: Meter) -> list[str]:
    return [f"d{place}" for place in range(len(meter.dimensions))]


class Values:
    """Queries for a meter's events in the table `readings`, with `value` and its dimensions."""

    def __init__(self, sql: MeterSql, test: str = "true") -> None:
        self._sql, self._test, meter = sql, f"{test} AND {sql.reads()}", sql.meter
        self.dimensions = dimension_columns(meter)
        named = dict(zip(self.dimensions, meter.dimensions, strict=True))
        self._quick = {"value": sql.value()} | {key: sql.dimension(named[key]) for key in named}
        self._derived = {
            column: _Computed(tree, partial(formula.evaluate_text, tree), pa.string())
            for column, name in named.items()
            if (tree := meter.derivations.get(name))
        }

    def quick(self) -> str:
        """Right wherever `value` is not null."""
        return self._query(self._quick, "")

    def exact(self, session: DuckDBSession) -> str:
        """Right for every event: a null `value` means that it is unreadable."""
        meter, computed, columns, joins = self._sql.meter, {**self._derived}, {**self._quick}, ""
        if meter.expression is not None and not meter.value_is_text:
            number = pa.decimal128(38, decimals.PLACES)
            computed["value"] = _Computed(meter.expression, meter.value_of, number)
        for column, how in computed.items():
            if same := self._solve(session, column, how):
                joins += f" LEFT JOIN solved_{column} ON {same}"
                columns[column] = f"coalesce({columns[column]}, exact_{column})"
        return self._query(columns, joins)

    def _solve(self, session: DuckDBSession, column: str, how: _Computed) -> str | None:
        """Make a table of the results that SQL left open. Gives the condition that joins it."""
        inputs = self._sql.inputs(how.expression) or {"": "''"}
        left_over = f"FROM readings WHERE {self._test} AND ({self._quick[column]}) IS NULL"
        texts, solved = [f"CAST({text} AS VARCHAR)" for text in inputs.values()], []
        for row in session.execute(f"SELECT DISTINCT {', '.join(texts)} {left_over}").fetchall():
            with suppress(ValueError):
                solved.append((*row, how.evaluate(dict(zip(inputs, row, strict=True)))))
        if not solved:
            return None
        *keys, results = zip(*solved, strict=True)
        table = {f"{column}_in{n}": pa.array(key, pa.string()) for n, key in enumerate(keys)}
        exact = {f"exact_{column}": pa.array(results, how.type)}
        session.register(f"solved_{column}", pa.table(table | exact))
        pairs = zip(texts, table, strict=True)
        return " AND ".join(f"{text} IS NOT DISTINCT FROM {key}" for text, key in pairs)

    def _query(self, columns: dict[str, str], joins: str) -> str:
        columns = columns | {"value": self._sql.unless_too_long(columns["value"])}
        listed = ", ".join(f"{sql} AS {name}" for name, sql in columns.items())
        query = f"(SELECT *, {listed} FROM readings {joins} WHERE {self._test})"
        if not self._derived:
            return query
        known = " AND ".join(f"{column} IS NOT NULL" for column in self._derived)
        blanks = "".join(f", nullif({column}, '') AS {column}" for column in self._derived)
        return (
            f"(SELECT * REPLACE (CASE WHEN {known} THEN value END AS value{blanks}) FROM {query})"
        )
