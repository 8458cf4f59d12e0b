"""The first format of the books."""

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    Text,
    UniqueConstraint,
)

revision = "0001"
down_revision = None

# Tables whose rows never change, each with what identifies a row.
_APPEND_ONLY = {
    "documents": ("id", "number"),
    "entries": ("id",),
    "account_history": ("id",),
    "decisions": ("seq",),
    "batches": ("last_seq",),
    "catalogs": ("version",),
    "revisions": ("seq",),
    "voided_imports": ("import_id",),
    "event_keys": (),
    "streams": (),
}


def upgrade() -> None:
    _create_tables()
    if op.get_bind().dialect.name == "sqlite":
        _guard_sqlite()
    else:
        _guard_postgresql()
        # Parquet is compressed already.
        for table in ("segment_files", "staged"):
            op.execute(f"ALTER TABLE {table} ALTER COLUMN parquet SET STORAGE EXTERNAL")


def _guard_sqlite() -> None:
    for table, identity in _APPEND_ONLY.items():
        refuse = f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
        for action in ("update", "delete"):
            op.execute(f"CREATE TRIGGER {table}_no_{action} BEFORE {action} ON {table} {refuse}")
        if identity:  # INSERT OR REPLACE deletes without firing the delete trigger
            same = " OR ".join(f"{column} = NEW.{column}" for column in identity)
            taken = f"WHEN EXISTS (SELECT 1 FROM {table} WHERE {same})"
            op.execute(
                f"CREATE TRIGGER {table}_no_replace BEFORE INSERT ON {table} {taken} {refuse}"
            )


def _guard_postgresql() -> None:
    op.execute("""
        CREATE OR REPLACE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN RAISE EXCEPTION USING MESSAGE = TG_TABLE_NAME || ' is append-only'; END $$""")
    for table in _APPEND_ONLY:
        op.execute(f"""
            CREATE TRIGGER {table}_no_change BEFORE UPDATE OR DELETE OR TRUNCATE ON {table}
            FOR EACH STATEMENT EXECUTE FUNCTION refuse_change()""")


def _id(name: str) -> Column[int]:
    kind = BigInteger().with_variant(Integer, "sqlite")
    return Column(name, kind, primary_key=True, autoincrement=False)


