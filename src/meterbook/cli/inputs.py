"""The options and the progress bar of commands that read files."""

import sys
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from meterbook.cli.frame import Session
from meterbook.cli.output.text import printable
from meterbook.core.errors import Refused, quoted

if TYPE_CHECKING:
    from meterbook.ingest.options import FileOptions, Progress

Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...",
        help="JSON Lines, JSON, CSV, xlsx or Parquet, gzipped or not. - is standard input.",
    ),
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="The text's encoding, if not UTF-8.")
]
DateOrder = Annotated[
    str | None, typer.Option(metavar="dmy|mdy|ymd", help="How to read dates like 03/04/2026.")
]
DecimalMark = Annotated[
    str | None, typer.Option(metavar=".|,", help="The mark that starts a number's decimals.")
]
Header = Annotated[
    str | None,
    typer.Option(metavar="NAME,NAME", help="The columns of a table that has no header row."),
]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook to read.")]


def table_options(
    date_order: DateOrder = None, encoding: Encoding = None, sheet: Sheet = None
) -> "FileOptions":
    return file_options(date_order=date_order, encoding=encoding, sheet=sheet)


def money_options(
    mapped: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="FIELD=COLUMN",
            help="Read a field from a column, as in amount=Sum. Repeatable.",
        ),
    ] = None,
    currency: Annotated[
        str | None, typer.Option(metavar="CODE", help="The amounts', if the file does not say.")
    ] = None,
    date_order: DateOrder = None,
    decimal: DecimalMark = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Of its dates. Default: each customer's.")
    ] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    header: Header = None,
) -> "FileOptions":
    return file_options(
        mapped,
        [f"currency={currency}"] if currency else None,
        date_order=date_order,
        decimal=decimal,
        timezone=timezone,
        encoding=encoding,
        sheet=sheet,
        header=header,
    )


def file_options(
    mapped: Annotated[
        list[str] | None,
        typer.Option(
            "--map", metavar="FIELD=COLUMN", help="Read a field from a column. Repeatable."
        ),
    ] = None,
    fixed: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="FIELD=VALUE", help="Give a field one value in every row. Repeatable."
        ),
    ] = None,
    id_columns: Annotated[
        str | None,
        typer.Option("--id", metavar="COLUMN[,COLUMN]", help="The columns that identify a row."),
    ] = None,
    id_from_content: Annotated[
        bool, typer.Option("--id-from-content", help="Identify a row by its content.")
    ] = False,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="The zone of times that name none.")
    ] = None,
    null: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Text that means no value. Repeatable.")
    ] = None,
    date_order: DateOrder = None,
    decimal: DecimalMark = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    default: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=VALUE", help="Give a field a value where it is blank. Repeatable."
        ),
    ] = None,
    skip_without: Annotated[
        str | None,
        typer.Option(metavar="COLUMN[,COLUMN]", help="Skip rows with a value in none of these."),
    ] = None,
    keep_last: Annotated[
        bool, typer.Option("--keep-last", help="Of a file's rows with one id, read only the last.")
    ] = False,
    header: Header = None,
    rows: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Where nested rows are in JSON, such as data.results."),
    ] = None,
) -> "FileOptions":
    from meterbook.ingest.options import FileOptions

    return FileOptions(
        map=pairs(mapped, "--map"),
        set=pairs(fixed, "--set"),
        id=_columns(id_columns),
        id_from_content=id_from_content,
        null=null or (),
        timezone=timezone,
        date_order=cast(Any, date_order),
        decimal=cast(Any, decimal),
        encoding=encoding,
        sheet=sheet,
        default=pairs(default, "--default"),
        skip_without=_columns(skip_without),
        keep_last=keep_last,
        header=_columns(header),
        rows=rows,
    )


def _columns(given: str | None) -> tuple[str, ...]:
    return tuple(column.strip() for column in given.split(",")) if given else ()


def pairs(given: list[str] | None, option: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in given or ():
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise Refused(f"{option} takes NAME=VALUE, not {quoted(pair)}")
        if found.setdefault(key, value) != value:
            raise Refused(f"{option} gives {key} twice")
    return found


def progress_bar(session: Session) -> "Progress":
    from meterbook.ingest.options import no_progress

    if not sys.stderr.isatty():
        return no_progress

    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
    task = session.stack.enter_context(bar).add_task("Starting", total=None)
    return lambda what, done, total: bar.update(
        task, description=printable(what), completed=done, total=total
    )
