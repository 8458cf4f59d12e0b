"""Reads `[events.*]`: the fields of a type to keep or to drop on arrival."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from meterbook.catalog import values
from meterbook.catalog.model import FieldRule, Meter
from meterbook.catalog.section import Section
from meterbook.core.errors import did_you_mean, quoted
from meterbook.core.field_sets import DroppedFields
from meterbook.core.formula import field_path

_ENVELOPE = ("id", "request_id", "customer", "type", "occurred_at")


def read_field_rules(
    sections: Mapping[str, Section], meters: Mapping[str, Meter]
) -> dict[str, FieldRule]:
    metered = {meter.event for meter in meters.values()}
    for kind in sections.keys() - metered:
        if hint := did_you_mean(kind, metered - sections.keys()):
            sections[kind].complain(None, f"no meter reads events of type {quoted(kind)}{hint}")
    return {
        kind: _read_rule(section, {name: its for name, its in meters.items() if its.event == kind})
        for kind, section in sections.items()
    }


def _read_rule(section: Section, meters: Mapping[str, Meter]) -> FieldRule:
    rule = FieldRule(**section.given(keep=_fields, drop=values.fields))
    if ("keep" in section) == ("drop" in section):
        section.complain(None, "give one of keep and drop")
    for dropped in rule.drop:
        if dropped in _ENVELOPE:
            section.complain("drop", f"{dropped} identifies an event, so it is always kept")
        for name, meter in meters.items():
            if any(_reaches(dropped, read) or _reaches(read, dropped) for read in meter.fields):
                section.complain("drop", f"the meter {name} reads {dropped}")
    section.finish()
    return rule


def _fields(value: object) -> tuple[str, ...]:
    return () if value == [] else values.fields(value)


def _reaches(field: str, other: str) -> bool:
    """Whether to drop one field is to lose the other."""
    sample: Any = reduce(lambda inner, key: {key: inner}, field_path(other)[::-1], object())
    return any(DroppedFields([field]).values(sample))
