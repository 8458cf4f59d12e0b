"""Probable slips in an import: an unknown name close to a known one, or a forgotten zone."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from sqlalchemy import Connection

from meterbook.accounts import account_store, external_ids
from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog
from meterbook.core import codec
from meterbook.core.errors import nearest, quoted
from meterbook.core.formula import field_path
from meterbook.events.store.chain import Log
from meterbook.ingest.files.columns import folded
from meterbook.ingest.files.spool import SpooledFile

_MOST = 10
_MOST_SEARCHES = 50  # each goes through every known name


def slips(log: Log, import_files: Sequence[SpooledFile]) -> list[str]:
    with log.database.read() as tx:
        catalog, known = catalog_store.current_catalog(tx), account_store.revisions(tx).keys()
        customers = {
            name for file in import_files for name in file.customers
        } - external_ids.listed(tx)
        zones = [slip for file in import_files for slip in _zones(tx, file, customers)]
    samples = {kind: data for file in import_files for kind, data in file.samples.items()}
    found = (
        _types(catalog, samples),
        _fields(catalog, samples),
        _customers(sorted(customers - known), known, bool(catalog.default_subscription)),
        zones,
    )
    return [slip for some in found for slip in islice(some, _MOST)]


def _zones(tx: Connection, file: SpooledFile, customers: set[str]) -> Iterator[str]:
    """A customer who was given no zone has periods that do not end with the file's months."""
    if file.timezone in (None, "UTC"):
        return
    names = sorted(file.customers & customers)[:_MOST_SEARCHES]
    accounts = account_store.load_accounts(tx, names)
    for name in names:
        if name not in accounts or accounts[name].customer.timezone == "UTC":
            yield (
                f"the times are read in {file.timezone}, but the periods of {quoted(name)} are in"
                " UTC; to change that, give the customer a timezone in the catalog"
            )
            return


def _types(catalog: Catalog, types: Collection[str]) -> Iterator[str]:
    metered = {meter.event for meter in catalog.meters.values()}
    for kind in sorted(set(types) - metered)[:_MOST_SEARCHES]:
        if meant := nearest(folded(kind), metered) or nearest(kind, metered):
            yield f"no meter reads the type {quoted(kind)}; did you mean {meant!r}?"


def _fields(catalog: Catalog, samples: dict[str, list[str]]) -> Iterator[str]:
    for kind, data in samples.items():
        read = [
            name
            for meter in catalog.meters.values()
            if meter.event == kind
            for name in meter.fields
        ]
        present = {key for text in data for key in codec.decode_exact(text)} if read else set()
        unread = present - {field_path(name)[0] for name in read} - set(read)
        for name in dict.fromkeys(read):
            path = field_path(name)
            if present.isdisjoint([path[0], ".".join(path)]) and (had := nearest(name, unread)):
                yield f"no meter reads the field {quoted(had)}; did you mean {name!r}?"


def _customers(unknown: Sequence[str], known: Collection[str], served: bool) -> Iterator[str]:
    spellings = {folded(name): name for name in [*unknown, *known]}
    for place, name in enumerate(unknown):
        meant: str | None = spellings[folded(name)]
        # Under a default subscription new names are normal, and often look alike.
        if meant == name and not served and place < _MOST_SEARCHES:
            meant = nearest(name, known)
        if meant and meant != name:
            yield f"the customer {quoted(name)} is unknown; did you mean {meant!r}?"
