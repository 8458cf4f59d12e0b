"""The tables. A `body` column is JSON, read by the module that owns the table."""

from datetime import datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

from meterbook.core.instants import from_micros, to_micros

# The stored formats that this version can open, oldest first.
FORMATS = ("0001", "0002")

metadata = MetaData()


class Instant(TypeDecorator[datetime]):
    """Microseconds since the epoch: exact, and the same on both databases."""

    impl = BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> int | None:
        return None if value is None else to_micros(value)

    def process_result_value(self, value: int | None, dialect: Dialect) -> datetime | None:
        return None if value is None else from_micros(value)


def _id(name: str = "id") -> Column[int]:
    # Numbered by the writer, who holds the lock, so that both databases count alike.
    kind = BigInteger().with_variant(Integer, "sqlite")
    return Column(name, kind, primary_key=True, autoincrement=False)


def _keyed(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind, primary_key=True) for name, kind in kinds.items()]


def _required(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name, kind in kinds.items()]


def _optional(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind) for name, kind in kinds.items()]


def _checksum() -> Column[str]:
    """Of the row. `storage.checked` writes and tests it."""
    return Column("checksum", Text)


# One row. Every writer locks it first, which makes `seq` follow commit order.
head = Table(
    "head",
    metadata,
    _id(),
    *_required(seq=BigInteger, checksum=Text, events=BigInteger, sandbox=Boolean),
    *_optional(last_subscription=BigInteger),  # the highest id ever given, so none is used twice
    *_optional(watches_spend=Boolean),  # whether any terms have ever had a limit or a threshold
    *_optional(unsealed=BigInteger),  # the events in `recent_batches`
    *_optional(archived=Boolean),  # whether there is any row in `archived_batches`
    *_optional(recent_keys=BigInteger, keys_moved_through=LargeBinary),
    *_optional(move=Text),  # see `storage.move_mark`
    *_optional(trimming=BigInteger),  # the seq of the last change to what arriving events lose
    *_optional(deleted=BigInteger),  # how many of the events a retention period has deleted
)

batches = Table(
    "batches",
    metadata,
    _id("last_seq"),
    *_required(first_seq=BigInteger, events=BigInteger, at=Instant, digest=Text, checksum=Text),
)

decisions = Table(
    "decisions",
    metadata,
    _id("seq"),
    *_required(kind=Text, actor=Text, at=Instant, summary=Text, detail=Text, checksum=Text),
    *_optional(reason=Text),
    Index("decisions_by_kind", "kind", "seq"),
)

# A number for each pair of customer and type, to keep keys short.
streams = Table(
    "streams",
    metadata,
    _id(),
    *_required(customer=Text, type=Text),
    UniqueConstraint("customer", "type", name="streams_once"),
)

# The constraint that stores an event once. `seq` and `fingerprint` are its first version's.
event_keys = Table(
    "event_keys",
    metadata,
    *_keyed(key=LargeBinary),
    *_required(fingerprint=LargeBinary, seq=BigInteger),
    sqlite_with_rowid=False,
)

# On SQLite, keys on their way to `event_keys`; see `events.store.key_index`.
recent_keys = Table(
    "recent_keys",
    metadata,
    *_keyed(key=LargeBinary),
    *_required(fingerprint=LargeBinary, seq=BigInteger),
    sqlite_with_rowid=False,
)

# Each time that an id came again after its sender's biller would have forgotten it.
# `key` is that of its first use.
reused_ids = Table(
    "reused_ids",
    metadata,
    *_keyed(key=LargeBinary, accepted_at=BigInteger),
    *_required(stored_id=Text),
)

segments = Table(
    "segments",
    metadata,
    _id(),
    *_required(live=Boolean, changed_at=Instant, events=BigInteger, size=BigInteger, digest=Text),
    *_required(first_seq=BigInteger, last_seq=BigInteger, first_at=BigInteger, last_at=BigInteger),
    *_required(first_customer=Text, last_customer=Text),
    *_optional(run=BigInteger),  # the compaction that sorted it
    *_optional(place=Text),  # its file's path or address, if that is not in `segment_files`
    *_optional(types=Text),  # of such a file's events, as JSON
    Index("segments_live", "live", "last_seq"),
)

segment_files = Table("segment_files", metadata, _id(), *_required(parquet=LargeBinary))

# Small batches, until there are enough of them for a segment.
recent_batches = Table(
    "recent_batches",
    metadata,
    _id("last_seq"),
    *_required(events=BigInteger, digest=Text, body=LargeBinary),
)

# The batches whose events are in the stream's archive, and not in segments.
archived_batches = Table(
    "archived_batches",
    metadata,
    _id("last_seq"),
    *_required(total=BigInteger, body=Text),  # `total` counts the events of all so far
    *_optional(digest=Text),  # in place of the batch's, once an erasure has rewritten its files
)

