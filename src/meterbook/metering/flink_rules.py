"""What a catalog may give to Flink."""

import re
from collections.abc import Iterator

from sqlalchemy import Connection, select, union

from meterbook.catalog.model import Catalog
from meterbook.catalog.section import key_path
from meterbook.errors import did_you_mean, quoted
from meterbook.formula import field_path
from meterbook.log import chain
from meterbook.metering import sql
from meterbook.metering.flink_sql import Flink
from meterbook.storage.schema import archived, shared_keys, streams


def problems(tx: Connection, catalog: Catalog) -> Iterator[str]:
    types, before = set(catalog.flink.types), set(chain.head_of(tx).flink.types)
    moving = ((streams, types - before), (archived, before - types), (shared_keys, before - types))
    used = (select(table.c.type).where(table.c.type.in_(kinds)) for table, kinds in moving)
    for kind in tx.scalars(union(*used)):
        holder = "Flink" if kind in before else "the database"
        yield (
            f"flink.types: {holder} has events of the type {quoted(kind)}, so it cannot change"
            " hands: a repeat across the two would be billed twice. Use a new type"
        )
    metered = {meter.event for meter in catalog.meters.values()}
    for kind in sorted(types - metered - before):
        yield f"flink.types: no meter reads the type {quoted(kind)}{did_you_mean(kind, metered)}"
    for name, meter in catalog.meters.items():
        if meter.event not in types:
            continue
        path = key_path("meters", name)
        for field in meter.fields:
            if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_ -]*", it) for it in field_path(field)):
                yield (
                    f"{path}: Flink cannot read the field {quoted(field)}. Each key must begin with"
                    " a letter, and hold only ASCII letters, digits, spaces, _ and -"
                )
        if sql.MeterSql(meter, sql.Fields([meter]), Flink()).plain_value() is None:
            yield f"{path}.formula: Flink has too few digits to compute it exactly; shorten it"
