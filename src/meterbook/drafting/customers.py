"""Finds the columns that name each row's customer and type."""

from collections.abc import Iterable

from msgspec.structs import replace

from meterbook.core.names import NO_ID
from meterbook.drafting import exports, words
from meterbook.drafting.exports import Export
from meterbook.drafting.profile import FEW, Profile
from meterbook.drafting.source import Source
from meterbook.ingest.files.columns import likely_column
from meterbook.ingest.options import FileOptions

ONE_TYPE = "usage"
_STAND_INS = {"customer": "my-customer", "type": ONE_TYPE}
_FOR_BLANKS = {"customer": "unassigned", "type": ONE_TYPE}
_NAMES_A_CUSTOMER = [
    words.is_one_of(f"(.*_)?({kind})s?(_(id|key|number|name|slug))?")
    for kind in ("customer", "tenant|client", "account", "organi[sz]ation|org|company|workspace")
]
_is_about_a_customer = words.has("type tier plan status email since count country")


def customer_column(columns: Iterable[str]) -> str | None:
    columns = [column for column in columns if not _is_about_a_customer(column)]
    others = (column for names_one in _NAMES_A_CUSTOMER for column in filter(names_one, columns))
    return likely_column("customer", columns) or next(others, None)


def with_customer_and_type(
    source: Source, options: FileOptions, columns: Profile, export: Export | None
) -> FileOptions:
    spare = {
        name: field
        for name, field in columns.fields.items()
        if field.present and name not in options.map.values()
    }
    kinds = [name for name, field in spare.items() if not field.numbers and len(field.words) <= FEW]
    guesses = {"customer": customer_column(spare), "type": likely_column("type", kinds)}
    if export and (known := exports.as_spelled(export.customer, spare)):
        guesses["customer"] = known[0]
    for field, guess in guesses.items():
        if field in options.set:
            continue
        column = options.map.get(field) or (field if field in spare else guess)
        if not column:
            options = replace(options, set={**options.set, field: _STAND_INS[field]})
            source.notes.append(
                f"No column names the {field}, so every row has {_STAND_INS[field]!r}."
            )
        elif column != field and field not in options.map:
            options = replace(options, map={**options.map, field: column})
            source.notes.append(f"The {field} is read from {column}.")
    return options


def with_defaults(source: Source, options: FileOptions) -> FileOptions:
    """Gives a customer and a type to the rows that have none, so that none is rejected."""
    fields = [field for field in _FOR_BLANKS if field not in (*options.set, *options.default)]
    blanks, nulls = dict.fromkeys(fields, 0), set(options.null)
    for row in source.rows(options) if fields else ():
        for field in fields:
            column = options.map.get(field, field)
            value = str(row.get(column, row.get(f"data.{column}", "")))
            # NA may be a real name, as for North America.
            is_null = value.lower() in {*NO_ID, "-"} - {"na"}
            nulls |= {value} if is_null else set()
            blanks[field] += is_null or not (value or "+" in column)
    default = {field: _FOR_BLANKS[field] for field in fields if blanks[field]}
    source.notes.extend(
        f"Rows with no {field} are billed as {value!r}; this file has {blanks[field]:,}."
        for field, value in default.items()
    )
    return replace(options, default={**options.default, **default}, null=sorted(nulls))
