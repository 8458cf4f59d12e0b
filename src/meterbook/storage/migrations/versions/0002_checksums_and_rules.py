"""Checksums on the rows that later bills depend on, and today's rules for the periods still open.

It also brings the events of Flink's archive into the log.
It works on the JSON as format 0001 wrote it, and imports none of the records, which will change.
"""

import json
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from hashlib import sha256
from typing import Any

import tomli_w
from alembic import context, op
from sqlalchemy import BigInteger, Boolean, Column, Connection, Integer, LargeBinary, Text, text

from meterbook.core.decimals import plain, total
from meterbook.core.errors import Damaged
from meterbook.core.instants import from_micros, rfc3339, to_micros
from meterbook.storage.migrations import flink_archive, payment_tables

revision = "0002"
down_revision = "0001"

# Each table's key, and its other columns, in the order in which the checksum takes them.
_SEALED = {
    "catalogs": ("version", "seq body toml"),
    "periods": (
        "subscription_id starts_at",
        "ends_at customer carries aging pending leftovers body",
    ),
    "advances": ("customer subscription_id", "body"),
    "grants": ("id", "customer body lapses_at recurring_until commitment"),
    "shares": ("customer currency starts_at subscription_id plan", "ends_at body"),
    "one_offs": ("id", "customer waiting body"),
    "reviews": ("id", "state body"),
}
_FLAGS = ("carries", "aging", "pending", "leftovers", "waiting")
_LINK = """
    INSERT INTO external_ids (id, system, customer, current)
    VALUES (:id, :system, :customer, :current)
    ON CONFLICT (id, system, customer) DO UPDATE SET current = excluded.current"""


