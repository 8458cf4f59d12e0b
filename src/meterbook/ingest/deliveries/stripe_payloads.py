"""Finds the customer in a Stripe meter event, whose meter may keep them under any key."""

from collections.abc import Mapping

from meterbook.core import codec
from meterbook.core.errors import quoted
from meterbook.ingest.faults import BadRow
from meterbook.ingest.shapes import Record, as_object

_USUAL_KEY = "stripe_customer_id"
_ID_PREFIX = "cus_"  # a meter maps events only by Stripe's own id


def with_customer(record: Record | BadRow, named: Mapping[str, str]) -> Record | BadRow:
    """`named` has the catalog's key for some event names. The record's data is the payload."""
    if isinstance(record, BadRow):
        return record
    payload = dict(as_object(record["data"]))
    key = named.get(str(record["type"]).strip(), _USUAL_KEY if _USUAL_KEY in payload else None)
    if key is not None:
        keys = [key] if key in payload else []
    else:
        keys = [name for name, value in payload.items() if str(value).startswith(_ID_PREFIX)]
    if len({str(payload[name]) for name in keys}) == 1:
        customer = payload[keys[0]]
        payload.pop(_USUAL_KEY, None)  # another key stays, since a meter may read it
        return record | {"customer": customer, "data": payload}
    if keys:
        problem = f"customer: could be in {' or '.join(map(quoted, keys[:5]))}"
    else:
        problem = f"customer: is blank, since the payload has no {key or _USUAL_KEY}"
    remedy = "name this event's key under [compat.stripe.customer_keys] in the catalog"
    return BadRow(f"{problem}; {remedy}", content=codec.encode(record))
