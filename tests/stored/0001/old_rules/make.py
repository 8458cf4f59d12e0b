"""How these books were made, at commit f9905a4: a customer for each rule that changed after it."""

from pathlib import Path

from meterbook import Manner
from scenario import use

FOLDER = Path(__file__).parent
CATALOG = """
    [policy]
    review_floor = 1000
    [meters.units]
    event = "use"
    aggregation = "sum"
    formula = "units * 1"
    dimensions = ["size"]
    unless = { size = ">5" }
    [plans.basic]
    currency = "USD"
    prices = [{ meter = "units", price = 1 }, { meter = "units", price = 2 }]
    [plans.bundle]
    currency = "USD"
    fee = 300
    prices = [{ meter = "units", price = "0.10", included = 3000 }]
    [plans.sized]
    currency = "USD"
    prices = [
      { meter = "units", where = { size = "xl" }, model = "graduated", tiers = [{ flat = 9 }] },
      { meter = "units", price = 1 },
    ]
    [plans.tiered]
    currency = "USD"
    prices = [{ meter = "units", model = "volume", tiers = [{ price = TIER }] }]
    [plans.yearly]
    currency = "USD"
    interval = "year"
    fee = 365
    fee_timing = "advance"
"""
PLANS = {"flat": "sized", "tier": "tiered", "granted": "basic", "negative": "basic"}


def fill(shop):
    shop.terms(CATALOG.replace("TIER", "1"))
    shop.customers.add("refunded", tax="10%", external_ids={"crm": "0042"})
    for customer, plan in (PLANS | {"refunded": "basic"}).items():
        shop.subscriptions.add(customer, plan, start="2026-03-01")
    shop.subscriptions.add("early", "bundle", start="2026-03-31")
    shop.subscriptions.add("joiner", "bundle", start="2026-04-16")
    shop.subscriptions.add("annual", "yearly", start="2026-01-15", align="start")
    shop.at("01-15").close()
    shop.keys.create("silent", "ingest")
    shop.at("03-01").prepaid.add("granted", 50, "welcome", free=True, expires="2026-04-15")
    shop.prepaid.add("refunded", 100, "deal")
    shop.customers.change("refunded", tax="20%")
    shop.send(use(10, "03-10", "n1", "negative"), use(-3, "03-11", "n2", "negative"))
    shop.send(use(60, "03-10", "r", "refunded"), use(180, "03-10", "t", "tier"))
    shop.send(use(2_000, "03-31", "e", "early"), use(1, "03-31", "f", "flat"))
    shop.close_on("04-02")
    shop.prepaid.revoke(2, "they left")
    shop.events.void("refunded", "use", "r", "wrong")
    shop.terms(CATALOG.replace("TIER", "2"))
    shop.reprice(shop.invoices.list("tier")[0].number, confirm=True, reason="agreed")
    shop.subscriptions.end("tier", Manner(retroactive=True), at="2026-04-01")
    shop.subscriptions.end("refunded", Manner(retroactive=True), at="2026-04-01")
    shop.close()
    shop.subscriptions.add("gone", "basic", start="2026-06-01")
    shop.terms(
        CATALOG.replace("TIER", "2") + "[customers.gone]\nsubscriptions = []", overwrite=True
    )
    shop.send(use(-5, "04-11", "n3", "negative"), use(2_000, "04-20", "j", "joiner"))
    shop.send(use(40, "04-25", "g", "granted"))
    if not (bundle := FOLDER / "evidence.zip").exists():
        shop.evidence(shop.invoices.list("negative")[0].number, bundle)
