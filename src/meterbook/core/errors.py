"""Every error that Meterbook raises on purpose."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches


class Fields:
    """Fields of a request that an error speaks of: `Fields("force", reason="TEXT")`.

    A value in capitals is a placeholder, and any other is the value to give.
    """

    def __init__(self, *names: str, **values: str) -> None:
        self.values = dict.fromkeys(names, "") | values

    def __str__(self) -> str:
        """As options of a command: --force --reason TEXT."""
        options = (f"--{name.replace('_', '-')} {value}" for name, value in self.values.items())
        return " ".join(option.rstrip() for option in options)


class MeterbookError(Exception):
    """The root of the tree. Its message is fit to show to a person.

    The message may come in parts, some of them `Fields`, which each front end words in its own way:
    `Refused("the currency is unclear; give it with ", Fields("currency"))`.
    """

    def worded(self, word: Callable[[Fields], str]) -> str:
        return "".join(word(part) if isinstance(part, Fields) else str(part) for part in self.args)

    def __str__(self) -> str:
        return self.worded(str)


class Refused(MeterbookError):
    """The request was not carried out, and nothing changed."""


class NotFound(Refused):
    """The books hold nothing of that name."""


class InvalidFile(Refused):
    """A file cannot be read, or can be read in more than one way."""


class TooLarge(Refused):
    """A request is past a stated limit."""


class Unauthorized(Refused):
    """The key is missing, unknown or revoked."""


class InvalidTerms(Refused):
    """A catalog, customer or subscription has mistakes. `problems` lists them all."""

    def __init__(self, problems: Sequence[str]) -> None:
        self.problems = tuple(problems)
        count = "1 mistake" if len(problems) == 1 else f"{len(problems)} mistakes"
        super().__init__("\n  ".join([f"the terms have {count}:", *problems]))

    def __reduce__(self) -> tuple[object, ...]:
        """A helper process pickles it, and by default the message would be taken as the list."""
        return InvalidTerms, (self.problems,)


class RetroactiveEdit(Refused):
    """An edit would change the charge for time that has already passed."""


class Unavailable(MeterbookError):
    """The database cannot be reached or written. What it acknowledged is safe; try again."""


class Locked(Unavailable):
    """Another writer has held the write lock for too long."""


class Moved(Unavailable):
    """The books are moving to another database, or have moved. Producers keep their events."""


class NoRoom(Unavailable):
    """A piece of work needs more memory or temporary space than there is."""


class Damaged(MeterbookError):
    """Stored data is not what was written."""


class DamagedRecord(Damaged):
    """One record is not what was written, and the rest of the books may be sound."""


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is probably a slip for."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.7)
    return by_folded[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    match = nearest(name, known)
    return f"; did you mean {match!r}?" if match else ""


def quoted(value: object) -> str:
    """A user's value, short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def check_options(given: Iterable[str], known: Iterable[str]) -> None:
    """Of a function that takes any keyword, where one that is misspelt would be ignored."""
    for name in sorted({*given}.difference(known)):
        raise Refused(f"there is no option {quoted(name)}{did_you_mean(name, known)}")