def upgrade() -> None:
    tx = op.get_bind()
    op.execute("DELETE FROM tasks WHERE name = 'thresholds'")  # there is no such task any more
    for table in (*_SEALED.keys() - {"shares"}, "customers"):
        op.add_column(table, Column("checksum", Text))
    op.add_column("grants", Column("recurring_until", BigInteger))
    op.add_column("grants", Column("commitment", Text))
    op.add_column("head", Column("last_subscription", BigInteger))
    op.add_column("head", Column("move", Text))
    op.add_column("api_keys", Column("awaited", Boolean))
    op.add_column("entries", Column("tax_rate", Text))
    op.create_index("entries_by_period", "entries", ["subscription_id", "period_start"])
    op.create_table(
        "shown",
        Column("subject", Text, primary_key=True),
        Column("actor", Text, primary_key=True),
        Column("turn", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
    )
    number = BigInteger().with_variant(Integer, "sqlite")
    op.create_table(
        "probes",
        Column("id", number, primary_key=True, autoincrement=False),
        Column("filler", LargeBinary, nullable=False),
    )
    op.create_table(
        "reused_ids",
        Column("key", LargeBinary, primary_key=True),
        Column("accepted_at", BigInteger, primary_key=True),
        Column("stored_id", Text, nullable=False),
    )
    op.add_column("endpoints", Column("paused_until", BigInteger))
    op.add_column("endpoints", Column("old_secrets", Text))
    op.drop_index("producers_running", "producers")
    op.create_index("producers_by_reach", "producers", ["source", "running", "reached"])
    op.create_index("producers_by_contact", "producers", ["source", "running", "heard_at"])
    op.create_index("producers_by_loss", "producers", ["source", "missing"])
    _add_close_schedule(number)
    _add_limits()
    _add_recent_tables(number)
    _add_streaming(number)
    _add_erasure(number)
    _add_retention()
    payment_tables.create(number)
    op.create_table(
        "rate_cards",
        Column("checksum", Text, primary_key=True),
        Column("body", Text, nullable=False),
    )
    try:
        _key_shares_by_plan(tx)
        _note_what_was_billed_around_grants(tx)
        _bring_in_archive(tx)
        _add_catalog_with_new_rules(tx)
        _unguard_catalogs(tx)
        _seal_rows(tx)
        _guard_catalogs(tx)
        _seal_customers(tx)
        _count_subscriptions(tx)
        _list_other_external_ids(tx)
        payment_tables.list_documents(tx)
    except (ValueError, LookupError, TypeError) as error:
        raise Damaged(f"the books cannot be upgraded, since a record is damaged: {error}") from None


def _add_close_schedule(number: Any) -> None:
    """It starts empty, so the first close looks at every account."""
    op.create_table(
        "close_schedule",
        Column("customer", Text, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("place", BigInteger, primary_key=True),
        Column("at", BigInteger, nullable=False),
        Column("closes_at", BigInteger),
        Column("starts_at", BigInteger),
        Column("label", Text),
    )
    op.create_index("close_schedule_by_time", "close_schedule", ["kind", "at"])
    op.create_index("close_schedule_by_watermark", "close_schedule", ["kind", "closes_at", "at"])
    op.create_table(
        "close_progress",
        Column("id", number, primary_key=True, autoincrement=False),
        Column("catalog_version", BigInteger, nullable=False),
        Column("seq", BigInteger, nullable=False),
        Column("revision", BigInteger, nullable=False),
    )
    op.add_column("customers", Column("has_commitments", Boolean))
    op.add_column("customers", Column("parents", Text))


def _add_recent_tables(number: Any) -> None:
    op.add_column("head", Column("unsealed", BigInteger))
    op.add_column("head", Column("recent_keys", BigInteger))
    op.add_column("head", Column("keys_moved_through", LargeBinary))
    op.create_table(
        "recent_batches",
        Column("last_seq", number, primary_key=True, autoincrement=False),
        Column("events", BigInteger, nullable=False),
        Column("digest", Text, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_table(
        "recent_keys",
        Column("key", LargeBinary, primary_key=True),
        Column("fingerprint", LargeBinary, nullable=False),
        Column("seq", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )


def _add_streaming(number: Any) -> None:
    op.add_column("head", Column("archived", Boolean))
    op.create_table(
        "archived_batches",
        Column("last_seq", number, primary_key=True, autoincrement=False),
        Column("total", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "batch_groups",
        *(Column(name, BigInteger, primary_key=True) for name in ("level", "last_seq")),
        *(Column(name, Text, nullable=False) for name in ("digest", "body")),
    )
    op.create_table(
        "unindexed_types",
        Column("type", Text, primary_key=True),
        Column("last_seq", BigInteger, primary_key=True),
    )
    op.create_table(
        "batch_summaries",
        *(Column(name, BigInteger, primary_key=True) for name in ("level", "last_seq")),
        Column("name", Text, primary_key=True),
        Column("digest", Text, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_table(
        "stream_progress",
        Column("id", number, primary_key=True, autoincrement=False),
        Column("body", Text, nullable=False),
    )


def _add_erasure(number: Any) -> None:
    op.add_column("head", Column("trimming", BigInteger))
    op.add_column("archived_batches", Column("digest", Text))
    op.create_table(
        "erasures",
        Column("seq", number, primary_key=True, autoincrement=False),
        Column("body", Text, nullable=False),
        Column("checksum", Text),
    )


def _add_retention() -> None:
    op.add_column("head", Column("deleted", BigInteger))
    op.add_column("imports", Column("deleted", BigInteger))
    op.add_column("segments", Column("place", Text))
    op.add_column("segments", Column("types", Text))
    op.create_table(
        "deletions",
        Column("customer", Text, primary_key=True),
        Column("before", BigInteger, nullable=False),
        Column("through", BigInteger, nullable=False),
    )


def _add_limits() -> None:
    op.add_column("head", Column("watches_spend", Boolean))
    op.add_column("customers", Column("is_watched", Boolean))
    op.add_column("customers", Column("turn", BigInteger))
    op.create_index("customers_by_turn", "customers", ["turn"])
    op.create_table(
        "reservations",
        Column("request_id", Text, primary_key=True),
        Column("customer", Text, primary_key=True),
        Column("ended_seq", BigInteger, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        *(Column(name, Text) for name in ("payer", "amount", "meter", "quantity", "dimensions")),
        sqlite_with_rowid=False,
    )
    op.create_index("reservations_by_end", "reservations", ["ended_seq"])


def _key_shares_by_plan(tx: Connection) -> None:
    """SQLite cannot change a primary key, so the table is made again."""
    op.execute("CREATE TABLE old_shares AS SELECT * FROM shares")
    op.drop_table("shares")
    op.create_table(
        "shares",
        Column("customer", Text, primary_key=True),
        Column("currency", Text, primary_key=True),
        Column("starts_at", BigInteger, primary_key=True),
        Column("subscription_id", BigInteger, primary_key=True),
        Column("plan", Text, primary_key=True),
        Column("ends_at", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
        Column("checksum", Text),
    )
    for row in tx.execute(text("SELECT * FROM old_shares")).all():
        end = _micros(json.loads(row.body)["charge"]["period"]["end"])
        _insert(tx, "shares", **row._asdict(), plan="", ends_at=end)
    op.drop_table("old_shares")


def _micros(time: str) -> int:
    return to_micros(datetime.fromisoformat(time))


def _note_what_was_billed_around_grants(tx: Connection) -> None:
    """A grant pays for what was billed after it was added, and before it was revoked."""
    moments: dict[int, dict[str, int]] = defaultdict(dict)
    decided = "SELECT * FROM decisions WHERE kind IN ('prepaid.add', 'prepaid.revoke') ORDER BY seq"
    for row in tx.execute(text(decided)).all():
        grant = json.loads(row.detail)["grant"]
        if row.kind == "prepaid.add":
            moments[grant["id"]]["added_after"] = row.seq
        else:
            moments[grant].setdefault("revoked_after", row.seq)
    for row in tx.execute(text("SELECT * FROM grants")).all():
        noted = {
            name: {"amounts": _billed_before(tx, row.customer, seq)}
            for name, seq in moments[row.id].items()
        }
        changed = {"id": row.id, "body": _compact(json.loads(row.body) | noted)}
        tx.execute(text("UPDATE grants SET body = :body WHERE id = :id"), changed)


def _billed_before(tx: Connection, customer: str, seq: int) -> dict[str, str]:
    """By subscription and period, before grants and tax."""
    billed: dict[str, Decimal] = {}
    earlier = "SELECT subscription_id, body FROM documents WHERE customer = :name AND seq < :seq"
    for row in tx.execute(text(earlier), {"name": customer, "seq": seq}).all():
        invoice = json.loads(row.body)
        for line in invoice["lines"]:
            if line["kind"] not in ("manual", "prepaid", "tax"):
                start = line["adjustment_for_period"] or line["advance_for_period"]
                name = f"{row.subscription_id} {_micros(start or invoice['period_start'])} "
                billed[name] = total([Decimal(line["amount"])], billed.get(name, Decimal()))
    return {name: plain(amount) for name, amount in billed.items()}


def _compact(value: object, sort: bool = False) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort)


def _checksum(*parts: object) -> str:
    return sha256(_compact(parts, sort=True).encode()).hexdigest()


def _insert(tx: Connection, table: str, **row: object) -> None:
    values = ", ".join(f":{name}" for name in row)
    tx.execute(text(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({values})"), row)


def _bring_in_archive(tx: Connection) -> None:
    if batches := flink_archive.bring_in(tx):
        summary = "brought the events of Flink's archive into the log"
        _decide(tx, "archive.import", summary, batches=batches)
    op.drop_table("archived")
    op.drop_table("shared_keys")
    with op.batch_alter_table("head") as head:
        head.drop_column("flink")


def _add_catalog_with_new_rules(tx: Connection) -> None:
    """As a version of its own, so that `status` can compare it with the one before."""
    last = tx.execute(text("SELECT * FROM catalogs ORDER BY version DESC LIMIT 1")).first()
    if last is None:
        return
    catalog = json.loads(last.body)
    for meter in catalog["meters"].values():
        meter |= {"allow_negative": False, "longest_text": 1_000, "longest_breakdown": 1_000}
    for plan in catalog["plans"].values():
        plan |= {"prorate_included": True, "pools_included": True, "rates_zero_usage": False}
    for holder in (catalog, *catalog["plans"].values()):
        holder["policy"]["reviews_charge"] = True
    catalog.pop("flink", None)
    version = last.version + 1
    summary = f"upgraded the books to format 0002: catalog version {version}"
    seq = _decide(tx, "books.upgrade", summary, version=version)
    tables = tomllib.loads(last.toml, parse_float=Decimal)
    toml = tomli_w.dumps(tables) if tables.pop("flink", None) else last.toml
    _insert(tx, "catalogs", version=version, seq=seq, body=_compact(catalog), toml=toml)


def _decide(tx: Connection, kind: str, summary: str, **detail: object) -> int:
    head, given = (
        tx.execute(text("SELECT seq, checksum FROM head")).one(),
        context.config.attributes,
    )
    # The log's times must not run backwards, whatever this machine's clock says.
    earlier = (tx.scalar(text(f"SELECT max(at) FROM {item}")) for item in ("decisions", "batches"))
    at = max(given["now"], *(from_micros(item or 0) for item in earlier))
    row = {
        "seq": head.seq + 1,
        "kind": kind,
        "actor": given["actor"],
        "reason": None,
        "summary": summary,
        "detail": _compact(detail),
    }
    checksum = _checksum(head.checksum, row | {"at": rfc3339(at)})
    _insert(tx, "decisions", **row, at=to_micros(at), checksum=checksum)
    moved = {"seq": head.seq + 1, "checksum": checksum}
    tx.execute(text("UPDATE head SET seq = :seq, checksum = :checksum"), moved)
    return int(head.seq + 1)


def _unguard_catalogs(tx: Connection) -> None:
    is_sqlite = tx.dialect.name == "sqlite"
    name = "catalogs_no_update" if is_sqlite else "catalogs_no_change ON catalogs"
    op.execute(f"DROP TRIGGER IF EXISTS {name}")


def _guard_catalogs(tx: Connection) -> None:
    if tx.dialect.name == "sqlite":
        op.execute("""
            CREATE TRIGGER catalogs_no_update BEFORE UPDATE ON catalogs
            BEGIN SELECT RAISE(ABORT, 'catalogs is append-only'); END""")
    else:
        op.execute("""
            CREATE TRIGGER catalogs_no_change BEFORE UPDATE OR DELETE OR TRUNCATE ON catalogs
            FOR EACH STATEMENT EXECUTE FUNCTION refuse_change()""")


def _each(tx: Connection, query: str) -> Iterator[Any]:
    return iter(tx.execute(text(query).execution_options(yield_per=500)))


def _seal_rows(tx: Connection) -> None:
    posted = _last_postings(tx)
    for table, (key, others) in _SEALED.items():
        names, sums = f"{key} {others}".split(), []
        for found in _each(tx, f"SELECT {', '.join(names)} FROM {table}"):
            row: dict[str, Any] = {
                k: bool(v) if k in _FLAGS else v for k, v in found._asdict().items()
            }
            # A period that differs from its documents gets no checksum, and so reads as damaged.
            if table != "periods" or _agrees(json.loads(row["body"]), posted):
                own = {name: row[name] for name in key.split()}
                sums.append(own | {"checksum": _checksum(table, *row.values())})
        same = " AND ".join(f"{name} = :{name}" for name in key.split())
        if sums:
            tx.execute(text(f"UPDATE {table} SET checksum = :checksum WHERE {same}"), sums)


def _last_postings(tx: Connection) -> dict[tuple[int, str], str]:
    posted = {}
    for row in _each(tx, "SELECT basis FROM documents ORDER BY id"):
        basis = json.loads(row.basis)
        if not (basis.get("cancels") or basis.get("replaces")):
            for item in basis.get("postings", ()):
                key = basis["subscription_id"], item["terms"]["period"]["start"]
                posted[key] = _checksum(item["terms"], item["rated"], item["months"])
    return posted


def _agrees(period: dict[str, Any], posted: dict[tuple[int, str], str]) -> bool:
    repriced = (item for item in period["superseded"] if item["seq"] > period["posted_cut"])
    terms = next(repriced, period)["terms"]
    key = period["subscription_id"], terms["period"]["start"]
    return posted.get(key) == _checksum(terms, period["billed"], period["billed_months"])


def _seal_customers(tx: Connection) -> None:
    held = defaultdict(list)
    for row in _each(tx, "SELECT customer, body FROM subscriptions ORDER BY id"):
        held[row.customer].append(row.body)
    sums = [
        {
            "id": row.id,
            "checksum": _checksum("customers", row.id, row.body, held[row.id]),
            "thresholds": bool(json.loads(row.body).get("spend_thresholds")),
        }
        for row in _each(tx, "SELECT id, body FROM customers")
    ]
    if sums:
        changed = "checksum = :checksum, is_watched = :thresholds"
        tx.execute(text(f"UPDATE customers SET {changed} WHERE id = :id"), sums)
    tx.execute(
        text("UPDATE head SET watches_spend = EXISTS (SELECT 1 FROM customers WHERE is_watched)")
    )


def _count_subscriptions(tx: Connection) -> None:
    """Those that have been removed are known only to the accounts' history."""
    last = tx.scalar(text("SELECT max(id) FROM subscriptions")) or 0
    for row in _each(tx, "SELECT body FROM account_history"):
        last = max([last, *(item["id"] for item in json.loads(row.body)["subscriptions"])])
    tx.execute(text("UPDATE head SET last_subscription = :last"), {"last": last})


def _list_other_external_ids(tx: Connection) -> None:
    """Format 0001 listed only the ids at the billers whose calls it served."""
    for row in tx.execute(text("SELECT id, body FROM customers")).all():
        ids = json.loads(row.body)["external_ids"]
        for system, name in ids.items() if isinstance(ids, dict) else ():
            link = {"id": name, "system": system, "customer": row.id, "current": True}
            tx.execute(text(_LINK), link)
