"""Makes the books in tests/stored, which every later version must open. Run it for a new format."""

import gzip
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import postgres_server
from meterbook.events import partitions
from meterbook.events.topics import Origin
from meterbook.storage.schema import FORMATS
from scenario import Shop, catalog, use

FOLDER = Path(__file__).parents[1] / "tests/stored" / FORMATS[-1]
MORE = """
    [sync.stripe]
    [meters.seats]
    event = "seats"
    aggregation = "time_weighted"
    value = "units"
    [plans.seats]
    currency = "JPY"
    fee = 3000
    fee_timing = "advance"
    prices = [{ meter = "seats", price = 500 }]
    [customers.kaisha]
    timezone = "Asia/Tokyo"
    subscriptions = [{ plan = "seats", start = 2026-03-01 }]
"""


def fill(shop):
    """Something in every table that the books need, and work that is left half done."""
    linked = 'tax = "10%"\nexternal_ids = { stripe = "cus_1" }'
    shop.terms(catalog(customer=linked, policy="max_age_periods = 1", more=MORE))
    shop.at("03-01").prepaid.add("acme", 105, "deal", expires="2026-04-01")
    shop.prepaid.add("kaisha", 20_000, "welcome", free=True)
    shop.send(use(100, "03-10", "a"), use(4, "03-11", "b", request_id="r"), use(1, "03-11", ""))
    shop.send(use(9, "03-10", "a"), use(3, "03-01", "s", "kaisha", "seats"))
    shop.close_on("04-02")
    shop.send(use(12, "03-31", "late"), use(50, "04-10", "c"))
    shop.send(use(5, "03-11", "b"), correct=True, reason="recount")
    shop.events.void("acme", "use", "late", "wrong")
    shop.one_offs.credit("acme", 3, "goodwill")
    shop.ledger.lock("2026-03", "reported")
    shop.close_on("05-02")
    shop.customers.change("acme", name="Acme Ltd")
    shop.reissue(shop.invoices.list("acme")[-1].number, "wrong name")
    shop.compact()
    shop.send(use(7, "03-12", "too old"), use(40, "04-11", "held"), use(20, "05-02", "d"))
    shop.send(use(2, "03-13", "found"), backfill="old logs")
    shop.one_offs.charge("acme", 8, "workshop")
    shop.close()
    shop.refresh()
    shop.reconcile()
    shop.keys.create("gateway", "ingest")
    partitions.declare(shop.log, "usage", Origin("usage on the cluster one", "AaLLJigB"), {0: 12})
    shop.sources.retire("usage/0", "moved")


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as folder, Shop(f"{folder}/books.db") as shop:
        fill(shop)
        shop.backup(copy := Path(folder, "copy.db"))
        (FOLDER / "sqlite.db.gz").write_bytes(gzip.compress(copy.read_bytes(), mtime=0))
    with (
        postgres_server.running(postgres_server.find_binaries()) as server,
        Shop(server.url()) as shop,
    ):
        fill(shop)
        command = [server.binaries / "pg_dump", "--no-owner", "--no-privileges", server.url()]
        # Older versions of psql do not know the first and last commands of newer dumps.
        dump = re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", subprocess.check_output(command))
        (FOLDER / "postgresql.sql.gz").write_bytes(gzip.compress(dump, mtime=0))
