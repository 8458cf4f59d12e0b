"""Plain text for a terminal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal

from rich.cells import cell_len


def printable(line: str) -> str:
    """The line with nothing in it that a terminal would obey."""
    if line.isprintable():
        return line
    return "".join(
        one if one.isprintable() or one in "\u200d\xa0" else ascii(one)[1:-1] for one in line
    )


def shown(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}Z"
    if isinstance(value, Decimal):
        return f"{value:,f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "None."
) -> Iterator[str]:
    """Columns that are never cut short. A header that starts with > is set to the right."""
    cells = [[printable(shown(value)) for value in row] for row in rows]
    if not cells:
        yield empty
        return
    cells.insert(0, [header.removeprefix(">") for header in headers])
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            " " * (width - cell_len(one)) + one
            if header.startswith(">")
            else one + " " * (width - cell_len(one))
            for header, one, width in zip(headers, row, widths, strict=True)
        )
        yield "  ".join(padded).rstrip()


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )


def named(dimensions: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name}: {value or '(none)'}" for name, value in dimensions.items())
