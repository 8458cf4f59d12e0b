"""What every command shares: its common options, its output and its exit status."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from meterbook.cli.headings import CommandList
from meterbook.cli.output.text import printable
from meterbook.core.errors import MeterbookError, NotFound, Refused
from meterbook.core.reports import write_csv, write_json
from meterbook.operations.request import DRY_RUN, WHY

if TYPE_CHECKING:
    from meterbook.books import Books
    from meterbook.core.instants import Clock

DONE, NEEDS_A_PERSON, REFUSED, FAILED = 0, 1, 2, 3

_SETTINGS: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None, "cls": CommandList}
app = typer.Typer(
    help="Usage metering and billing that stays right when events are late, repeated or out of"
    " order.\n\nTo start: meterbook draft usage.csv",
    pretty_exceptions_enable=False,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    **_SETTINGS,
)

BooksOption = Annotated[
    str | None,
    typer.Option(
        "--books", metavar="PATH|URL", help="The books. Default: $METERBOOK_BOOKS, or meterbook.db."
    ),
]
Reason = Annotated[str, typer.Option(metavar="TEXT", help=WHY)]
OptionalReason = Annotated[str | None, typer.Option(metavar="TEXT", help=WHY)]
DryRun = Annotated[bool, typer.Option("--dry-run", help=DRY_RUN)]

Limit = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        max=1 << 31,
        help="At most this many. Default: 100, or all with --json and --csv.",
    ),
]
Name = Annotated[str, typer.Argument(metavar="NAME")]
Number = Annotated[str, typer.Argument(metavar="NUMBER", help="A document's number.")]
OneCustomer = Annotated[
    str | None, typer.Option("--customer", metavar="ID", help="Only this customer.")
]
From = Annotated[str | None, typer.Option("--from", metavar="TIME", help="From this time.")]
To = Annotated[str | None, typer.Option("--to", metavar="TIME", help="Up to this time.")]

_ON_A_PAGE = 100
_COMMON = {
    "books": (BooksOption, None),
    "by": (
        Annotated[
            str | None,
            typer.Option(
                "--by", metavar="NAME", help="Who acts. Default: $METERBOOK_ACTOR, or your login."
            ),
        ],
        None,
    ),
    "as_json": (Annotated[bool, typer.Option("--json", help="Print one JSON value.")], False),
    "as_csv": (Annotated[bool, typer.Option("--csv", help="Print CSV.")], False),
}


@dataclass(frozen=True)
class Report:
    value: object  # for --json
    text: Iterable[str]
    rows: Iterable[object] | None = None  # for --csv; by default the value, or its items
    kind: type | None = None  # of the rows, so that an empty table still has its header
    needs_a_person: bool = False
    notes: Iterable[str] = ()  # for standard error, beside --json or --csv


Command = Callable[..., Report]


@dataclass
class Session:
    location: str
    actor: str | None
    for_a_program: bool
    command: str = "meterbook"
    stack: ExitStack = field(default_factory=ExitStack)
    warning: str | None = None  # said after the command's output

    @cached_property
    def clock(self) -> "Clock":
        from meterbook.core.instants import StoppedClock, in_zone, system_clock

        if not (given := os.environ.get("METERBOOK_NOW")):
            return system_clock
        try:
            now = in_zone(given)
        except ValueError as error:
            raise Refused(f"METERBOOK_NOW: {error}") from None
        return StoppedClock(now)

    def limit(self, given: int | None) -> int | None:
        return given or (None if self.for_a_program else _ON_A_PAGE)

    def open(
        self,
        *,
        create: bool = False,
        keep: bool = True,
        sandbox: bool | None = None,
        to_move: bool = False,
    ) -> "Books":
        """The books. Where there are none, `create` makes them: for good, or only for a dry run."""
        from meterbook.books import Books
        from meterbook.storage.database import Database, Writer
        from meterbook.storage.setup import scratch

        test_clock = bool(os.environ.get("METERBOOK_NOW"))
        only_sandbox = (
            "METERBOOK_NOW is set, and only books made with `init --sandbox` take a test clock"
        )
        if test_clock and sandbox is False:
            raise Refused(only_sandbox)
        create = create and (not test_clock or bool(sandbox))
        opened = partial(Books, clock=self.clock, actor=self.actor)
        database = Database(self.location, Writer(self.command, on_wait=_say_waiting))
        try:
            books = opened(database, create=False, sandbox=sandbox)
        except NotFound:
            if not create:
                raise
            books = opened(
                database if keep else self.stack.enter_context(scratch()), sandbox=sandbox
            )
            if keep and sandbox is None:  # its name may be a slip
                say(f"Made new books at {books.name}.")
        self.stack.enter_context(books)
        if test_clock and not books.sandbox:
            raise Refused(f"{only_sandbox}; these are live")
        if not to_move and (words := books.moved()):
            self.warning = f"This may be out of date: {words}."
        return books


def _say_waiting(holder: str) -> None:
    say(f"Waiting for the write lock, which is held by {holder}.")


def more(found: int, limit: int | None) -> list[str]:
    return [f"The first {found:,}; --limit shows more."] if found == limit else []


def group(name: str, about: str) -> typer.Typer:
    app.add_typer(commands := typer.Typer(help=about, **_SETTINGS), name=name)
    return commands


@app.callback()
def _root(
    context: typer.Context,
    books: BooksOption = None,
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            help="Print the version.",
            is_eager=True,
            callback=lambda asked: _version(asked),
        ),
    ] = False,
) -> None:
    context.obj = books


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"meterbook {version('meterbook')}")
        raise typer.Exit


def command(
    parent: typer.Typer, name: str, *shared: Callable[..., object], uses_books: bool = True
) -> Callable[[Command], Command]:
    """Register a command. It takes a Session, then the result of each `shared` set of options."""

    def register(function: Command) -> Command:
        @wraps(function)
        def run(context: typer.Context, **given: Any) -> None:
            books, by, as_json, as_csv = (given.pop(key) for key in _COMMON)
            location = books or context.find_root().obj or os.environ.get("METERBOOK_BOOKS")
            session = Session(
                location or "meterbook.db",
                by or os.environ.get("METERBOOK_ACTOR"),
                as_json or as_csv,
                " ".join(["meterbook", *filter(None, [_group_of(context)]), name]),
            )

            def work() -> int:
                if as_json and as_csv:
                    raise Refused("choose one of --json and --csv")
                if not uses_books and (books or by or context.find_root().obj):
                    say(f"{name} opens no books, so --books and --by have no effect on it.")
                made = [
                    options(**{key: given.pop(key) for key in _parameters(options)})
                    for options in shared
                ]
                with session.stack:
                    report = function(session, *made, **given)
                _show(report, as_json, as_csv)
                if session.warning:
                    say(session.warning)
                return NEEDS_A_PERSON if report.needs_a_person else DONE

            raise typer.Exit(_guarded(work))

        own = list(_parameters(function).values())[1 + len(shared) :]
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            inspect.Parameter("context", keyword, annotation=typer.Context),
            *(parameter.replace(kind=keyword) for parameter in own),
            *(
                parameter.replace(kind=keyword)
                for options in shared
                for parameter in _parameters(options).values()
            ),
            *(
                inspect.Parameter(k, keyword, annotation=a, default=d)
                for k, (a, d) in _COMMON.items()
            ),
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        parent.command(name)(run)
        return function

    return register


def _group_of(context: typer.Context) -> str | None:
    return context.parent.info_name if context.parent and context.parent.parent else None


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def _guarded(work: Callable[[], int]) -> int:
    try:
        return work()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return DONE
    except (MeterbookError, OSError) as error:
        say(f"error: {error}")
        return REFUSED if isinstance(error, Refused) else FAILED


def say(message: str) -> None:
    """Tell the person something, outside the command's own output."""
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _show(report: Report, as_json: bool, as_csv: bool) -> None:
    if as_json:
        write_json(report.value, sys.stdout)
    elif as_csv:
        whole = report.value if isinstance(report.value, list | tuple) else [report.value]
        write_csv(whole if report.rows is None else report.rows, sys.stdout, report.kind)
    else:
        for line in report.text:
            print(printable(line))
    for note in report.notes if as_json or as_csv else ():
        say(note)
    sys.stdout.flush()
