"""Statements that each small commit runs. Through SQLAlchemy, one costs ten times its own work."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Boolean, ClauseElement, Connection, Dialect, Select

from meterbook.storage.schema import Instant

_Convert = Callable[[Any], Any]


class _Compiled(NamedTuple):
    text: str
    fixed: Mapping[str, Any]  # the values that are part of the statement
    order: Sequence[str] | None  # of the parameters, where the driver takes them by place
    inward: Mapping[str, _Convert]
    outward: Sequence[_Convert | None]

    def parameters(self, given: Mapping[str, Any]) -> Any:
        values = {**self.fixed, **given}
        for name, convert in self.inward.items():
            values[name] = convert(values[name])
        return values if self.order is None else [values[name] for name in self.order]


class Prepared:
    """Compiled once for each database, and given straight to its driver."""

    def __init__(self, statement: ClauseElement, columns: Sequence[str] | None = None) -> None:
        """`columns` are those that an insert or an update sets."""
        self._statement, self._columns = statement, columns
        self._compiled: dict[str, _Compiled] = {}

    def rows(self, tx: Connection, **given: Any) -> list[Sequence[Any]]:
        compiled = self._for(tx.dialect)
        found = _driver(tx).execute(compiled.text, compiled.parameters(given)).fetchall()
        if not any(compiled.outward):
            return list(found)
        return [
            [its(value) if its else value for its, value in zip(compiled.outward, row, strict=True)]
            for row in found
        ]

    def scalar(self, tx: Connection, **given: Any) -> Any:
        return next((row[0] for row in self.rows(tx, **given)), None)

    def run(self, tx: Connection, each: Sequence[Mapping[str, Any]]) -> None:
        compiled = self._for(tx.dialect)
        if len(each) == 1:
            _driver(tx).execute(compiled.text, compiled.parameters(each[0]))
        else:
            _driver(tx).cursor().executemany(compiled.text, map(compiled.parameters, each))

    def _for(self, dialect: Dialect) -> _Compiled:
        if dialect.name not in self._compiled:
            self._compiled[dialect.name] = _compile(self._statement, self._columns, dialect)
        return self._compiled[dialect.name]


def _driver(tx: Connection) -> Any:
    return tx.connection.driver_connection


def _compile(
    statement: ClauseElement, columns: Sequence[str] | None, dialect: Dialect
) -> _Compiled:
    compiled: Any = statement.compile(dialect=dialect, column_keys=columns)
    binds = {name: bind for bind, name in compiled.bind_names.items()}
    inward = {name: _conversion(bind.type, dialect)[0] for name, bind in binds.items()}
    selected = statement.selected_columns if isinstance(statement, Select) else ()
    return _Compiled(
        compiled.string,
        {name: bind.value for name, bind in binds.items() if not bind.required},
        compiled.positiontup,
        {name: convert for name, convert in inward.items() if convert},
        [_conversion(column.type, dialect)[1] for column in selected],
    )


def _conversion(kind: object, dialect: Dialect) -> tuple[_Convert | None, _Convert | None]:
    """To the driver, and back. It takes and gives every other type of the schema as it is."""
    if isinstance(kind, Instant):
        return (
            partial(kind.process_bind_param, dialect=dialect),
            partial(kind.process_result_value, dialect=dialect),
        )
    if isinstance(kind, Boolean):
        return None, lambda value: None if value is None else bool(value)
    return None, None
