"""Documents as files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from meterbook.core import codec
from meterbook.core.errors import Damaged, Refused
from meterbook.core.reports import write_json
from meterbook.core.runtime.new_files import new_file
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.rendering.sheet import sheet_of

# The first invoice of each period that a document adjusts, by the period's start.
Corrects = Mapping[datetime, str]


def as_pdf(invoice: Invoice, corrects: Corrects) -> bytes:
    from meterbook.invoicing.documents.rendering.pdf import to_pdf  # slow to import

    return to_pdf(sheet_of(invoice, corrects), invoice.issued_at)


def as_html(invoice: Invoice, corrects: Corrects) -> bytes:
    return bytes(_template().render(sheet=sheet_of(invoice, corrects)).encode())


@cache
def _template() -> Any:
    from meterbook.invoicing.documents.rendering.templating import environment

    return environment().get_template("document.html")


_FORMATS = {".pdf": as_pdf, ".html": as_html}


def write(invoice: Invoice, corrects: Corrects, path: Path) -> None:
    if (render := _FORMATS.get(path.suffix.lower())) is None:
        raise Refused(f"{path}: the name must end in .pdf or .html")
    with new_file(path) as partial:
        partial.write_bytes(render(invoice, corrects))


def write_all(issued: Sequence[Invoice], folder: Path) -> list[str]:
    """Every format of every document. Gives the reason for each PDF that could not be made."""
    _refuse_to_replace_others(issued, folder)
    first: dict[str, dict[datetime, str]] = {}
    problems = []
    for invoice in issued:
        name, corrects = _name(invoice), first.setdefault(invoice.customer, {})
        if invoice.purpose == "period":
            corrects.setdefault(invoice.period_start, str(invoice.number))
        with (folder / f"{name}.json").open("w", encoding="utf-8") as stream:
            write_json(invoice, stream)
        for suffix, render in _FORMATS.items():
            path = folder / f"{name}{suffix}"
            try:
                path.write_bytes(render(invoice, corrects))
            except Refused as error:
                path.unlink(missing_ok=True)  # one from an earlier run would pass for this
                problems.append(str(error))
    return problems


def _name(invoice: Invoice) -> str:
    return str(invoice.number).replace("/", "-")


def _refuse_to_replace_others(issued: Sequence[Invoice], folder: Path) -> None:
    """Billing the same month again may replace its files. Another month's numbers are the same."""
    for new in issued:
        with suppress(FileNotFoundError, Damaged):
            old = codec.decode((path := folder / f"{_name(new)}.json").read_bytes(), Invoice)
            if (old.customer, old.period_start) != (new.customer, new.period_start):
                raise Refused(
                    f"{path} is of {old.customer}, for {old.period}. Name another folder; and for"
                    " numbers that go on from those, set [numbering] in the catalog"
                )
