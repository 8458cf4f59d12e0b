"""A page's tables, as cells of HTML or as a file for a spreadsheet.

A template describes a table once, with the macro `table`. The same address with `?download=NAME`
gives the table of that name as CSV, with all its rows.
"""

import csv
import io
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import cycle
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup

from meterbook.api.calls import Call
from meterbook.core import display
from meterbook.core.errors import NotFound, TooLarge
from meterbook.core.reports import as_plain, cell

ROWS = 50  # on a page
MOST_DOWNLOADED = 50_000
_OF_ONE_PAGE = ("after", "before", "download")


@dataclass(frozen=True)
class Money:
    """In a file, the amount and the currency have a column each."""

    amount: Decimal
    currency: str

    def __str__(self) -> str:
        return f"{display.shown(self.amount)} {self.currency}"


def money(amount: Decimal | None, currency: str) -> Money | str | None:
    return Money(amount, currency) if amount is not None else None if is_download() else "-"


@dataclass(frozen=True)
class Column:
    """From a header. It starts with + if only a file has it, or - if only a page has it.

    After that, > marks numbers.
    """

    title: str
    is_number: bool
    on_page: bool
    in_file: bool

    @classmethod
    def of(cls, header: str) -> "Column":
        title = header.lstrip("+->")
        marks = header.removesuffix(title)
        return cls(title, ">" in marks, "+" not in marks, "-" not in marks)


@dataclass
class Tables:
    """Those of the page that is being rendered."""

    query: Sequence[tuple[str, str]] | None = None  # None if no address gives this page again
    wanted: str | None = None
    columns: Sequence[Column] = ()
    cells: list[object] = field(default_factory=list)

    @classmethod
    def of(cls, request: Call) -> "Tables":
        if request.method != "GET":
            return cls()
        given = request.query_params
        kept = [(name, value) for name, value in given.multi_items() if name not in _OF_ONE_PAGE]
        if (known := request.route_handler.opt.get("parameters")) is not None:
            kept = [(name, value) for name, value in kept if name in known]
        return cls(kept, given.get("download"))

    def address(self, name: str) -> str | None:
        return None if self.query is None else f"?{urlencode([*self.query, ('download', name)])}"

    def recorder(self, headers: Sequence[str], count: int) -> Callable[[object], str]:
        """Tables of one name follow each other in one file."""
        self.columns = [*map(Column.of, headers)]
        if len(self.cells) // len(headers) + count > MOST_DOWNLOADED:
            raise TooLarge(
                f"a download has at most {MOST_DOWNLOADED:,} rows; choose fewer, or ask an"
                " engineer for an export"
            )

        def record(value: object) -> str:
            self.cells.append(value)
            return ""

        return record

    def as_csv(self) -> bytes:
        if not (width := len(self.columns)):
            raise NotFound("this page has no such table")
        rows = [
            [
                value
                for value, column in zip(self.cells[n : n + width], self.columns, strict=True)
                if column.in_file
            ]
            for n in range(0, len(self.cells), width)
        ]
        titles = [column.title for column in self.columns if column.in_file]
        units = [next((it.currency for it in row if isinstance(it, Money)), "") for row in rows]
        if any(units):
            titles.append("Currency")
            rows = [[*row, unit] for row, unit in zip(rows, units, strict=True)]
        writer = csv.writer(text := io.StringIO())
        writer.writerow(titles)
        writer.writerows(map(_written, row) for row in rows)
        return text.getvalue().encode("utf-8-sig")  # without the mark, Excel misreads accents


rendering = ContextVar[Tables]("rendering")


def is_download() -> bool:
    return rendering.get().wanted is not None


def rows_for(request: Call) -> int:
    """How many rows of a list the answer has room for. One too many shows a download's limit."""
    return MOST_DOWNLOADED + 1 if "download" in request.query_params else ROWS


def page_for(request: Call, after: int) -> range:
    """The places of those rows in the whole list."""
    return range(after, after + rows_for(request))


def _written(value: Any) -> str:
    if isinstance(value, Markup):
        return cell(value.striptags())
    if isinstance(value, Money):
        return cell(as_plain(value.amount))
    return cell(value if isinstance(value, str) else as_plain(value))


def columns_on_page(headers: Sequence[str]) -> list[Column]:
    return [column for column in map(Column.of, headers) if column.on_page]


def html_cells(headers: Sequence[str]) -> Callable[[object], Markup]:
    """Gives each cell in turn its column's name, which a narrow screen shows beside it."""
    columns = cycle(map(Column.of, headers))

    def html_cell(value: object) -> Markup:
        if not (column := next(columns)).on_page:
            return Markup()
        shown = value if isinstance(value, str) else display.shown(value)
        html = Markup('<td class="{}" data-label="{}"><div>{}</div></td>')
        return html.format("number" if column.is_number else "text", column.title, shown)

    return html_cell
