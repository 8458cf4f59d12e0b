"""How these books and their archives were made, at commit f9905a4, on Flink 2.3."""

from scenario import catalog, use, write

SEATS = """
    [meters.seats]
    event = "seats"
    aggregation = "max"
    value = "units"
    [plans.team]
    currency = "USD"
    prices = [{ meter = "units", price = 1 }, { meter = "seats", price = 10 }]
    [customers."café"]
    subscriptions = [{ plan = "team", start = 2026-03-01 }]
"""
UUID = "0b8f3c1e-6a52-4d7b-9c40-2f1e8d5a7b63"
LONG_ID = "a-very-long-id-" * 4
FIRST = [
    use(100, "03-10", "a"),
    use("2.5", "03-11", UUID, note='tab\t "quote" 模型'),
    use(4, "03-12", LONG_ID, request_id="r1"),
    use(8, "03-13", "wrong"),
    use(16, "03-14", "recount"),
    use(100, "03-10", "a"),  # a copy
    use(9, "03-10", "a"),  # a conflict
    use(7, "03-15", "c", "café"),
    use(3, "03-15", "s", "café", "seats"),  # of a type that the database keeps
    use(1, "03-15", "no one's", " "),
]
SECOND = [
    use(4, "03-12", "alias", request_id="r1"),  # the same request under another id
    use(7, "03-15", "c", "café"),
    use(5, "03-31", "late"),
    use(20, "04-10", "b"),
]
MISTAKEN = [use(1_000, "04-11", "mistake")]
BULK = [use(1, f"05-{n % 2 + 1:02}T00:{n % 60:02}", f"bulk{n}", "café") for n in range(300)]


def fill(shop, archive):
    def deliver(now, **files):
        paths = [write(f"{name}.jsonl", events) for name, events in files.items()]
        shop.at(now).flink.archive(*paths, source="api")

    rule = f'[flink]\ntypes = ["use"]\narchive = "{archive}"\nlocal_up_to = 0'
    shop.terms(catalog(policy="review_floor = 1000", more=SEATS + rule))
    deliver("03-20", first=FIRST)
    shop.events.void("acme", "use", "wrong", "a test")
    shop.close_on("04-02")
    deliver("04-20", second=SECOND, mistaken=MISTAKEN)
    shop.events.void_import(3, "sent by mistake")
    shop.record([use(10, "03-14", "recount")], correct=True, reason="recount")
    shop.record([use(32, "03-16", "found"), FIRST[0]], backfill="old logs")
    shop.backfills.approve("old logs", "found")
    shop.close_on("05-02")
    deliver("05-03", copies=[use(32, "03-16", "found")])  # a batch with no event of its own
    deliver("05-03", bulk=[*BULK, use(6, "04-30", "unbilled")])
    shop.flink.live(until_end=True)
