"""Finds erased values in text that people wrote, such as a reason, and in records that quote it."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from meterbook.core import decimals
from meterbook.events.erasures import Erasure

_WORD = r"[\w.@+-]*\w"
# The keys of a record under which there is free text. All else may be needed as it is.
_FREE_TEXT = {
    *("reason", "description", "note", "message", "detail", "summary", "problem", "error"),
    *("bill_to", "stored", "recomputed"),
}


def is_telling(value: str) -> bool:
    """Whether it is unlikely to be in a text about its customer by chance."""
    return len(value) >= (3 if decimals.parse(value) is None else 6)


def is_unmistakable(value: str) -> bool:
    """Or in any text."""
    return is_telling(value) and ("@" in value or " " in value or len(value) >= 12)


class Scrubber:
    """Replaces values in a text, whatever their letter case."""

    def __init__(self, phrases: Mapping[str, str], words: Mapping[str, str] = {}) -> None:
        """Each with what replaces it. `words` may be many, and are found only as whole words."""
        self._phrases = sorted(phrases.items(), key=lambda pair: -len(pair[0]))
        self._words = {word.lower(): new for word, new in words.items()}
        self._patterns = [
            re.compile(
                re.escape(old) if is_unmistakable(old) else rf"(?<!\w){re.escape(old)}(?!\w)",
                re.IGNORECASE,
            )
            for old, _ in self._phrases
        ]

    def __call__(self, text: str) -> str:
        for pattern, (_, new) in zip(self._patterns, self._phrases, strict=True):
            text = pattern.sub(new, text)
        if not self._words:
            return text
        return re.sub(_WORD, lambda word: self._words.get(word[0].lower(), word[0]), text)

    def holds(self, text: str) -> bool:
        return self(text) != text


class Texts:
    """A record that names the customer or one of their documents is searched more closely."""

    def __init__(
        self,
        erasure: Erasure,
        phrases: Mapping[str, str],
        words: Mapping[str, str],
        subjects: set[str],
    ) -> None:
        self._erasure = erasure
        self.phrases = {old: new for old, new in phrases.items() if is_telling(old)}
        words = {old: new for old, new in words.items() if "@" in old or len(old) >= 8}
        self.near = Scrubber(self.phrases, words)
        self._far = Scrubber(
            {old: new for old, new in self.phrases.items() if is_unmistakable(old)},
            {old: new for old, new in words.items() if "@" in old},
        )
        is_word = re.compile(_WORD).fullmatch
        self._subjects = {subject for subject in subjects if is_word(subject)}
        self._others = Scrubber(dict.fromkeys(subjects - self._subjects, ""))

    def is_near(self, text: str) -> bool:
        return not self._subjects.isdisjoint(re.findall(_WORD, text)) or self._others.holds(text)

    def scrubber_for(self, *texts: str | None) -> Scrubber:
        return self.near if any(map(self.is_near, filter(None, texts))) else self._far

    def in_json(self, body: str, scrub: Scrubber | None = None) -> str:
        scrub = scrub or self.scrubber_for(body)

        def walk(value: Any, key: str, is_free: bool) -> Any:
            if isinstance(value, list):
                return [walk(item, key, is_free) for item in value]
            if not isinstance(value, dict):
                return scrub(value) if is_free and isinstance(value, str) else value
            if key == "dimensions" and scrub is self.near:
                return self.in_dimensions(value)
            return {k: walk(item, k, is_free or k in _FREE_TEXT) for k, item in value.items()}

        new = walk(old := msgspec.json.decode(body), "", False)
        return body if new == old else msgspec.json.encode(new).decode()

    def in_dimensions(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {
            field: (isinstance(value, str) and self._erasure.stand_in_for(field, value)) or value
            for field, value in named.items()
        }
