"""Turns the fields of a request into the arguments and options of a command."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, get_args, get_origin

import typer
from msgspec.structs import FieldInfo, fields

from meterbook.cli.inputs import pairs
from meterbook.operations.request import Request

R = TypeVar("R", bound=Request)

_LISTED_LAST = ("retroactive", "reason", "dry_run")


def options_of(
    kind: type[R], *arguments: str, flags: Mapping[str, str] = {}, **fixed: object
) -> Callable[..., R]:
    """A set of options for `command`, which makes a request of this kind.

    The field `bill_from` is `--bill-from`, unless `flags` spells it otherwise or it is among the
    positional `arguments`. A field that is `fixed` has that value, and no option.
    """
    offered = [field for field in fields(kind) if field.name not in fixed]
    offered.sort(key=lambda field: (not field.required, field.name in _LISTED_LAST))
    flag_of = {field.name: f"--{field.name.replace('_', '-')}" for field in offered} | dict(flags)
    tables = {its.name: _types(its) for its in offered if get_origin(_types(its)[0]) is dict}

    def make(**given: Any) -> R:
        values = {name: value for name, value in given.items() if value is not None}
        for name in tables.keys() & values.keys():
            clears = values[name] == [""] and str in tables[name]
            values[name] = "" if clears else pairs(values[name], flag_of[name])
        return kind(**values, **fixed)

    make.__signature__ = Signature(  # type: ignore[attr-defined]
        [
            _parameter(field, None if field.name in arguments else flag_of[field.name])
            for field in offered
        ]
    )
    return make


def _types(field: FieldInfo) -> tuple[Any, ...]:
    """What the field may hold: `int | None` gives both."""
    declared = get_args(field.type)[0]
    return get_args(declared) if isinstance(declared, UnionType) else (declared,)


def _parameter(field: FieldInfo, flag: str | None) -> Parameter:
    about, (first, *others) = get_args(field.type)[1], _types(field)
    placeholder, help_text = about.extra["placeholder"], about.description
    repeated = get_origin(first) in (list, dict)
    # Any other value stays text, so that the books are the ones to say what is wrong with it.
    parsed = first if first in (bool, int, list[int]) else list[str] if repeated else str
    if flag is None:
        shown = placeholder + "..." * repeated
        spec = typer.Argument(metavar=shown if field.required else f"[{shown}]", help=help_text)
    elif first is bool:
        spec = typer.Option(
            f"{flag}/--no-{flag[2:]}" if NoneType in others else flag, help=help_text
        )
    else:
        help_text += " Repeatable." * repeated
        spec = typer.Option(*flag.split(), metavar=placeholder, help=help_text)
    default = Parameter.empty if field.required else None if repeated else field.default
    annotation = Annotated[parsed, spec]  # type: ignore[valid-type]
    return Parameter(field.name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


KafkaSettings = Annotated[
    Path | None,
    typer.Option(
        "--kafka-settings",
        metavar="FILE",
        envvar="METERBOOK_KAFKA_SETTINGS",
        help="For streaming: librdkafka's settings, a KEY=VALUE on each line.",
    ),
]
