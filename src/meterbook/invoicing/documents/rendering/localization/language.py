"""Says things in a document's locale."""

from decimal import Decimal

from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.rendering.localization.formats import Formats
from meterbook.invoicing.documents.rendering.localization.phrases import PLACEHOLDER
from meterbook.invoicing.documents.rendering.localization.reading import Phrase, read, read_item
from meterbook.invoicing.documents.rendering.localization.values import Days, Percent, Value
from meterbook.rating.lines import Line


class Language:
    """With no locale, the engine's English stands exactly as it is stored."""

    def __init__(self, locale: str | None = None) -> None:
        self._locale = locale
        self.formats = Formats()
        self.tag = "en"  # of the words, as in de-AT
        self._translations: dict[tuple[str | None, str], str] = {}
        if locale:
            self._load(locale)

    @classmethod
    def of(cls, invoice: Invoice) -> "Language":
        return cls(invoice.bill_to.locale or invoice.seller.locale)

    def _load(self, name: str) -> None:
        from babel import Locale  # slow to import

        from meterbook.invoicing.documents.rendering.localization import (
            locale_formats,
            translation_files,
        )

        locale = Locale.parse(name)
        self.formats = locale_formats.LocaleFormats(locale)
        self._translations |= translation_files.translations_for(locale)
        if self._translations:
            self.tag = "-".join(filter(None, (locale.language, locale.script, locale.territory)))

    def say(self, msgid: str, context: str | None = None, /, **values: Value | Phrase) -> str:
        """A placeholder that is given no value stays, for a template to fill."""
        found = self._translations
        words = found.get((context, msgid)) or found.get((None, msgid), msgid)
        return PLACEHOLDER.sub(lambda slot: self.show(values.get(slot[1], slot[0])), words)

    def show(self, value: Value | Phrase) -> str:
        match value:
            case Phrase():
                return self.say(value.msgid, **value.values)
            case Decimal():
                return self.formats.number(value)
            case Percent():
                return self.formats.percent(value.number)
            case Days():
                return self.formats.days(value)
        return value

    def reword(self, english: str, rule: str) -> str:
        """What the engine wrote, by one of the rules in `phrases`. Unknown words are kept."""
        return self.show((self._locale and read(english, rule)) or english)

    def item(self, line: Line) -> str:
        return self.show((self._locale and read_item(line)) or line.item)

    def description(self, line: Line) -> str:
        """The item, after any words that make it an adjustment or an advance."""
        if line.item == line.description:
            return self.item(line)
        period = self.reword(line.description.partition(": ")[0], "other_period")
        return self.say("{period}: {line}", period=period, line=self.item(line))

    def country(self, code: str) -> str:
        from babel import Locale  # slow to import

        return str(Locale.parse(self.tag, sep="-").territories.get(code, code))


ENGLISH = Language()
