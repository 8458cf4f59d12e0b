"""Reads `[meters.*]`."""

import re
from collections.abc import Mapping
from decimal import Decimal

from msgspec.structs import replace

from meterbook.catalog import values
from meterbook.catalog.links import linked
from meterbook.catalog.model import LONGEST_BREAKDOWN, LONGEST_TEXT, Meter
from meterbook.catalog.section import Section
from meterbook.core import decimals, formula
from meterbook.core.errors import did_you_mean, quoted
from meterbook.core.formula_parser import parse, parse_dimension
from meterbook.metering.aggregations import AGGREGATIONS, AggregationName


def read_meters(sections: Mapping[str, Section]) -> dict[str, Meter]:
    meters: dict[str, Meter] = {}
    for name, parent in linked(sections, "extends", "meter").items():
        section = sections[name]
        inherits_defaults = "default" not in section
        if parent:
            has_value = "value" in section or "formula" in section
            has_value |= section.holds("aggregation", "count")
            own = ["description", "volume", *(["value", "formula"] if has_value else [])]
            section.inherit(sections[parent], but_for=own)
        volume = section.get("volume", values.field)
        meters[name] = _read_meter(section, inherits_defaults, volume)
        if volume:
            if (its_name := f"{name} volume") in sections:
                section.complain(
                    "volume", f"it needs the name {quoted(its_name)}, which a meter has"
                )
            meters[its_name] = _volume_of(meters[name], volume)
            meters[name] = replace(meters[name], volume=its_name)
    return {name: meters[name] for name in (*sections, *meters)}


def _volume_of(fees: Meter, field: str) -> Meter:
    """The same events, with what each was charged on in place of its fee."""
    meter = replace(fees, value=field, formula=None, description=None, billable=False)
    return _without_unread_defaults(meter)


def _without_unread_defaults(meter: Meter) -> Meter:
    return replace(meter, default={k: v for k, v in meter.default.items() if k in meter.fields})


def _read_meter(section: Section, inherits_defaults: bool, volume: str | None) -> Meter:
    """The meter as far as it can be read, so that prices can still be checked against it."""
    mistakes = len(section.problems)
    aggregation = section.need("aggregation", values.choice(AggregationName))
    meter = Meter(
        event=section.need("event", values.name) or "",
        aggregation=aggregation or "count",
        **section.given(
            value=values.field,
            formula=_formula,
            default=values.field_defaults,
            where=values.field_filter,
            unless=values.field_filters,
            dimensions=values.fields,
            derive=_derivations,
            description=values.text,
            billable=values.flag,
            disclose_inputs=values.flag,
        ),
        allow_negative=bool(section.get("allow_negative", values.flag)),
        longest_text=LONGEST_TEXT,
        longest_breakdown=LONGEST_BREAKDOWN,
        options=AGGREGATIONS[aggregation].read_options(section) if aggregation else {},
    )
    meter = replace(meter, dimensions=tuple(dict.fromkeys([*meter.dimensions, *meter.derive])))
    if inherits_defaults:  # some may be for fields that only the other meter reads
        meter = _without_unread_defaults(meter)
    for name in meter.derive.keys() & set(meter.filter_fields) - set(meter.dimension_fields):
        section.complain("derive", f"a filter reads only fields, and {quoted(name)} is derived")
    for name, tree in meter.derivations.items() if meter.carries_over else ():
        if formula.clocks(tree) or set(formula.fields(tree)) & set(meter.value_fields):
            section.complain(
                "derive",
                f"each value of {name} would keep a level of its own, so it cannot depend on the"
                " level or on the time",
            )
    if volume and aggregation not in ("sum", None):
        section.complain("volume", "is for a sum of fees, one for each transaction")
    for key in meter.aggregator.required_keys if aggregation else ():
        if key not in section:
            section.complain(key, f"is required by {aggregation}")
    if aggregation and not meter.aggregator.takes_value:
        why = f"a {aggregation} takes no value; use sum to add a field up"
        section.forbid(["value", "formula"], why)
    elif "value" in section:
        section.forbid(["formula"], "give a value or a formula, not both")
    elif aggregation and "formula" not in section:
        section.complain("value", f"{aggregation} needs a value or a formula")
    if len(section.problems) == mistakes:
        _check_defaults(section, meter)
    section.finish()
    return meter


def _formula(value: object) -> str:
    parse(text := _without_thousands(value))
    return text


def _without_thousands(value: object) -> str:
    unquoted = re.sub(r"""(["'`]).*?\1""", "", text := values.text(value))
    if found := re.search(r"(?<![\w.])[0-9]{1,3},[0-9]{3}(?![0-9])", unquoted):
        raise ValueError(
            f"{found[0]} would be two numbers; write {found[0].replace(',', '_')}, or put a space"
            " after the comma"
        )
    return text


def _derivations(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError('must be a table, as in { long = "input_tokens > 200000" }')
    derived = {values.field(name): _without_thousands(text) for name, text in value.items()}
    for name, text in derived.items():
        try:
            parse_dimension(text)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return derived


def _check_defaults(section: Section, meter: Meter) -> None:
    for name, default in meter.default.items():
        if name not in meter.fields and (hint := did_you_mean(name, meter.fields)):
            section.complain("default", f"the meter reads no field {quoted(name)}{hint}")
        elif name in meter.derive and name not in meter.fields:
            section.complain("default", f"{name} is derived, so give its fields the default")
        elif name in meter.number_fields and decimals.parse(default) is None:
            section.complain("default", f"{name} is {quoted(default)}, which is not a number")
        elif name == meter.value and meter.refuses_negative and Decimal(default) < 0:
            section.complain("default", f"{name} is negative, which needs allow_negative = true")
