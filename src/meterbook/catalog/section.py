"""Reads one table of the catalog, noting every mistake by its key instead of stopping."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

from meterbook.core import names
from meterbook.core.errors import quoted

T = TypeVar("T")


def key_path(parent: str, key: str) -> str:
    shown = key if re.fullmatch(r"[\w-]+", key) else quoted(key)
    return f"{parent}.{shown}" if parent else shown


class Section:
    def __init__(self, table: object, path: str, problems: list[str]) -> None:
        self.path, self.problems = path, problems
        self._asked: dict[str, None] = {}
        self._table: Mapping[str, Any] = table if isinstance(table, Mapping) else {}
        if not isinstance(table, Mapping):
            self.complain(None, "must be a table")

    def __contains__(self, key: str) -> bool:
        return self._table.get(key) is not None

    def inherit(self, parent: "Section", but_for: Iterable[str]) -> None:
        """Take the parent's keys that this table does not have."""
        left_out = set(but_for)
        inherited = {key: value for key, value in parent._table.items() if key not in left_out}
        self._table = inherited | dict(self._table)

    def holds(self, key: str, value: object) -> bool:
        return bool(self._table.get(key) == value)

    def complain(self, key: str | None, problem: str) -> None:
        self.problems.append(f"{key_path(self.path, key) if key else self.path}: {problem}")

    def get(self, key: str, read: Callable[[Any], T]) -> T | None:
        """The value as `read` makes it; None if it is absent or wrong."""
        self._asked[key] = None
        if key not in self:
            return None
        try:
            return read(self._table[key])
        except ValueError as error:
            self.complain(key, str(error))
            return None

    def need(self, key: str, read: Callable[[Any], T]) -> T | None:
        if key not in self:
            self.complain(key, "is required")
        return self.get(key, read)

    def given(self, **readers: Callable[[Any], object]) -> dict[str, Any]:
        """Those of the keys that are present and right, for a record that has defaults."""
        values = {key: self.get(key, read) for key, read in readers.items()}
        return {key: value for key, value in values.items() if value is not None}

    def forbid(self, keys: Iterable[str], why: str) -> None:
        for key in keys:
            if key in self:
                self.complain(key, why)

    def table(self, key: str) -> "Section":
        self._asked[key] = None
        table = self._table[key] if key in self else {}
        return Section(table, key_path(self.path, key), self.problems)

    def named_tables(self, key: str) -> dict[str, "Section"]:
        parent, found = self.table(key), {}
        for written in parent._table:
            try:
                name = names.clean(written)
            except ValueError as error:
                parent.complain(None, f"the name {error}")
                continue
            if not name or name in found:
                parent.complain(None, f"the name {quoted(written)} is blank or given twice")
            else:
                found[name] = parent.table(written)
        return found

    def listed_tables(self, key: str) -> Iterator["Section"]:
        for place, item in enumerate(self.get(key, _list) or []):
            yield Section(item, f"{key_path(self.path, key)}[{place}]", self.problems)

    def finish(self) -> None:
        """Report the keys that nothing asked for."""
        for key in self._table:
            if key not in self._asked:
                close = get_close_matches(key.lower(), self._asked, n=1, cutoff=0.5)
                valid = ", ".join(self._asked)
                hint = f"did you mean {close[0]!r}?" if close else f"valid keys are {valid}"
                self.complain(key or '""', f"unknown key; {hint}")


def _list(value: object) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise ValueError("must be a list of tables, as in [{ ... }] or [[...]]")
    return list(value)
