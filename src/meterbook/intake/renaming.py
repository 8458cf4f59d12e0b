"""From the names that a vendor's events give customers to the books' own."""

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection

from meterbook.catalog import external_ids
from meterbook.log import keys


def to_own_ids(tx: Connection, events: pa.Table, vendor: str) -> pa.Table:
    own = external_ids.customers_called(tx, vendor, pc.unique(events["customer"]).to_pylist())
    if not own:
        return events
    # An event that was first stored before its id was linked must stay a repeat of that one.
    stored = keys.already_claimed(tx, events)
    names = events["customer"].to_pylist()
    renamed = [name if at in stored else own.get(name, name) for at, name in enumerate(names)]
    return events.set_column(0, "customer", pa.array(renamed, pa.string()))
