"""A sheet as PDF/A, set by Typst. Its text goes in as data, never as markup."""

import os
import re
import unicodedata
from datetime import datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from threading import Lock
from typing import Any

import typst

from meterbook.core import codec
from meterbook.core.errors import Refused
from meterbook.core.reports import as_plain
from meterbook.invoicing.documents.rendering.printable import printable
from meterbook.invoicing.documents.rendering.sheet import Sheet

_UNSHOWN = re.compile(r'the text `?"(.+?)"`? could not be displayed').search
_EAST_ASIAN = re.compile("CJK|HIRAGANA|KATAKANA|HANGUL|IDEOGRAPH|BOPOMOFO|WIDTH").search
_one_at_a_time = Lock()


def to_pdf(sheet: Sheet, issued_at: datetime, xml: bytes = b"") -> bytes:
    """Any `xml` is attached as Factur-X, which takes PDF/A-3."""
    inputs = {"sheet": codec.encode(_printable(as_plain(sheet))), "xml": xml.decode()}
    try:
        with _one_at_a_time:
            # PDF/A is for keeping, and it refuses a character that would come out as a box.
            made = _compiler(os.environ.get("METERBOOK_FONTS", "")).compile(
                sys_inputs=inputs,
                pdf_standards=["a-3b" if xml else "a-2b"],
                timestamp=issued_at.replace(microsecond=0),
            )
    except typst.TypstError as error:
        if unshown := _UNSHOWN(error.message):
            raise Refused(_missing_font(sheet, unshown[1])) from error
        raise
    return bytes(made)  # type: ignore[arg-type]


@cache
def _compiler(font_folder: str) -> typst.Compiler:
    """With a folder, the machine's own fonts are left out, so every machine gives the same file."""
    template = Path(str(files(__package__) / "templates/invoice.typ"))
    folders: Any = [font_folder] if font_folder else []
    return typst.Compiler(template, font_paths=folders, ignore_system_fonts=bool(font_folder))


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) else value


def _missing_font(sheet: Sheet, text: str) -> str:
    name = unicodedata.name(text[0], "")
    font = f"Noto Sans {name.partition(' ')[0].title()}"
    if _EAST_ASIAN(name):
        font = "Noto Serif CJK (the package fonts-noto-cjk)"
    elif unicodedata.category(text[0]) == "So":
        font = "Noto Color Emoji"
    return (
        f"{sheet.number} holds {text!r} (U+{ord(text[0]):04X}), which no font here has;"
        f" install {font}, or put it in a folder that METERBOOK_FONTS names"
    )
