"""From the names that a vendor's events give customers to the books' own."""

import pyarrow as pa
from sqlalchemy import Connection

from meterbook.catalog import external_ids
from meterbook.event import with_column
from meterbook.log import keys


def to_own_ids(tx: Connection, events: pa.Table, vendor: str) -> pa.Table:
    names = events["customer"].to_pylist()
    own = external_ids.customers_called(tx, vendor, set(names))
    renamed = [own.get(name, name) for name in names]
    # A retry must stay a repeat, although its name has been linked, or unlinked, since.
    earlier = [*((name, name) for name in own), *external_ids.once_called(tx, vendor, set(names))]
    while earlier:
        then = dict(earlier)
        for at in keys.already_claimed(tx, events, [then.get(name) for name in names]):
            renamed[at] = then[names[at]]
        earlier = [pair for pair in earlier if then[pair[0]] != pair[1]]
    return with_column(events, "customer", pa.array(renamed, pa.string()))