# Runs of such batches, or of lower groups, whose summaries have been merged.
batch_groups = Table(
    "batch_groups",
    metadata,
    *_keyed(level=BigInteger, last_seq=BigInteger),
    *_required(digest=Text, body=Text),
)

# Of each such batch, the types whose keys are not in `event_keys`.
unindexed_types = Table("unindexed_types", metadata, *_keyed(type=Text, last_seq=BigInteger))

# What the events of a batch, at level 0, or of a group add up to, as Arrow tables.
batch_summaries = Table(
    "batch_summaries",
    metadata,
    *_keyed(level=BigInteger, last_seq=BigInteger, name=Text),
    *_required(digest=Text, body=LargeBinary),
)

# At most one row: how far the stream has come.
stream_progress = Table("stream_progress", metadata, _id(), *_required(body=Text))

# From `seq` on, earlier versions of the event `origin` stop counting. A void has no import.
revisions = Table(
    "revisions",
    metadata,
    _id("seq"),
    *_required(origin=BigInteger, customer=Text, previous_at=BigInteger),
    *_optional(import_id=BigInteger, occurred_at=BigInteger),
    Index("revisions_by_origin", "origin"),
)

voided_imports = Table("voided_imports", metadata, _id("import_id"), *_required(seq=BigInteger))

erasures = Table("erasures", metadata, _id("seq"), *_required(body=Text), _checksum())

# See `events.deletions`.
deletions = Table(
    "deletions",
    metadata,
    *_keyed(customer=Text),
    *_required(before=BigInteger, through=BigInteger),
)

imports = Table(
    "imports",
    metadata,
    _id(),
    *_required(file=Text, digest=Text, correction=Boolean, actor=Text, started_at=Instant),
    *_required(
        received=BigInteger,
        chunks=BigInteger,
        counts=Text,
        first_seq=BigInteger,
        last_seq=BigInteger,
    ),
    *_optional(source=Text, backfill=Text, reach=BigInteger, finished_at=Instant),
    *_optional(deleted=BigInteger),
    Index("imports_by_finish", "finished_at"),
    Index("imports_by_digest", "digest"),
)

# The stored events that an import delivered again, as packed seqs: one for each delivery.
repeats = Table(
    "repeats",
    metadata,
    _id(),
    *_required(import_id=BigInteger, first_seq=BigInteger, last_seq=BigInteger, seqs=LargeBinary),
)

# In rejects and conflicts, `seq` is where the log stood when they arrived.
rejects = Table(
    "rejects",
    metadata,
    _id(),
    *_required(import_id=BigInteger, row=BigInteger, seq=BigInteger, ingested_at=Instant),
    *_required(reason=Text, content=LargeBinary),
)

conflicts = Table(
    "conflicts",
    metadata,
    *_keyed(origin=BigInteger, fingerprint=BigInteger),
    *_required(import_id=BigInteger, row=BigInteger, seq=BigInteger, ingested_at=Instant),
    *_required(customer=Text, type=Text, event_id=Text, occurred_at=Instant, data=Text),
    *_required(standing_at=Instant, standing_data=Text),
)

backfills = Table(
    "backfills",
    metadata,
    *_keyed(name=Text),
    *_required(state=Text, opened_at=Instant),
)

staged = Table(
    "staged", metadata, _id(), *_required(backfill=Text, events=BigInteger, parquet=LargeBinary)
)

sources = Table("sources", metadata, *_keyed(name=Text), *_required(body=Text))

catalogs = Table(
    "catalogs",
    metadata,
    _id("version"),
    *_required(seq=BigInteger, body=Text, toml=Text),
    _checksum(),
)

# `revision` grows with any change to a customer's terms or periods: writers compare and swap on it.
# `examined` is the cut up to which late events have been looked for.
customers = Table(
    "customers",
    metadata,
    *_keyed(id=Text),
    *_required(revision=BigInteger, examined=BigInteger, body=Text),
    _checksum(),  # of its body and its subscriptions'
    *_optional(is_watched=Boolean, has_commitments=Boolean, parents=Text),
    *_optional(turn=BigInteger),  # puts all customers in the order of their latest revisions
    Index("customers_by_turn", "turn"),
)

# What each account waits for before a close must look at it; see `invoicing.close.schedule`.
close_schedule = Table(
    "close_schedule",
    metadata,
    *_keyed(customer=Text, kind=Text, place=BigInteger),
    *_required(at=Instant),
    *_optional(closes_at=Instant, starts_at=Instant, label=Text),
    Index("close_schedule_by_time", "kind", "at"),
    Index("close_schedule_by_watermark", "kind", "closes_at", "at"),
)

