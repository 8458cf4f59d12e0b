"""Picks named fields out of an event's decoded data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from meterbook.core import names
from meterbook.core.formula import field_path

# What is left of each field's path, with the field's name. An empty path has reached the field.
_Paths = frozenset[tuple[tuple[str, ...], str]]


class FieldSet:
    """A field is found by its nested keys, or under one dotted key, as a table has it."""

    def __init__(self, fields: Iterable[str], any_spelling: bool = False) -> None:
        self._fold, self._in_items = _folded if any_spelling else str, False
        self._paths: _Paths = frozenset(
            (tuple(map(self._fold, path)), name)
            for name in fields
            for path in (field_path(name), [".".join(field_path(name))])
        )

    def only(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return self._only(data, self._paths)

    def without(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return self.replaced(data, lambda name, value: _DROPPED)

    def replaced(
        self, data: Mapping[str, Any], change: Callable[[str, Any], Any]
    ) -> dict[str, Any]:
        """`change` is given each field's name and value."""
        return self._replaced(data, self._paths, change)

    def values(self, data: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        return self._values(data, self._paths)

    def _below(self, paths: _Paths, key: str) -> tuple[str | None, _Paths]:
        return _below(paths, key, self._fold, self._in_items)

    def _only(self, data: Mapping[str, Any], paths: _Paths) -> dict[str, Any]:
        kept = {}
        for key, value in data.items():
            name, inner = self._below(paths, key)
            if name:
                kept[key] = value
            elif inner and isinstance(value, dict):
                kept[key] = self._only(value, inner)
            elif inner and isinstance(value, list) and (its := self._only(_by_place(value), inner)):
                kept[key] = [its.get(place) for place in _by_place(value)]
        return kept

    def _replaced(
        self, data: Mapping[str, Any], paths: _Paths, change: Callable[[str, Any], Any]
    ) -> dict[str, Any]:
        changed = {}
        for key, value in data.items():
            name, inner = self._below(paths, key)
            if name:
                value = change(name, value)
            elif inner and isinstance(value, dict):
                value = self._replaced(value, inner, change)
            elif inner and isinstance(value, list):
                value = [*self._replaced(_by_place(value), inner, change).values()]
            if value is not _DROPPED:
                changed[key] = value
        return changed

    def _values(self, data: Mapping[str, Any], paths: _Paths) -> Iterator[tuple[str, Any]]:
        for key, value in data.items():
            name, inner = self._below(paths, key)
            if name:
                yield name, value
            elif inner and isinstance(value, dict | list):
                yield from self._values(_by_place(value), inner)


_DROPPED = object()


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value that is no table or list, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, path)
    elif value is not None:
        yield path, value


def _by_place(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    return value if isinstance(value, dict) else {str(n): item for n, item in enumerate(value)}


def _folded(key: str) -> str:
    return names.letters(key) or key


@lru_cache(maxsize=20_000)
def _below(
    paths: _Paths, key: str, fold: Callable[[str], str], in_items: bool
) -> tuple[str | None, _Paths]:
    """The field that a key is or lies in, and the paths that go on below it."""

    def step(among: _Paths, part: str) -> _Paths:
        below = ((path[1:], name) for path, name in among if not path or path[0] == fold(part))
        return frozenset(below).union(among if in_items and part.isdecimal() else ())

    by_parts = paths
    for part in key.split("."):
        by_parts = step(by_parts, part)
    found = step(paths, key) | by_parts
    return min((name for path, name in found if not path), default=None), found


class DroppedFields(FieldSet):
    """In any spelling, and also in each item of a list. In doubt more goes rather than less."""

    def __init__(self, fields: Iterable[str]) -> None:
        super().__init__(fields, any_spelling=True)
        self._in_items = True

    def _replaced(
        self, data: Mapping[str, Any], paths: _Paths, change: Callable[[str, Any], Any]
    ) -> dict[str, Any]:
        def hides_one(key: str, value: Any) -> bool:
            is_json = isinstance(value, str) and value.lstrip().startswith(("{", "["))
            return is_json and bool(self._below(paths, key)[1])

        open_data = {key: value for key, value in data.items() if not hides_one(key, value)}
        return super()._replaced(open_data, paths, change)
