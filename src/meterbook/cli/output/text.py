"""Plain text for a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len

from meterbook.core.display import shown


def printable(line: str) -> str:
    """The line with nothing in it that a terminal would obey."""
    if line.isprintable():
        return line
    return "".join(
        character
        if character.isprintable() or character in "\u200d\xa0"
        else ascii(character)[1:-1]
        for character in line
    )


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
            " " * (width - cell_len(cell)) + cell
            if header.startswith(">")
            else cell + " " * (width - cell_len(cell))
            for header, cell, width in zip(headers, row, widths, strict=True)
        )
        yield "  ".join(padded).rstrip()


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