# At most one row: the catalog that the schedule is for, and the cut up to which it knows the log.
close_progress = Table(
    "close_progress",
    metadata,
    _id(),
    *_required(catalog_version=BigInteger, seq=BigInteger, revision=BigInteger),
)

# The rows of every rate card that a catalog has had.
rate_cards = Table("rate_cards", metadata, *_keyed(checksum=Text), *_required(body=Text))

# Each customer as the last catalog to list them left them.
listings = Table("listings", metadata, *_keyed(customer=Text), *_required(body=Text))

subscriptions = Table(
    "subscriptions",
    metadata,
    _id(),
    *_required(customer=Text, body=Text),
    Index("subscriptions_by_customer", "customer"),
)

# The primary key is what makes a period close once.
periods = Table(
    "periods",
    metadata,
    *_keyed(subscription_id=BigInteger, starts_at=Instant),
    *_required(ends_at=Instant, customer=Text, carries=Boolean),
    *_required(aging=Boolean, pending=Boolean, leftovers=Boolean, body=Text),
    _checksum(),
    Index("periods_by_customer", "customer", "ends_at"),
    Index("periods_pending", "pending"),
)

documents = Table(
    "documents",
    metadata,
    _id(),
    *_required(number=Text, prefix=Text, serial=BigInteger, customer=Text),
    *_required(subscription_id=BigInteger, cut=BigInteger, seq=BigInteger),
    # For searching. `month` is of its period's start; `words` are its names, in folded case.
    *_required(kind=Text, month=Text, adjusts=Boolean, words=Text),
    *_required(body=Text, basis=Text, checksum=Text),
    *_optional(replaces=Text),
    UniqueConstraint("replaces", name="documents_replaced_once"),
    UniqueConstraint("number", name="documents_number_once"),
    Index("documents_by_series", "prefix", "serial"),
    Index("documents_by_customer", "customer"),
)

advances = Table(
    "advances",
    metadata,
    *_keyed(customer=Text, subscription_id=BigInteger),
    *_required(body=Text),
    _checksum(),
)

# `lapses_at` is its expiry, while it has a balance. `recurring_until` is the expiry of a plan's
# credit, and `commitment` is the name of the one that it is a step of.
grants = Table(
    "grants",
    metadata,
    _id(),
    *_required(customer=Text, body=Text),
    *_optional(lapses_at=Instant, recurring_until=Instant, commitment=Text),
    _checksum(),
    Index("grants_by_customer", "customer"),
)

shares = Table(
    "shares",
    metadata,
    *_keyed(customer=Text, currency=Text, starts_at=Instant, subscription_id=BigInteger),
    *_keyed(plan=Text),  # of a fee in advance; empty for the rest of the period
    *_required(ends_at=Instant, body=Text),
    _checksum(),
)

one_offs = Table(
    "one_offs",
    metadata,
    _id(),
    *_required(customer=Text, waiting=Boolean, body=Text),
    _checksum(),
    Index("one_offs_by_customer", "customer"),
)

# A row for each document, with the same id. `applies_to` is the first number of the invoice that it
# is, copies or corrects. On that one's row, `is_open` says whether anything is owed either way, and
# `overdue_at` is when to announce that it is overdue.
receivables = Table(
    "receivables",
    metadata,
    _id(),
    *_required(number=Text, applies_to=Text, kind=Text, customer=Text, currency=Text, total=Text),
    *_required(issued_at=Instant, due_date=Text, timezone=Text, is_open=Boolean),
    *_optional(overdue_at=Instant),
    UniqueConstraint("number", name="receivables_number_once"),
    Index("receivables_by_invoice", "applies_to"),
    Index("receivables_by_kind", "kind", "customer"),
    Index("receivables_open", "is_open", "overdue_at"),
)

# `applies_to` and `source` are first numbers, as in `receivables`.
payments = Table(
    "payments",
    metadata,
    _id(),
    *_required(customer=Text, applies_to=Text, reference=Text, body=Text),
    *_optional(source=Text),
    _checksum(),
    Index("payments_by_customer", "customer"),
    Index("payments_by_invoice", "applies_to"),
    Index("payments_by_source", "source"),
    Index("payments_by_reference", "reference"),
)

# How far each payment processor's events have been read.
processor_progress = Table(
    "processor_progress", metadata, *_keyed(processor=Text), *_required(body=Text)
)

invoice_syncs = Table(
    "handovers",
    metadata,
    *_keyed(number=Text),
    *_required(processor=Text, state=Text, body=Text),
    *_optional(live=Boolean),
    Index("handovers_by_state", "state"),
)

reviews = Table(
    "reviews",
    metadata,
    _id(),
    *_required(state=Text, body=Text),
    _checksum(),
    Index("reviews_by_state", "state"),
)

