"""The names that a provider's models go by. The package itself says which model each one is."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

from genai_prices import types
from genai_prices.data_snapshot import find_provider_by_id
from genai_prices.types import ModelInfo, Provider

_PROVIDER_SPELLINGS = (
    *("amazon-bedrock", "aws-bedrock", "bedrock"),
    *("gemini", "google-gla", "google-vertex", "vertex", "vertex_ai"),
    *("mistralai", "moonshot", "together-ai", "together_ai", "xai"),
)
# What each provider's API puts after a model's name, and before its date.
_ENDINGS = {"aws": ("-v1", "-v1:0", "-v2:0", ":0"), "google": ("-latest", "-001", "-002")}
_BEFORE_A_DATE = {"aws": "", "google": "-@"}
_AWS_REGIONS = ("", "us.", "eu.", "apac.")
_FIRST_YEAR = 2024
_DATE = re.compile(r"[-@]20[2-9][0-9].*")


def provider_spellings(providers: list[Provider]) -> dict[str, list[str]]:
    """By a provider's id, its other common spellings that the package accepts."""
    found = dict[str, list[str]]()
    for spelling in _PROVIDER_SPELLINGS:
        if (provider := find_provider_by_id(providers, spelling)) and provider.id != spelling:
            found.setdefault(provider.id, []).append(spelling)
    return found


def models_of(provider: Provider, providers: Sequence[Provider]) -> list[ModelInfo]:
    """Its own, and those of the providers that it falls back to."""
    others = (other for other in providers if other.id in (provider.fallback_model_providers or ()))
    return [model for source in (provider, *others) for model in source.models]


class ModelNames:
    def __init__(self, provider: Provider, providers: list[Provider]) -> None:
        self._provider = provider.id
        self.find = cache(partial(provider.find_model, all_providers=providers))
        # A stem is the fixed text of a clause that matches more than one name.
        self._whole, self._stems = set[str](), set[str]()
        for model in models_of(provider, providers):
            self._whole.add(model.id.lower())
            for clause in _clauses(model.match):
                if isinstance(clause, types.ClauseEquals):
                    self._whole.add(clause.equals.lower())
                else:
                    self._stems |= {model.id.lower(), _stem(clause)} - {""}
        self._variants = {*re.findall(r"(?m)-20[0-9-]{6,8}(:[a-z]+)$", "\n".join(self._whole))}
        # A reseller may list a release, such as "-preview-09-2025", that its maker has a stem for.
        ids = (model.id.lower().rpartition("/")[2] for each in providers for model in each.models)
        stems = tuple(self._stems)
        self._resold = {name for name in ids if name.startswith(stems) and name[-2:].isdigit()}

    def listed(self, year: int) -> dict[str, ModelInfo]:
        """Whole names, and prefixes with a star for names that are dated up to the next year."""
        found = {name: model for name in self._candidates() if (model := self.find(name))}
        years = range(_FIRST_YEAR, year + 2)
        for mark in _BEFORE_A_DATE.get(self._provider, "-"):
            days = ("0315", "1115", "-03-15", "-11-15")
            dates = {f"{mark}{number}{day}" for number in years for day in days}
            # A clause that names a date may take it for another model.
            dates |= {date for stem in self._stems for date in _DATE.findall(stem) if date[5:]}
            starts = [f"{mark}20", *(f"{mark}{n}{then}" for then in ("", *"-01") for n in years)]
            for stem in {_DATE.sub("", stem).rstrip("-@.") for stem in self._stems}:
                found |= self._prefixes(stem, starts, dates)
        return found

    def _candidates(self) -> set[str]:
        stems = {stem.strip("-@./") for stem in self._stems}
        endings = _ENDINGS.get(self._provider, ("-latest",))
        names = {stem + end for stem in stems if not re.search(r":[0-9]$", stem) for end in endings}
        names |= self._whole | self._resold | stems
        if self._provider == "aws":
            ids = (name.removeprefix("regional.") for name in self._whole)
            plain = [name for name in ids if re.match(r"(?!global)[a-z]{3,}\.[a-z]", name)]
            names = {name for name in names if not name.startswith("regional.")} | self._whole
            names |= {region + name for name in plain for region in _AWS_REGIONS}
        # The package also takes a date without its dashes.
        return names | {re.sub(r"(-20\d\d)-(\d\d)-(\d\d)", r"\1\2\3", name) for name in names}

    def _prefixes(
        self, stem: str, starts: Iterable[str], dates: Iterable[str]
    ) -> dict[str, ModelInfo]:
        """The shortest ones under which every date that is tried gives the same model."""
        found = dict[str, ModelInfo]()
        for start in starts:
            if not any((stem + start).startswith(prefix[:-1]) for prefix in found):
                names = sorted(stem + date for date in dates if date.startswith(start))
                if (model := self.find(names[0])) and self._are_all(model, names):
                    found[f"{stem}{start}*"] = model
        return found

    def _are_all(self, model: ModelInfo, names: Sequence[str]) -> bool:
        # A prefix also takes what follows the date, and ":free" or "-tts" may change the price.
        tried = [*names, *(names[0] + variant for variant in self._variants)]
        return all(self.find(name) is model for name in tried) and (
            self.find(f"{names[0]}-tts") in (model, None)
        )


def _clauses(clause: object) -> Iterator[object]:
    if isinstance(clause, types.ClauseOr | types.ClauseAnd):
        for part in clause.or_ if isinstance(clause, types.ClauseOr) else clause.and_:
            yield from _clauses(part)
    else:
        yield clause


def _stem(clause: object) -> str:
    match clause:
        case types.ClauseStartsWith(text) | types.ClauseContains(text) | types.ClauseEndsWith(text):
            return text.lower()
        case types.ClauseRegex(regex) if literal := re.match(r"\^((?:[\w/:@-]|\\\W)+)", regex):
            return literal[1].replace("\\", "").lower()
    return ""
