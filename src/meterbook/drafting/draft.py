"""`draft`: a working catalog for a file, and the command that bills it."""

import re
import shlex
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from os import fspath
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.catalog_file import parse
from meterbook.accounts.export import to_toml
from meterbook.catalog.values import looks_like_a_test
from meterbook.core import codec
from meterbook.core.errors import InvalidFile
from meterbook.core.instants import Clock, system_clock, to_micros
from meterbook.drafting.options import as_arguments, completed
from meterbook.drafting.profile import FEW, FieldProfile, TypeProfile, profile
from meterbook.ingest.files import input_files
from meterbook.ingest.files.input_files import FilePath, InputFile
from meterbook.ingest.files.reading import Reader, rows_of
from meterbook.ingest.files.spool import ImportSpool
from meterbook.ingest.options import FileOptions, Progress, Wanted, no_progress
from meterbook.ingest.shapes import Record

_SAMPLE = 2_000
_MOST_SUMS = 12
_NOT_A_QUANTITY = re.compile(
    r"(^|_)(id|ids|at|time|timestamp|date|code|status|version|year|zip|port)(_|$)"
).search
_A_PERSON = re.compile(r"^(user|email|member|seat)(_?(id|name|email))?$").search


class CatalogDraft(Struct, frozen=True):
    catalog: str
    command: str
    notes: list[str]


def draft(
    path: FilePath,
    options: FileOptions = FileOptions(),
    clock: Clock = system_clock,
    progress: Progress = no_progress,
) -> CatalogDraft:
    with input_files.opened(path, options.encoding) as file, closing(ImportSpool()) as spool:
        if not (sample := _sample(file, options, Wanted())):
            raise InvalidFile(f"{file.name}: has no rows that can be read")
        options, notes = completed(file.name, sample, options, clock())
        reader = Reader(spool, options, Wanted, to_micros(clock()), progress, replay=True)
        types = profile(import_file := reader.opened(file))
        if first := next(iter(import_file.first_rejects), None):
            notes.append(
                f"{import_file.rejects:,} rows will be rejected; in row {first.row}, {first.reason}"
            )
        if not types:
            raise InvalidFile(f"{file.name}: {notes[-1]}")
        terms = _terms(types, notes)
        try:
            _sample(file, options, Wanted.by(parse(terms).catalog.meters.values()))
        except InvalidFile:  # the column that showed how numbers are written has no meter
            with_points = _sample(file, replace(options, decimal="."), Wanted())
            options = replace(
                options, decimal="." if with_points == _sample(file, options, Wanted()) else ","
            )
    command = " ".join(
        [
            "meterbook bill",
            shlex.quote(fspath(path)),
            "--config billing.toml",
            *as_arguments(options),
        ]
    )
    notes.insert(
        0,
        "Every price is a placeholder. Set yours, and delete each meter that you do not bill.",
    )
    # A file's own text must not be able to end a comment's line.
    comments = ["Bill the file with:", f"  {command}", "", *notes]
    heading = "".join(
        f"# {''.join(filter(str.isprintable, line))}".rstrip() + "\n" for line in comments
    )
    return CatalogDraft(f"{heading}\n{terms}", command, notes)


def _sample(file: InputFile, options: FileOptions, wanted: Wanted) -> list[Record]:
    rows = list(islice(rows_of(file, options, wanted), _SAMPLE))
    return [record for _, record in rows if isinstance(record, dict)]


def _terms(types: dict[str, TypeProfile], notes: list[str]) -> str:
    meters: dict[str, dict[str, Any]] = {}
    prices = []
    for kind, found in types.items():
        for label, meter, price in _meters(found):
            name = _slug(f"{kind} {label}" if len(types) > 1 else label)
            while name in meters:
                name += "_"
            meters[name] = {"event": kind, **meter}
            if left_out := [
                word for words in meter.get("unless", {}).values() for word in words if word
            ]:
                notes.append(f"The meter {name} leaves out events whose {label} is in {left_out}.")
                meters[name]["unless"] = {label: list(map(_as_label, left_out))}
            if "allow_negative" in meter:
                notes.append(f"The meter {name} has negative values, which lower the bill.")
            prices.append(f"  {{ meter = {codec.encode(name)}, {price} }},")
    return "\n".join(
        [
            to_toml({"meters": meters}),
            '[plans.standard]\ncurrency = "USD"\nprices = [',
            *prices,
            "]\n",
            "# Serves each customer from the month of their first event.",
            '[default_subscription]\nplan = "standard"\nstart = 2000-01-01\n',
            "# For invoices that are fit to send:",
            '# [seller]\n# name = ""\n# address = ["", ""]\n# [customers.ID]\n# name = ""\n',
        ]
    )


def _as_label(word: str) -> object:
    return {"label": word} if looks_like_a_test(word) else word


def _meters(found: TypeProfile) -> Iterator[tuple[str, dict[str, Any], str]]:
    fields = found.fields
    people = [name for name in fields if _A_PERSON(_slug(name))][:1]
    labels = [
        name
        for name, field in fields.items()
        if not field.numbers
        and len(field.words) <= FEW
        and name not in people
        and (name.lower() == "model" or 1 < len(field.words) <= found.events // 2)
    ]
    shared = (
        {"dimensions": sorted(labels, key=lambda name: name.lower() != "model")[:2]}
        if labels
        else {}
    )
    yield "events", {"aggregation": "count", **shared}, 'price = "0.01"'
    sums = [
        name for name, field in fields.items() if name not in people and _is_quantity(name, field)
    ]
    for name in sums[:_MOST_SUMS]:
        meter: dict[str, Any] = {"aggregation": "sum", "value": name, **shared}
        if fields[name].present < found.events:
            meter["default"] = {name: 0}
        # A word with digits in it, such as 1.2k, is a quantity: it must block the close.
        if words := sorted(word for word in fields[name].words if not any(map(str.isdigit, word))):
            meter["unless"] = {name: words}
        if fields[name].has_negative:
            meter["allow_negative"] = True
        yield name, meter, 'price = "1.00"' + ", per = 1_000_000" * (fields[name].largest >= 1_000)
    for name in people:
        absent = {"unless": {name: ""}} if fields[name].present < found.events else {}
        yield (
            f"unique {name}",
            {"aggregation": "unique_count", "value": name, **absent},
            'price = "1.00"',
        )


def _is_quantity(name: str, field: FieldProfile) -> bool:
    return (
        field.numbers > field.present // 2
        and len(field.words) <= 3
        and not _NOT_A_QUANTITY(_slug(name))
    )


def _slug(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")[:100] or "value"
