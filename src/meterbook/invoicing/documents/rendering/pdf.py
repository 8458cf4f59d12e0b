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
    said = codec.encode(_printable(as_plain(sheet)))
    while True:
        try:
            with _one_at_a_time:
                # PDF/A is for keeping, and it refuses a character that would come out as a box.
                made = _compiler(os.environ.get("METERBOOK_FONTS", "")).compile(
                    sys_inputs={"sheet": said, "xml": xml.decode()},
                    pdf_standards=["a-3b" if xml else "a-2b"],
                    timestamp=issued_at.replace(microsecond=0),
                )
            return bytes(made)  # type: ignore[arg-type]
        except typst.TypstError as error:
            if not (unshown := _UNSHOWN(error.message)):
                raise
            if (in_words := _with_symbols_named(said)) == said:
                raise Refused(_missing_font(sheet, unshown[1])) from error
            said = in_words


def _is_emoji(character: str) -> bool:
    return character > "\u2300" and unicodedata.category(character) in ("So", "Sk")


def _with_symbols_named(text: str) -> str:
    """A document never changes, so a picture that no font has must not leave it with no PDF."""
    bare = re.sub("[\ufe0e\ufe0f\u20e3]", "", text)  # these ask for a picture, or for a key's cap
    bare = re.sub("(?<=[\u2300-\u2bff\U0001f000-\U0001faff])\u200d+", "", bare)
    return "".join(f"[{unicodedata.name(c, '').lower()}]" if _is_emoji(c) else c for c in bare)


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
    return (
        f"{sheet.number} holds {text!r} (U+{ord(text[0]):04X}), which no font here has;"
        f" install {font}, or put it in a folder that METERBOOK_FONTS names"
    )
