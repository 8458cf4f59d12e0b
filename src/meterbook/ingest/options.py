"""How to read a file, and what the catalog will look for in it."""

import codecs
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, get_args

from msgspec import Struct

from meterbook.catalog.model import Meter
from meterbook.core.errors import Refused, quoted
from meterbook.core.formula import field_path
from meterbook.core.instants import zone_named

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal[".", ","]

# Told what is being done, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


def no_progress(task: str, done: int, total: int) -> None:
    pass


class FileOptions(Struct, frozen=True, kw_only=True):
    map: Mapping[str, str] = {}  # field: the column that holds it
    set: Mapping[str, str] = {}  # field: its value in every row
    id: Sequence[str] = ()
    id_from_content: bool = False
    null: Sequence[str] = ()
    timezone: str | None = None
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    encoding: str | None = None
    sheet: str | None = None
    default: Mapping[str, str] = {}  # field: its value in a row where it is blank
    skip_without: Sequence[str] = ()  # a row with a value in none of these columns is no usage
    keep_last: bool = False  # of a file's rows with one id, only the last is read
    header: Sequence[str] = ()  # the columns of a table that has no header row
    rows: str | None = None  # the path to nested rows, such as data.results

    def __post_init__(self) -> None:
        if both := self.map.keys() & self.set.keys():
            raise Refused(f"{both.pop()} is both mapped and set; choose one")
        # With --keep-last, the content stands in only for an id that is blank.
        by_content = self.id_from_content and not self.keep_last
        if bool(self.id) + by_content + ("id" in self.map) > 1:
            raise Refused("choose one of --id, --id-from-content and --map id=COLUMN")
        if fixed := self.set.keys() & {"id", "request_id", "data"}:
            raise Refused(f"--set cannot give every event the same {fixed.pop()}")
        if fixed := self.default.keys() & {"id", "request_id", "data"}:
            raise Refused(f"--default cannot give several events the same {fixed.pop()}")
        if self.keep_last and self.id_from_content and not (self.id or "id" in self.map):
            raise Refused("--keep-last needs ids that repeat; name their column with --id")
        if self.header and not all(self.header):
            raise Refused("--header needs a name for every column")
        for name, kind in (("date_order", DateOrder), ("decimal", DecimalMark)):
            if getattr(self, name) not in (None, *get_args(kind)):
                allowed = " or ".join(map(repr, get_args(kind)))
                raise Refused(f"--{name.replace('_', '-')} must be {allowed}")
        try:
            zone_named(self.timezone or "UTC")
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except ValueError as error:
            raise Refused(f"--timezone: {error}") from None
        except LookupError:
            raise Refused(f"--encoding: {quoted(self.encoding)} is not a text encoding") from None

    @property
    def chooses_ids(self) -> bool:
        """Whether these options say where the ids come from."""
        return bool(self.id or self.id_from_content or "id" in self.map)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that these options name."""
        parts = (part for column in self.map.values() for part in column.split("+"))
        return (*self.map.values(), *parts, *self.id, *self.skip_without)


class Wanted(Struct, frozen=True):
    """The fields of `data` that meters read, by the header that each would have in a table."""

    numbers: frozenset[str] = frozenset()
    texts: frozenset[str] = frozenset()
    everything_is_text: bool = False

    @classmethod
    def by(cls, meters: Collection[Meter]) -> "Wanted":
        def headers(names: Sequence[str]) -> frozenset[str]:
            return frozenset(".".join(field_path(name)) for name in names)

        numbers = headers([name for meter in meters for name in meter.number_fields])
        return cls(numbers, headers([name for meter in meters for name in meter.fields]) - numbers)

    @property
    def fields(self) -> frozenset[str]:
        return self.numbers | self.texts
