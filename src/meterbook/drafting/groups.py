"""Tells an object whose keys are data, such as projects or dates, from one of named fields."""

from collections.abc import Sequence

from meterbook.drafting import words
from meterbook.drafting.times import is_time
from meterbook.ingest.files import json_rows
from meterbook.ingest.files.nested_rows import groups_of
from meterbook.ingest.shapes import Record

# Lists with such names are not alike, even if their rows are: one may repeat or offset another.
_names_a_list = words.is_one_of(
    "(hour|dai|week|month)ly(_.*)? (by|per)_.* (grand_)?totals? all summary meta(data)? pagination"
    " usage costs? charges credits refunds payments invoices forecast budgets? current previous"
)
_names_groups = words.is_one_of(
    "(.*_)?(by|per)_.* model_usage"
    " (user|model|customer|client|account|tenant|org|organization|workspace|project|team|service)s"
)


def is_grouped(value: Record, path: Sequence[str], is_timed: bool, now: int) -> bool:
    """`is_timed` says that it is in or below an object with a time, which may be a row itself."""
    groups = groups_of(value)
    if not groups or any(key in json_rows.LISTS or _names_a_list(key) for key in groups):
        return False
    if all(is_time(key, now) for key in groups):
        return True
    members = [group[0] if isinstance(group, list) else group for group in groups.values() if group]
    if not members or not all(isinstance(member, dict) for member in members):
        return False
    is_only_groups = len(groups) == len(value)
    if path and is_only_groups and _names_groups(path[-1]):
        return True
    if is_timed and not lists_objects(groups) and not all(_is_dated(row, now) for row in members):
        return False  # they are parts of one row
    if len(groups) == 1:
        return is_only_groups and bool(path)
    shapes = [set(member) for member in members]
    are_alike = 2 * len(set.intersection(*shapes)) >= max(map(len, shapes))
    # Members that are groups themselves need not share their keys.
    return are_alike or (is_only_groups and all(groups_of(row) == row for row in members))


def lists_objects(value: object) -> bool:
    if isinstance(value, list):
        return any(isinstance(member, dict) for member in value)
    return isinstance(value, dict) and any(map(lists_objects, value.values()))


def _is_dated(row: Record, now: int) -> bool:
    return any(is_time(str(field), now) for field in row.values())
