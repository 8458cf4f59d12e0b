"""Declares, in a PDF's XMP metadata, that its attachment is a Factur-X invoice.

Typst cannot write these properties. The factur-x library can, but it stamps the present time.
"""

from io import BytesIO
from typing import cast

from pypdf import PdfReader, PdfWriter
from pypdf.generic import StreamObject

_NAMESPACE = "urn:factur-x:pdfa:CrossIndustryDocument:invoice:1p0#"
_PROPERTIES = {
    "DocumentType": ("INVOICE", "The type of the document"),
    "DocumentFileName": ("factur-x.xml", "The name of the attached XML file"),
    "Version": ("1.0", "The version of the Factur-X schema"),
    "ConformanceLevel": ("EN 16931", "The profile of the attached XML file"),
}


def declared(pdf: bytes) -> bytes:
    # Not as an incremental update: pypdf would begin it on Typst's last line, which PDF/A forbids.
    writer = PdfWriter(clone_from=(reader := PdfReader(BytesIO(pdf))))
    writer.pdf_header = reader.pdf_header
    metadata = cast(StreamObject, writer.root_object["/Metadata"])
    xmp = _insert(metadata.get_data().decode(), _schema(), "</rdf:Bag></pdfaExtension:schemas>")
    metadata.set_data(_insert(xmp, _values(), "</rdf:RDF>").encode())
    writer.write(written := BytesIO())
    return written.getvalue()


def _insert(xmp: str, addition: str, before: str) -> str:
    place = xmp.rindex(before)
    return xmp[:place] + addition + xmp[place:]


def _values() -> str:
    values = "".join(f"<fx:{name}>{value}</fx:{name}>" for name, (value, _) in _PROPERTIES.items())
    return f'<rdf:Description rdf:about="" xmlns:fx="{_NAMESPACE}">{values}</rdf:Description>'


def _schema() -> str:
    """PDF/A allows only the properties that the file itself describes."""
    properties = "".join(
        '<rdf:li rdf:parseType="Resource">'
        f"<pdfaProperty:name>{name}</pdfaProperty:name>"
        "<pdfaProperty:valueType>Text</pdfaProperty:valueType>"
        "<pdfaProperty:category>external</pdfaProperty:category>"
        f"<pdfaProperty:description>{about}</pdfaProperty:description>"
        "</rdf:li>"
        for name, (_, about) in _PROPERTIES.items()
    )
    return (
        '<rdf:li rdf:parseType="Resource">'
        "<pdfaSchema:schema>Factur-X PDFA Extension Schema</pdfaSchema:schema>"
        f"<pdfaSchema:namespaceURI>{_NAMESPACE}</pdfaSchema:namespaceURI>"
        "<pdfaSchema:prefix>fx</pdfaSchema:prefix>"
        f"<pdfaSchema:property><rdf:Seq>{properties}</rdf:Seq></pdfaSchema:property>"
        "</rdf:li>"
    )
