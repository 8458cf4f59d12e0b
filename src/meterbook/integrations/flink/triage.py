"""Sorts the job's messages by what the books must do with each."""

from collections.abc import Collection
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.external_ids import Directory
from meterbook.events.deduplication import keys
from meterbook.events.deduplication.archived_keys import with_keys_alone
from meterbook.events.deduplication.attribution import VENDOR
from meterbook.events.event import with_column
from meterbook.events.store import key_index
from meterbook.events.trimming import Trimming

_IDENTITY = ["customer", "type", "occurred_at", "id", "request_id", VENDOR]


class Rules(Struct, frozen=True):
    streamed: Collection[str]
    # The customers who have events in the books that the job may not know of.
    unannounced: Collection[str]
    # False while restored books lack some events, of which the job may still know.
    trusts_duplicates: bool
    ends_reservations: bool
    trimming: Trimming | None


class Triaged(Struct, frozen=True):
    taken: pa.Array  # for each message: whether it is a new event, that stays in the archive
    duplicates: pa.Table
    renamed: pa.Table  # new under an external id, so it goes round again under the customer's own
    unstreamed: pa.Table  # new, and of a type that the books store themselves
    doubtful: pa.Table
    unread: pa.Table

    def without_bulk(self) -> "Triaged":
        return replace(self, taken=None, duplicates=None)


def triage(tx: Connection, messages: pa.Table, rules: Rules) -> Triaged:
    accepted, duplicate, doubtful, unread = (
        pc.equal(messages["outcome"], outcome).combine_chunks()
        for outcome in ("accepted", "duplicate", "doubtful", "unread")
    )
    streamed = _among(messages["type"], rules.streamed)
    owner = _owners(tx, messages)
    is_own = pc.equal(owner, messages["customer"]).fill_null(False).combine_chunks()
    suspects = _all(streamed, _among(messages["customer"], rules.unannounced))
    # An announcement does not say that an id came by Orb's call, and so holds for all types.
    suspects = pc.or_(suspects, _among(messages["vendor"], ["orb"]))
    # The keys that a repeat claimed belong to no stored event, so they are never announced.
    suspects = pc.or_(suspects, _all(streamed, accepted))
    unknown = pc.invert(_indexed(tx, messages, _all(suspects, pc.or_(accepted, duplicate))))
    new = _all(accepted, pc.is_valid(owner), unknown)
    # A repeat under an external id may be of an event that the books had to reject.
    repeated = _all(duplicate, is_own, unknown, streamed, pa.scalar(rules.trusts_duplicates))
    unsure = pc.or_(doubtful, pc.or_(pc.and_not(accepted, new), pc.and_not(duplicate, repeated)))
    return Triaged(
        _all(new, streamed, is_own),
        messages.filter(repeated),
        with_column(messages, "customer", owner).filter(_all(new, streamed, pc.invert(is_own))),
        messages.filter(pc.and_not(new, streamed)),
        messages.filter(unsure),
        messages.filter(unread),
    )


def _all(*tests: pa.Array) -> pa.Array:
    return reduce(pc.and_, tests)


def _among(column: pa.ChunkedArray, values: Collection[str]) -> pa.Array:
    return pc.is_in(column, pa.array([*values], pa.string())).combine_chunks()


def _owners(tx: Connection, messages: pa.Table) -> pa.Array:
    """Each event's customer; null where it takes more than a look-up of the name to say."""
    names = messages["customer"].combine_chunks()
    if not (directory := Directory(tx, pc.unique(names).drop_null().to_pylist())):
        return names
    given = pc.binary_join_element_wise(names, messages["vendor"].fill_null(""), "\0")
    given = given.combine_chunks().dictionary_encode()

    def owner_of(name: str, vendor: str) -> str | None:
        owner, *others = directory.owners(name, vendor or None)
        return None if others or {*directory.earlier_owners(name, owner)} - {name} else owner

    owners = [owner_of(*pair.split("\0")) for pair in given.dictionary.to_pylist()]
    found = pa.array(owners, pa.string()).take(given.indices)
    return pc.if_else(messages["attributed"].combine_chunks(), names, found)


def _indexed(tx: Connection, messages: pa.Table, suspects: pa.Array) -> pa.Array:
    """Whether the books have one of a suspect's keys."""
    if not pc.any(suspects).as_py() or key_index.is_empty(tx):
        return pa.repeat(False, len(messages))
    events = with_keys_alone(messages.select(_IDENTITY).filter(suspects))
    return pc.replace_with_mask(suspects, suspects, keys.are_claimed(tx, events).combine_chunks())