def _create_tables() -> None:
    op.create_table(
        "head",
        _id("id"),
        Column("seq", BigInteger, nullable=False),
        Column("checksum", Text, nullable=False),
        Column("events", BigInteger, nullable=False),
        Column("sandbox", Boolean, nullable=False),
        Column("flink", Text),
    )
    op.create_table(
        "batches",
        _id("last_seq"),
        Column("first_seq", BigInteger, nullable=False),
        Column("events", BigInteger, nullable=False),
        Column("at", BigInteger, nullable=False),
        Column("digest", Text, nullable=False),
        Column("checksum", Text, nullable=False),
    )
    op.create_table(
        "decisions",
        _id("seq"),
        Column("kind", Text, nullable=False),
        Column("actor", Text, nullable=False),
        Column("at", BigInteger, nullable=False),
        Column("summary", Text, nullable=False),
        Column("detail", Text, nullable=False),
        Column("checksum", Text, nullable=False),
        Column("reason", Text),
        Index("decisions_by_kind", "kind", "seq"),
    )
    op.create_table(
        "streams",
        _id("id"),
        Column("customer", Text, nullable=False),
        Column("type", Text, nullable=False),
        UniqueConstraint("customer", "type", name="streams_once"),
    )
    op.create_table(
        "event_keys",
        Column("key", LargeBinary, primary_key=True),
        Column("fingerprint", LargeBinary, nullable=False),
        Column("seq", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "segments",
        _id("id"),
        Column("live", Boolean, nullable=False),
        Column("changed_at", BigInteger, nullable=False),
        Column("events", BigInteger, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("digest", Text, nullable=False),
        Column("first_seq", BigInteger, nullable=False),
        Column("last_seq", BigInteger, nullable=False),
        Column("first_at", BigInteger, nullable=False),
        Column("last_at", BigInteger, nullable=False),
        Column("first_customer", Text, nullable=False),
        Column("last_customer", Text, nullable=False),
        Column("run", BigInteger),
        Index("segments_live", "live", "last_seq"),
    )
    op.create_table(
        "segment_files",
        _id("id"),
        Column("parquet", LargeBinary, nullable=False),
    )
    op.create_table(
        "archived",
        Column("seq", BigInteger, primary_key=True),
        Column("customer", Text, primary_key=True),
        Column("type", Text, primary_key=True),
        Column("first_at", BigInteger, primary_key=True),
        Column("last_at", BigInteger, nullable=False),
        Column("events", BigInteger, nullable=False),
    )
    op.create_table(
        "shared_keys",
        Column("customer", Text, primary_key=True),
        Column("type", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("seq", BigInteger, nullable=False),
    )
    op.create_table(
        "revisions",
        _id("seq"),
        Column("origin", BigInteger, nullable=False),
        Column("customer", Text, nullable=False),
        Column("previous_at", BigInteger, nullable=False),
        Column("import_id", BigInteger),
        Column("occurred_at", BigInteger),
        Index("revisions_by_origin", "origin"),
    )
    op.create_table(
        "voided_imports",
        _id("import_id"),
        Column("seq", BigInteger, nullable=False),
    )
    op.create_table(
        "imports",
        _id("id"),
        Column("file", Text, nullable=False),
        Column("digest", Text, nullable=False),
        Column("correction", Boolean, nullable=False),
        Column("actor", Text, nullable=False),
        Column("started_at", BigInteger, nullable=False),
        Column("received", BigInteger, nullable=False),
        Column("chunks", BigInteger, nullable=False),
        Column("counts", Text, nullable=False),
        Column("first_seq", BigInteger, nullable=False),
        Column("last_seq", BigInteger, nullable=False),
        Column("source", Text),
        Column("backfill", Text),
        Column("reach", BigInteger),
        Column("finished_at", BigInteger),
        Index("imports_by_digest", "digest"),
        Index("imports_by_finish", "finished_at"),
    )
    op.create_table(
        "repeats",
        _id("id"),
        Column("import_id", BigInteger, nullable=False),
        Column("first_seq", BigInteger, nullable=False),
        Column("last_seq", BigInteger, nullable=False),
        Column("seqs", LargeBinary, nullable=False),
    )
    op.create_table(
        "rejects",
        _id("id"),
        Column("import_id", BigInteger, nullable=False),
        Column("row", BigInteger, nullable=False),
        Column("seq", BigInteger, nullable=False),
        Column("ingested_at", BigInteger, nullable=False),
        Column("reason", Text, nullable=False),
        Column("content", LargeBinary, nullable=False),
    )
    op.create_table(
        "conflicts",
        Column("origin", BigInteger, primary_key=True),
        Column("fingerprint", BigInteger, primary_key=True),
        Column("import_id", BigInteger, nullable=False),
        Column("row", BigInteger, nullable=False),
        Column("seq", BigInteger, nullable=False),
        Column("ingested_at", BigInteger, nullable=False),
        Column("customer", Text, nullable=False),
        Column("type", Text, nullable=False),
        Column("event_id", Text, nullable=False),
        Column("occurred_at", BigInteger, nullable=False),
        Column("data", Text, nullable=False),
        Column("standing_at", BigInteger, nullable=False),
        Column("standing_data", Text, nullable=False),
    )
    op.create_table(
        "backfills",
        Column("name", Text, primary_key=True),
        Column("state", Text, nullable=False),
        Column("opened_at", BigInteger, nullable=False),
    )
    op.create_table(
        "staged",
        _id("id"),
        Column("backfill", Text, nullable=False),
        Column("events", BigInteger, nullable=False),
        Column("parquet", LargeBinary, nullable=False),
    )
    op.create_table(
        "sources",
        Column("name", Text, primary_key=True),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "catalogs",
        _id("version"),
        Column("seq", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
        Column("toml", Text, nullable=False),
    )
    op.create_table(
        "customers",
        Column("id", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("examined", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "listings",
        Column("customer", Text, primary_key=True),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "subscriptions",
        _id("id"),
        Column("customer", Text, nullable=False),
        Column("body", Text, nullable=False),
        Index("subscriptions_by_customer", "customer"),
    )
    op.create_table(
        "periods",
        Column("subscription_id", BigInteger, primary_key=True),
        Column("starts_at", BigInteger, primary_key=True),
        Column("ends_at", BigInteger, nullable=False),
        Column("customer", Text, nullable=False),
        Column("carries", Boolean, nullable=False),
        Column("aging", Boolean, nullable=False),
        Column("pending", Boolean, nullable=False),
        Column("leftovers", Boolean, nullable=False),
        Column("body", Text, nullable=False),
        Index("periods_by_customer", "customer", "ends_at"),
        Index("periods_pending", "pending"),
    )
    op.create_table(
        "documents",
        _id("id"),
        Column("number", Text, nullable=False),
        Column("prefix", Text, nullable=False),
        Column("serial", BigInteger, nullable=False),
        Column("customer", Text, nullable=False),
        Column("subscription_id", BigInteger, nullable=False),
        Column("cut", BigInteger, nullable=False),
        Column("seq", BigInteger, nullable=False),
        Column("kind", Text, nullable=False),
        Column("month", Text, nullable=False),
        Column("adjusts", Boolean, nullable=False),
        Column("words", Text, nullable=False),
        Column("body", Text, nullable=False),
        Column("basis", Text, nullable=False),
        Column("checksum", Text, nullable=False),
        Column("replaces", Text),
        UniqueConstraint("number", name="documents_number_once"),
        UniqueConstraint("replaces", name="documents_replaced_once"),
        Index("documents_by_customer", "customer"),
        Index("documents_by_series", "prefix", "serial"),
    )
    op.create_table(
        "advances",
        Column("customer", Text, primary_key=True),
        Column("subscription_id", BigInteger, primary_key=True),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "grants",
        _id("id"),
        Column("customer", Text, nullable=False),
        Column("body", Text, nullable=False),
        Column("lapses_at", BigInteger),
        Index("grants_by_customer", "customer"),
    )
    op.create_table(
        "shares",
        Column("customer", Text, primary_key=True),
        Column("currency", Text, primary_key=True),
        Column("starts_at", BigInteger, primary_key=True),
        Column("subscription_id", BigInteger, primary_key=True),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "one_offs",
        _id("id"),
        Column("customer", Text, nullable=False),
        Column("waiting", Boolean, nullable=False),
        Column("body", Text, nullable=False),
        Index("one_offs_by_customer", "customer"),
    )
    op.create_table(
        "handovers",
        Column("number", Text, primary_key=True),
        Column("processor", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("body", Text, nullable=False),
        Column("live", Boolean),
        Index("handovers_by_state", "state"),
    )
    op.create_table(
        "reviews",
        _id("id"),
        Column("state", Text, nullable=False),
        Column("body", Text, nullable=False),
        Index("reviews_by_state", "state"),
    )
    op.create_table(
        "entries",
        _id("id"),
        Column("document", Text, nullable=False),
        Column("booked_at", BigInteger, nullable=False),
        Column("customer", Text, nullable=False),
        Column("subscription_id", BigInteger, nullable=False),
        Column("account", Text, nullable=False),
        Column("currency", Text, nullable=False),
        Column("amount", Text, nullable=False),
        Column("period_start", BigInteger, nullable=False),
        Column("period_end", BigInteger, nullable=False),
        Column("origin", Text),
        Column("adjustment_for_period", BigInteger),
        Column("usage_month", Text),
        Column("month", Text),
    )
    op.create_table(
        "account_history",
        _id("id"),
        Column("customer", Text, nullable=False),
        Column("at", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "heartbeats",
        Column("source", Text, primary_key=True),
        Column("minute", BigInteger, primary_key=True),
        Column("at", BigInteger, nullable=False),
        Column("reach", BigInteger, nullable=False),
    )
    op.create_table(
        "rollups",
        Column("customer", Text, primary_key=True),
        Column("meter", Text, primary_key=True),
        Column("day", BigInteger, primary_key=True),
        Column("checksum", Text, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Index("rollups_by_day", "day"),
    )
    op.create_table(
        "rollup_positions",
        Column("meter", Text, primary_key=True),
        Column("seq", BigInteger, nullable=False),
        Column("claim", BigInteger, nullable=False),
    )
    op.create_table(
        "reconciliations",
        _id("id"),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "alerts",
        _id("id"),
        Column("open", Boolean, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "producers",
        Column("source", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("heard_at", BigInteger, nullable=False),
        Column("running", Boolean, nullable=False),
        Column("sent", BigInteger, nullable=False),
        Column("missing", BigInteger, nullable=False),
        Column("reached", BigInteger),
        Index("producers_running", "source", "running"),
    )
    op.create_table(
        "external_ids",
        Column("id", Text, primary_key=True),
        Column("system", Text, primary_key=True),
        Column("customer", Text, primary_key=True),
        Column("current", Boolean, nullable=False),
        Index("external_ids_by_customer", "customer"),
    )
    op.create_table(
        "api_keys",
        _id("id"),
        Column("name", Text, nullable=False),
        Column("scope", Text, nullable=False),
        Column("hash", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("source", Text),
        Column("revoked_at", BigInteger),
        UniqueConstraint("hash", name="api_keys_hash_once"),
    )
    op.create_table(
        "passes",
        Column("hash", Text, primary_key=True),
        Column("key_id", BigInteger, nullable=False),
        Column("purpose", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
    )
    op.create_table(
        "portal_links",
        _id("id"),
        Column("hash", Text, nullable=False),
        Column("customer", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        Column("revoked", Boolean, nullable=False),
        UniqueConstraint("hash", name="portal_links_hash_once"),
        Index("portal_links_by_customer", "customer"),
    )
    op.create_table(
        "requests",
        Column("actor", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("asked", Text, nullable=False),
        Column("answer", Text, nullable=False),
        Column("at", BigInteger, nullable=False),
    )
    op.create_table(
        "endpoints",
        _id("id"),
        Column("url", Text, nullable=False),
        Column("secret", Text, nullable=False),
        Column("topics", Text, nullable=False),
        Column("active", Boolean, nullable=False),
    )
    op.create_table(
        "notices",
        _id("id"),
        Column("endpoint", BigInteger, nullable=False),
        Column("message_id", Text, nullable=False),
        Column("topic", Text, nullable=False),
        Column("at", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("attempts", BigInteger, nullable=False),
        Column("due_at", BigInteger, nullable=False),
        Column("error", Text),
        Index("notices_due", "state", "due_at"),
    )
    op.create_table(
        "announced",
        Column("topic", Text, primary_key=True),
        Column("subject", Text, primary_key=True),
    )
    op.create_table(
        "tasks",
        Column("name", Text, primary_key=True),
        Column("body", Text, nullable=False),
        Column("result", Text),
    )
