"""What an erasure does to events: it finds the values to replace as it goes through them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from meterbook.catalog.model import Catalog
from meterbook.catalog.named_values import NamedValues
from meterbook.core import codec
from meterbook.core.field_sets import leaves
from meterbook.erasure.texts import Scrubber, is_telling, is_unmistakable
from meterbook.events.erasures import ERASED, Erasure, as_text
from meterbook.events.event import with_column
from meterbook.events.trimmed_rejects import RawRow
from meterbook.events.trimming import Trimming


class Where(Struct, frozen=True):
    field: str
    value: str


class Erasing(Trimming):
    def __init__(
        self,
        catalogs: Sequence[Catalog],
        erasure: Erasure,
        where: Where | None,
        named: NamedValues,
    ) -> None:
        self.erasure, self.where, self._needed = erasure, where, named
        self.replaced: dict[str, str] = {}  # each value, with its stand-in
        self.needed: dict[str, str] = {}  # the fields in which values stay, each with why
        self.changed = 0  # events of the log
        self.still_in = Counter[str]()  # how many of them have the value in each other field
        self._text = Scrubber({where.value: ""} if where and is_telling(where.value) else {})
        self._stand_in = lru_cache(maxsize=100_000)(erasure.stand_in)
        meters = [meter for catalog in catalogs for meter in catalog.meters.values()]
        self._quantities = {field for meter in meters for field in meter.number_fields}
        if where:
            # An email address is the same person, in whichever field a meter reads it.
            read = {field for meter in meters for field in meter.fields if "@" in where.value}
            for field in {where.field, *read}:
                if not named.why(field, where.value):
                    self._add(field, where.value)
        super().__init__(catalogs, {}, dict.fromkeys(erasure.names, erasure))

    def _add(self, field: str, value: str) -> str:
        if (stand_in := self._stand_in(value)) != value:
            self.replaced[value] = stand_in
            self.erasure.stand_ins.setdefault(field, set()).add(stand_in)
        return stand_in

    def stand_in_for(self, customer: str, field: str, value: str, is_tracked: bool) -> str | None:
        if self.where:
            return self.erasure.stand_in_for(field, value)
        if why := self._needed.why(field, value):
            if field not in self._quantities:  # that those stay needs no saying
                self.needed.setdefault(field, why)
            return None
        return self._add(field, value)

    def messages(self, messages: pa.Table) -> pa.Table:
        """The archive's. One that the job could not read is there as it came."""
        new = self.events(messages)
        if not (values := messages["value"].drop_null().to_pylist()):
            return new
        gone = pa.array([value for value in values if self.takes_row(value)], pa.binary())
        if not len(gone):
            return new
        is_gone = pc.is_in(messages["value"], gone)
        new = with_column(new, "value", pc.if_else(is_gone, ERASED.encode(), new["value"]))
        new = with_column(new, "headers", pc.if_else(is_gone, "[]", new["headers"]))
        return new.cast(messages.schema)

    def takes_row(self, content: bytes) -> bool:
        """Unlike a later arrival, it has the value itself, so it can find that inside a text."""
        if (row := RawRow(content)).is_erased(self.erased):
            return True
        is_anothers = row.customers and row.customers.isdisjoint(self.erased)
        if not self.where or is_anothers:
            return False
        is_theirs = is_unmistakable(self.where.value) or not row.values.isdisjoint(self.erased)
        return is_theirs and any(self._text.holds(text) for text in (row.text, *row.values))

    def observe(self, old: pa.Table, new: pa.Table) -> None:
        self.changed += pc.sum(pc.not_equal(old["data"], new["data"])).as_py() or 0
        theirs = new.filter(pc.is_in(new["customer"], pa.array(self.erasure.names)))
        if not (self.where and is_telling(self.where.value)):
            return
        hint = max(re.split(r"\W", self.where.value), key=len)  # JSON may escape the rest
        for column in ("id", "request_id", "data"):
            near = pc.match_substring(theirs[column], hint, ignore_case=True)
            for text in theirs[column].filter(near).to_pylist():
                fields: Mapping[str, Any] = (
                    codec.decode_exact(text) if column == "data" else {column: text}
                )
                self.still_in.update(
                    {
                        ".".join(path)
                        for path, its in leaves(fields)
                        if self._text.holds(as_text(its))
                    }
                )
