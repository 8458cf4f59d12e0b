"""Carries erasures over to exported events that the books have since deleted."""

from sqlalchemy import Connection

from meterbook.catalog import catalog_store
from meterbook.catalog.named_values import NamedValues
from meterbook.events import erasures
from meterbook.events.trimming import Trimming


class ErasingOfDeleted(Trimming):
    def __init__(self, tx: Connection) -> None:
        catalogs = catalog_store.every_version(tx)
        self._needed = NamedValues(catalogs)
        super().__init__(catalogs, {}, erasures.merged(erasures.load(tx), "names"))

    def stand_in_for(self, customer: str, field: str, value: str, is_tracked: bool) -> str | None:
        erasure = self.erased[customer]
        # The erasure of a whole customer lists only the values that were still in the books.
        if erasure.is_whole and not self._needed.why(field, value):
            return erasure.stand_in(value)
        return super().stand_in_for(customer, field, value, is_tracked)
