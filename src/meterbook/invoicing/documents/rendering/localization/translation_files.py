"""Finds and reads the gettext files of a locale: those that we ship, and the user's own."""

import os
from collections.abc import Mapping
from functools import lru_cache
from io import BytesIO
from pathlib import Path

from babel import Locale
from babel.messages.pofile import PoFileError, read_po

from meterbook.core.errors import InvalidFile, quoted
from meterbook.invoicing.documents.rendering.localization.phrases import PLACEHOLDER

SHIPPED = Path(__file__).with_name("translations")

# By msgctxt and msgid.
Translations = Mapping[tuple[str | None, str], str]


def translations_for(locale: Locale) -> Translations:
    """Phrase by phrase, fr_CA.po wins over fr.po, and the user's file over ours."""
    folders = [SHIPPED]
    if own := os.environ.get("METERBOOK_TRANSLATIONS"):
        if not Path(own).is_dir():
            raise InvalidFile(f"METERBOOK_TRANSLATIONS names {own}, which is not a folder")
        folders.append(Path(own))
    parts = str(locale).split("_")
    names = ["_".join(parts[:n]) for n in range(1, len(parts) + 1)]
    if locale.territory:  # Babel calls zh_TW zh_Hant_TW
        names.insert(-1, f"{locale.language}_{locale.territory}")
    found: dict[tuple[str | None, str], str] = {}
    for path in (folder / f"{name}.po" for name in names for folder in folders):
        try:
            found |= _parsed(path, path.read_bytes())
        except FileNotFoundError:
            continue
        except OSError as error:
            raise InvalidFile(f"{path}: {error.strerror}") from error
    return found


@lru_cache(maxsize=64)
def _parsed(path: Path, content: bytes) -> Translations:
    try:
        catalog = read_po(BytesIO(content.removeprefix(b"\xef\xbb\xbf")), abort_invalid=True)
    except (PoFileError, ValueError, LookupError) as error:
        raise InvalidFile(f"{path} is not a gettext file: {error}") from error
    found = {}
    for message in catalog:
        msgid, text = message.id, message.string
        if msgid and text and isinstance(msgid, str) and not message.fuzzy:
            wanted = set(PLACEHOLDER.findall(msgid))
            if set(PLACEHOLDER.findall(str(text))) != wanted:  # or an amount would go missing
                names = ", ".join(f"{{{name}}}" for name in sorted(wanted)) or "none"
                raise InvalidFile(
                    f"{path}: the translation of {quoted(msgid)} must have the same"
                    f" placeholders: {names}"
                )
            found[message.context, msgid] = str(text)
    return found
