"""What an event loses on arrival: the fields that the catalog drops, and what has been erased."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection

from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog, FieldRule, Meter
from meterbook.catalog.named_values import NamedValues
from meterbook.core import codec
from meterbook.core.field_sets import DroppedFields, FieldSet
from meterbook.events import erasures
from meterbook.events.erasures import Erasure, as_text
from meterbook.events.event import with_column
from meterbook.events.metered_fields import MeteredFields
from meterbook.events.store import chain

_UNMETERED = MeteredFields(())


class Trimming:
    def __init__(
        self,
        catalogs: Sequence[Catalog],
        rules: Mapping[str, FieldRule],
        erased: Mapping[str, Erasure],
    ) -> None:
        """`catalogs` are all the versions, since a closed period keeps the meters that it had."""
        self.rules, self.erased, self._latest = rules, erased, catalogs[-1:]
        self.meters = defaultdict[str, list[Meter]](list)  # by type
        for meter in (meter for catalog in catalogs for meter in catalog.meters.values()):
            if meter not in self.meters[meter.event]:
                self.meters[meter.event].append(meter)
        self._metered = {kind: MeteredFields(its) for kind, its in self.meters.items()}
        self._kept = {
            kind: MeteredFields(self.meters.get(kind, ()), rule.keep)
            for kind, rule in rules.items()
            if rule.keep is not None
        }
        self._dropped = {kind: DroppedFields(its.drop) for kind, its in rules.items()}
        self._erased_from = {
            name: FieldSet(its.stand_ins, any_spelling=True) for name, its in erased.items()
        }
        self._names, self._types = (pa.array([*its], pa.string()) for its in (erased, rules))

    def events(self, events: pa.Table) -> pa.Table:
        """The very same table, if none of them loses anything."""
        concerned = pc.or_(
            pc.is_in(events["customer"], self._names), pc.is_in(events["type"], self._types)
        )
        concerned = pc.and_(concerned, pc.is_valid(events["data"])).combine_chunks()
        chosen = events.select(["customer", "type", "data"]).filter(concerned).to_pydict()
        if (trimmed := [*map(self.data, *chosen.values())]) == chosen["data"]:
            return events
        whole, new = events["data"].combine_chunks(), pa.array(trimmed, pa.string())
        column = pc.replace_with_mask(whole, concerned, new)
        return with_column(events, "data", column).cast(events.schema)

    def data(self, customer: str, kind: str, text: str) -> str:
        if not (kind in self.rules or customer in self.erased):
            return text
        data = whole = codec.decode_exact(text)
        if customer in self.erased and self.is_erased(customer, whole):
            data = self._with_stand_ins(customer, kind, data, text)
        if kind in self._kept:
            data = self._kept[kind].only(data, text)
        elif kind in self.rules:
            data = self._dropped[kind].without(data)
        return text if data == whole else codec.encode_sorted(data).decode()

    def is_erased(self, customer: str, data: Mapping[str, Any]) -> bool:
        erasure = self.erased[customer]
        return erasure.is_whole or any(
            erasure.stand_in_for(field, as_text(item))
            for field, value in self._erased_from[customer].values(data)
            for item in ([value, *value] if isinstance(value, list) else [value])
        )

    def stand_in_for(self, customer: str, field: str, value: str, is_tracked: bool) -> str | None:
        stand_in = self.erased[customer].stand_in_for(field, value)
        # A price that has come to name it since must still find it.
        return None if stand_in and not is_tracked and self._named.why(field, value) else stand_in

    def _with_stand_ins(
        self, customer: str, kind: str, data: dict[str, Any], text: str
    ) -> dict[str, Any]:
        metered = self._metered.get(kind, _UNMETERED)

        def replaced(field: str, value: Any) -> Any:
            if not (said := as_text(value)):
                return value
            return self.stand_in_for(customer, field, said, field in metered.tracked) or value

        return metered.read.replaced(metered.only(data, text), replaced)

    @cached_property
    def _named(self) -> NamedValues:
        return NamedValues(self._latest)


def trimming_of(tx: Connection, head: chain.Head | None = None) -> Trimming | None:
    """None on books that store all that arrives. Each connection remembers the latest."""
    if not (seq := (head or chain.head_of(tx)).trimming):
        return None
    if tx.info.get("trimming", (0,))[0] != seq:
        catalogs, erased = catalog_store.every_version(tx), erasures.load(tx)
        rules = catalogs[-1].events if catalogs else {}
        tx.info["trimming"] = seq, Trimming(catalogs, rules, erasures.merged(erased, "names"))
    known: Trimming = tx.info["trimming"][1]
    return known