# What each person was last shown of something that awaits a decision. `turn` puts them in order.
shown = Table(
    "shown", metadata, *_keyed(subject=Text, actor=Text), *_required(turn=BigInteger, body=Text)
)
# How the subjects of kept shadow comparisons begin. They quote a file, so an erasure drops them.
SHADOW_SUBJECTS = "shadow "

entries = Table(
    "entries",
    metadata,
    _id(),
    *_required(document=Text, booked_at=Instant, customer=Text, subscription_id=BigInteger),
    *_required(account=Text, currency=Text, amount=Text, period_start=Instant, period_end=Instant),
    *_optional(origin=Text, adjustment_for_period=Instant, usage_month=Text, month=Text),
    *_optional(tax_rate=Text),
    Index("entries_by_period", "subscription_id", "period_start"),
)

# Each account as it stood after every change, so that an earlier report can be made again.
account_history = Table(
    "account_history", metadata, _id(), *_required(customer=Text, at=Instant, body=Text)
)

heartbeats = Table(
    "heartbeats",
    metadata,
    *_keyed(source=Text, minute=BigInteger),
    *_required(at=BigInteger, reach=BigInteger),
)

rollups = Table(
    "rollups",
    metadata,
    *_keyed(customer=Text, meter=Text, day=BigInteger),
    *_required(checksum=Text, body=LargeBinary),
    Index("rollups_by_day", "day"),
)

# `claim` is the cut of the latest refresh to begin.
rollup_positions = Table(
    "rollup_positions",
    metadata,
    *_keyed(meter=Text),
    *_required(seq=BigInteger, claim=BigInteger),
)

reconciliations = Table("reconciliations", metadata, _id(), *_required(body=Text))

alerts = Table("alerts", metadata, _id(), *_required(open=Boolean, body=Text))

producers = Table(
    "producers",
    metadata,
    *_keyed(source=Text, id=Text),
    *_required(heard_at=Instant, running=Boolean, sent=BigInteger, missing=BigInteger),
    *_optional(reached=Instant),
    Index("producers_by_reach", "source", "running", "reached"),
    Index("producers_by_contact", "source", "running", "heard_at"),
    Index("producers_by_loss", "source", "missing"),
)

external_ids = Table(
    "external_ids",
    metadata,
    *_keyed(id=Text, system=Text, customer=Text),
    *_required(current=Boolean),
    Index("external_ids_by_customer", "customer"),
)

api_keys = Table(
    "api_keys",
    metadata,
    _id(),
    *_required(name=Text, scope=Text, hash=Text, created_at=Instant),
    *_optional(source=Text, revoked_at=Instant),
    *_optional(awaited=Boolean),  # whether the close waits for its source's first delivery
    UniqueConstraint("hash", name="api_keys_hash_once"),
)

passes = Table(
    "passes",
    metadata,
    *_keyed(hash=Text),
    *_required(key_id=BigInteger, purpose=Text, expires_at=Instant),
)

portal_links = Table(
    "portal_links",
    metadata,
    _id(),
    *_required(hash=Text, customer=Text, created_at=Instant, expires_at=Instant, revoked=Boolean),
    UniqueConstraint("hash", name="portal_links_hash_once"),
    Index("portal_links_by_customer", "customer"),
)

# The edits that came with an idempotency key.
requests = Table(
    "requests",
    metadata,
    *_keyed(actor=Text, key=Text),
    *_required(asked=Text, answer=Text, at=Instant),
)

endpoints = Table(
    "endpoints",
    metadata,
    _id(),
    *_required(url=Text, secret=Text, topics=Text, active=Boolean),
    *_optional(paused_until=Instant),  # at its own request; for ever, if it answered 410
    *_optional(old_secrets=Text),  # JSON: each replaced secret, with the time until which it signs
)

notices = Table(
    "notices",
    metadata,
    _id(),
    *_required(endpoint=BigInteger, message_id=Text, topic=Text, at=Instant, body=Text),
    *_required(state=Text, attempts=BigInteger, due_at=Instant),
    *_optional(error=Text),
    Index("notices_due", "state", "due_at"),
)

announced = Table("announced", metadata, *_keyed(topic=Text, subject=Text))

# What checks have set aside, and the requests whose events have come, which have no payer if
# nothing was set aside. `ended_seq` is the cut that holds the event.
reservations = Table(
    "reservations",
    metadata,
    *_keyed(request_id=Text, customer=Text),
    *_required(ended_seq=BigInteger, expires_at=BigInteger),
    *_optional(payer=Text, amount=Text, meter=Text, quantity=Text, dimensions=Text),
    Index("reservations_by_end", "ended_seq"),
    sqlite_with_rowid=False,
)

# One row, which the readiness probe rewrites to learn whether the books can be written.
probes = Table("probes", metadata, _id(), *_required(filler=LargeBinary))

tasks = Table("tasks", metadata, *_keyed(name=Text), *_required(body=Text), *_optional(result=Text))
