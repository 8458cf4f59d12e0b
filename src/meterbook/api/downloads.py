"""A document's files, as answers."""

import re

from litestar import Response

from meterbook.books import Books
from meterbook.core.runtime import temporary
from meterbook.invoicing.documents.rendering import document_files

PDF, ZIP = "application/pdf", "application/zip"


def pdf_of(books: Books, number: str, customer: str | None = None) -> bytes:
    invoice = books.invoices.show(number, customer)
    corrects = {} if invoice.paid_by else books.invoices.related(number).corrects
    return document_files.as_pdf(invoice, corrects)


def evidence_of(books: Books, number: str, customer: str | None = None) -> bytes:
    with temporary.folder() as folder:
        books.evidence(number, path := folder / "evidence.zip", customer=customer)
        return path.read_bytes()


def download(content: bytes, name: str, media_type: str) -> Response[bytes]:
    plain_name = re.sub(r"[^A-Za-z0-9._-]", "-", name)
    headers = {"Content-Disposition": f'attachment; filename="{plain_name}"'}
    return Response(content, media_type=media_type, headers=headers)
