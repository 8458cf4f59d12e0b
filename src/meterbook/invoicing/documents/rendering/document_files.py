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
from meterbook.invoicing.documents.rendering.e_invoice.requirements import problems_with
from meterbook.invoicing.documents.rendering.sheet import sheet_of

# The first invoice of each period that a document adjusts, by the period's start.
Corrects = Mapping[datetime, str]


def as_pdf(invoice: Invoice, corrects: Corrects) -> bytes:
    """With the e-invoice inside, if the document has all that one needs."""
    from meterbook.invoicing.documents.rendering.pdf import to_pdf  # slow to import

    sheet = sheet_of(invoice, corrects)
    if problems_with(invoice):
        return to_pdf(sheet, invoice.issued_at)
    from meterbook.invoicing.documents.rendering.e_invoice import xmp  # slow to import

    return xmp.declared(to_pdf(sheet, invoice.issued_at, as_xml(invoice, corrects)))


def as_xml(invoice: Invoice, corrects: Corrects) -> bytes:
    if problems := problems_with(invoice):
        raise Refused(
            f"{invoice.number}, as it was issued, cannot be an EN 16931 e-invoice: "
            + "; ".join(problems)
        )
    from meterbook.invoicing.documents.rendering.e_invoice.cii import to_xml  # slow to import

    adjusted = (line.adjustment_for_period for line in invoice.lines)
    return to_xml(invoice, [corrects[start] for start in adjusted if start and start in corrects])


def as_html(invoice: Invoice, corrects: Corrects) -> bytes:
    return bytes(_template().render(sheet=sheet_of(invoice, corrects)).encode())


@cache
def _template() -> Any:
    from meterbook.invoicing.documents.rendering.templating import environment

    return environment().get_template("document.html")


_FOR_PEOPLE = {".pdf": as_pdf, ".html": as_html}
_FORMATS = _FOR_PEOPLE | {".xml": as_xml}


def write(invoice: Invoice, corrects: Corrects, path: Path) -> None:
    if (render := _FORMATS.get(path.suffix.lower())) is None:
        raise Refused(f"{path}: the name must end in .pdf, .html or .xml")
    with new_file(path) as partial:
        partial.write_bytes(render(invoice, corrects))


def write_all(issued: Sequence[Invoice], folder: Path) -> list[str]:
    """Each document as JSON, PDF and HTML. Gives the reason for each PDF that could not be made."""
    _refuse_to_replace_others(issued, folder)
    first: dict[str, dict[datetime, str]] = {}
    problems = []
    for invoice in issued:
        name, corrects = _name(invoice), first.setdefault(invoice.customer, {})
        if invoice.purpose == "period":
            corrects.setdefault(invoice.period_start, str(invoice.number))
        with (folder / f"{name}.json").open("w", encoding="utf-8") as stream:
            write_json(invoice, stream)
        for suffix, render in _FOR_PEOPLE.items():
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
