"""Whose event it is: from the name that it gives, perhaps an external id, to a customer's own."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection

from meterbook.accounts.external_ids import Directory
from meterbook.core.errors import quoted
from meterbook.events.deduplication import keys
from meterbook.events.deduplication.deduplicator import Carried
from meterbook.events.deduplication.versions import Versions
from meterbook.events.event import with_column

VENDOR = "vendor"  # a batch may have this column: the biller whose call each event came by


class Attributed(Struct, frozen=True):
    batch: pa.Table
    ambiguous: Mapping[int, str] = {}  # by place in the batch, each with the reason
    called: Mapping[str, set[str]] = {}  # for each customer, the other names that the batch gave

    def by_any_name(self, carried: Carried | None) -> Carried | None:
        """A file knows its rows by the names that it gave them."""
        if not (carried and self.called):
            return carried
        return lambda customer, *row: any(
            carried(name, *row) for name in (customer, *self.called.get(customer, ()))
        )


def attribute(logs: Sequence[Connection], batch: pa.Table, correction: bool = False) -> Attributed:
    if not (directory := Directory(logs[-1], pc.unique(batch["customer"]).to_pylist())):
        return Attributed(batch)
    given = batch["customer"].to_pylist()
    vendors = batch[VENDOR].to_pylist() if VENDOR in batch.column_names else [None] * len(given)
    pairs = list(zip(given, vendors, strict=True))
    owners = {pair: directory.owners(*pair) for pair in set(pairs)}
    chosen = {pair: its[0] if len(its) == 1 else pair[0] for pair, its in owners.items()}
    others = {
        pair: directory.earlier_owners(pair[0], chosen_one) for pair, chosen_one in chosen.items()
    }
    names = [chosen[pair] for pair in pairs]
    # A repeat must stay a repeat, although its name has been linked, or unlinked, since.
    places = {
        at: list(dict.fromkeys([names[at], *owners[pair], *others[pair]]))
        for at, pair in enumerate(pairs)
        if others[pair] or len(owners[pair]) > 1
    }
    # Once it is void under its old name, a correction or the customer's own id brings it back.
    reviving = {at for at in places if correction or not directory.is_linked(given[at])}
    stored = _stored_under(logs, batch, places, reviving)
    ambiguous, called = {}, defaultdict(set)
    for at in places:
        names[at] = stored.get(at, names[at])
        if at not in stored and len(could_be := owners[pairs[at]]) > 1:
            ambiguous[at] = (
                f"the customer {quoted(given[at])} could be {' or '.join(could_be)};"
                " use the customer's own id, or take that external id from one of them"
            )
        elif names[at] != given[at]:
            called[names[at]].add(given[at])
    return Attributed(
        with_column(batch, "customer", pa.array(names, pa.string())), ambiguous, called
    )


def _stored_under(
    logs: Sequence[Connection],
    batch: pa.Table,
    places: Mapping[int, Sequence[str]],
    reviving: Collection[int],
) -> dict[int, str]:
    """For each event that the log has under one of its names, the first such name."""
    found: dict[int, str] = {}
    for turn in range(max(map(len, places.values()), default=0)):
        trying = {
            at: its[turn] for at, its in places.items() if turn < len(its) and at not in found
        }
        origins = keys.claimed_under(logs, batch, trying)
        if doubtful := {at: seq for at, seq in origins.items() if turn and at in reviving}:
            (versions := Versions(logs)).load(doubtful.values(), {trying[at] for at in doubtful})
            void = {at for at, seq in doubtful.items() if versions.get(seq, trying[at]).voided}
            origins = {at: seq for at, seq in origins.items() if at not in void}
        found |= {at: trying[at] for at in origins}
    return found
