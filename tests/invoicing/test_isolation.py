"""An error or a great cost in one account blocks that account, by name, and the others close."""

import pytest
from sqlalchemy import text

from meterbook import Damaged, Unavailable
from meterbook.accounts import terms
from meterbook.events.store import sorting
from meterbook.events.store.view import View
from meterbook.invoicing.close import blocks, planning, run
from meterbook.invoicing.documents import invoices
from meterbook.metering.aggregations.base import Tally
from meterbook.metering.aggregations.unique_count import UniqueCount
from meterbook.rating.usage import MeterUsage
from scenario import catalog, first_on, lines, paid, start, time, totals, use

EVERYONE = '[default_subscription]\nplan = "basic"\nstart = 2026-03-01'
BY_MODEL = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
USERS_BY_MODEL = 'aggregation = "unique_count"\nvalue = "user"\ndimensions = ["model"]'
HOURLY = """
    [plans.hourly]
    currency = "USD"
    interval = "hour"
    fee = 1
    prices = [{{ meter = "units", price = 1 }}]
    [customers.old]
    subscriptions = [{{ plan = "hourly", start = {} }}]
"""


def billed(closing):
    return {invoice.customer: str(invoice.total) for invoice in closing.issued}


def blocked(result):
    return {one.customer: one.reason for one in result.blocked}


@pytest.mark.parametrize(
    "meter",
    [
        BY_MODEL,
        'aggregation = "count"\ndimensions = ["model"]',
        'aggregation = "sum"\nformula = "units * 1"\ndimensions = ["model"]',
        'aggregation = "unique_count"\nvalue = "model"',
    ],
)
def test_too_much_text_in_a_dimension_blocks_only_its_customer(lite, meter):
    lite.terms(catalog(meter=meter, more=EVERYONE))
    lite.send(use(1, "03-10", model="é" * 1_000))
    lite.send(use(1, "03-10", "long", customer="wordy", model="x" * 240_000))
    lite.refresh()
    assert [period_use.meters[0].unreadable for period_use in lite.usage()] == [0, 1]
    closing = lite.close_on("04-02")
    assert billed(closing) == {"acme": "1.00"}
    assert "event long, the field model has 240,000 characters" in blocked(closing)["wordy"]
    assert blocked(lite.status()) == blocked(closing)
    lite.send(use(1, "03-10", "long", customer="wordy", model="x"), correct=True, reason="cut")
    assert billed(lite.close()) == {"wordy": "1.00"}


@pytest.mark.long
def test_the_command_closes_the_others_beside_700_megabytes_of_dimensions(lite):
    lite.terms(catalog(meter=BY_MODEL, more=EVERYONE))
    lite.send(use(5, "03-10"))
    for hundred in range(30):
        models = (f"{hundred}-{n}".ljust(240_000, "x") for n in range(100))
        lite.send(*(use(1, "03-10", customer="wordy", model=model) for model in models))
    lite.at("04-02").sources.heartbeat("api")
    with start(lite, "close") as process:
        assert "Blocked: wordy" in process.stdout.read()
    assert (process.returncode, paid(lite)) == (1, 5)
    assert (lite.compact().events, lite.verify().mismatches) == (3_001, [])


def test_long_and_short_events_come_through_a_compaction_unchanged(lite, monkeypatch):
    monkeypatch.setattr(sorting, "_BYTES_READ_BACK", 20_000)
    lite.terms(catalog())
    for batch in range(3):
        notes = (f"é{batch}-{n}" * (n % 4 * 700) for n in range(20))
        lite.send(*(use(1, f"03-{28 - n:02}", note=note) for n, note in enumerate(notes)))
    before = lite.events.list()
    assert lite.compact().segments_after > 3
    assert (lite.events.list(), lite.verify().mismatches) == (before, [])


def test_a_long_breakdown_keeps_the_largest_rows_and_sums_the_rest(lite):
    lite.terms(catalog(meter=BY_MODEL))
    lite.send(*(use(1 + (n >= 500), "03-10", model=f"m{n}") for n in range(1_500)))
    (line,) = lite.invoice_on("04-02").lines
    *largest, rest = line.breakdown
    assert (line.amount, len(largest), {one.quantity for one in largest}) == (2_500, 1_000, {2})
    assert (rest.dimensions, rest.quantity) == ({"model": "(all others)"}, 500)
    lite.send(use(9, "03-11", model="m0"))
    (late,) = lite.invoice_on("05-02").lines
    assert (late.amount, late.breakdown) == (9, ())
    assert lite.verify().mismatches == []


def test_a_unique_count_over_many_dimension_values_is_billed_exactly(lite):
    lite.terms(catalog(meter=USERS_BY_MODEL))
    lite.send(*(use(None, "03-10", model=f"m{n}", user=f"u{n // 2}") for n in range(5_000)))
    (line,) = lite.invoice_on("04-02").lines
    assert (line.amount, len(line.breakdown)) == (2_500, 1_001)


def test_a_unique_count_of_one_cell_looks_at_no_other():
    looked_at = []

    class Watched(dict):
        def __getitem__(self, cells):
            looked_at.append(cells)
            return super().__getitem__(cells)

    cells = [(0, (str(n),)) for n in range(100)]
    distinct = Watched({frozenset([cell]): 3 for cell in cells})
    usage = MeterUsage(UniqueCount({}), dict.fromkeys(cells, Tally(3)), distinct)
    assert [usage.quantity([cell], 1) for cell in cells] == [3] * 100
    assert len(looked_at) == 100


@pytest.mark.parametrize("meter", [BY_MODEL, USERS_BY_MODEL])
def test_too_many_combinations_block_only_their_customer(lite, monkeypatch, meter):
    monkeypatch.setattr(blocks, "MOST_COMBINATIONS", 10)
    lite.terms(catalog(meter=meter, more=EVERYONE))
    for customer, count in (("acme", 10), ("varied", 11)):
        lite.send(*(use(1, "03-10", customer=customer, model=n, user=n) for n in range(count)))
    closing = lite.close_on("04-02")
    assert billed(closing) == {"acme": "10.00"}
    assert "more than 10 combinations of model" in blocked(closing)["varied"]
    lite.terms(catalog(meter=meter.replace('"model"', ""), more=EVERYONE))
    assert billed(lite.close()) == {"varied": "11.00"}


def test_an_hourly_plan_since_1970_blocks_only_its_customer(shop):
    shop.terms(catalog(more=HOURLY.format("1970-01-01")))
    shop.send(use(5, "03-10"), use(1, "03-10", customer="old"))
    closing = shop.close_on("04-02")
    assert billed(closing) == {"acme": "5.00"}
    assert "more than 30,000 periods are due" in blocked(closing)["old"]
    assert blocked(shop.status()) == blocked(closing)
    assert [period_use.customer for period_use in shop.usage()] == ["acme", "old"]
    assert (shop.unbilled(), shop.reconcile().diffs) == ([], [])
    assert shop.revenue()
    mended = HOURLY.format("1970-01-01, bill_from = 2026-04-01")
    shop.terms(catalog(more=mended), retroactive=True)
    assert totals(shop.close()) == ["1.00"] * 18


def test_a_long_backlog_closes_in_brief_transactions_after_the_others(shop, monkeypatch):
    monkeypatch.setattr(run, "_MOST_DOCUMENTS", 10)
    sizes, issue = [], invoices.issue
    monkeypatch.setattr(invoices, "issue", lambda *it: sizes.append(len(it[2])) or issue(*it))
    shop.terms(catalog(more=HOURLY.format("2026-03-31")))
    shop.send(use(5, "03-10"))
    closing = shop.close_on("04-01T06:00")
    assert [invoice.customer for invoice in closing.issued] == ["old"] * 10 + ["acme"] + [
        "old"
    ] * 14
    assert (sizes, closing.next_close) == ([10, 1, 10, 4], time("04-01T07:00"))
    shop.send(use("0.5", "03-31T00:30", customer="old"))  # one run's periods do not age each other
    assert ("usage", "0.50", "Mar") in lines(shop.invoice_on("04-01T07:00"))
    assert shop.verify().mismatches == []


def test_a_backlog_past_the_limit_can_be_closed_in_steps(lite, monkeypatch):
    monkeypatch.setattr(terms, "MOST_OPEN_PERIODS", 20)
    lite.terms(catalog(more=HOURLY.format("2026-03-01")))
    assert list(blocked(lite.close_on("03-02T06:00"))) == ["old"]
    assert [len(lite.close(end).issued) for end in ("2026-03-01T12:00Z", None)] == [12, 12]


@pytest.fixture
def five(shop):
    shop.terms(catalog(more=EVERYONE))
    shop.send(*(use(n, "03-10", customer=name) for n, name in enumerate(["acme", *"bcde"], 1)))
    return shop


@pytest.mark.parametrize(
    ("module", "function", "customers_in"),
    [
        (planning, "rate", lambda terms, usage: [terms.customer]),
        (planning, "measure", lambda view, jobs: [job.customer for job in jobs]),
        (invoices, "issue", lambda tx, _, drafts: [draft.customer for draft in drafts]),
    ],
)
def test_an_error_at_any_step_blocks_only_its_customer(
    five, monkeypatch, module, function, customers_in
):
    real = getattr(module, function)

    def failing(*given):
        if {"b", "e"}.intersection(customers_in(*given)):
            raise OverflowError("too big")
        return real(*given)

    monkeypatch.setattr(module, function, failing)
    closing = five.close_on("04-02")
    assert billed(closing) == {"acme": "1.00", "c": "3.00", "d": "4.00"}
    assert {name: why.endswith("too big") for name, why in blocked(closing).items()} == {
        "b": True,
        "e": True,
    }
    monkeypatch.undo()
    assert billed(five.close()) == {"b": "2.00", "e": "5.00"}
    assert [invoice.number for invoice in five.invoices.list()] == [
        f"INV-00000{n}" for n in range(1, 6)
    ]


@pytest.mark.parametrize("error", [Unavailable, Damaged])
def test_an_outage_is_blamed_on_no_customer(five, monkeypatch, error):
    def failing(view, jobs):
        raise error("for all")

    monkeypatch.setattr(planning, "measure", failing)
    with pytest.raises(error):
        five.close_on("04-02")


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE subscriptions SET body = body || ' ' WHERE customer = 'c'",
        "UPDATE periods SET body = body || ' ' WHERE customer = 'c'",
    ],
)
@first_on("sqlite")
def test_a_damaged_record_blocks_only_its_customer(five, damage):
    five.close_on("04-02")
    five.send(use(7, "04-10"), use(1, "04-10", customer="c"))
    with five.log.database.write() as tx:
        tx.execute(text(damage))
    closing = five.close_on("05-02")
    assert billed(closing) == {"acme": "7.00", "b": "0.00", "d": "0.00", "e": "0.00"}
    assert "not the one that was written" in blocked(closing)["c"]
    status = five.status()
    assert (list(blocked(status)), status.customers) == (["c"], 5)


def test_many_blocked_customers_cost_no_more_scans_than_one(lite, monkeypatch):
    lite.terms(catalog(more=EVERYONE))
    scans, versions = [], View.versions
    monkeypatch.setattr(View, "versions", lambda *given: scans.append(1) or versions(*given))

    def scans_with(count):
        lite.send(*(use(None, "03-10", f"e{n}", customer=f"c{n}", unit=n) for n in range(count)))
        lite.at("04-02").sources.heartbeat("api")
        scans.clear()
        reasons = blocked(lite.close(dry_run=True))
        for n in range(count):
            assert f"in the event e{n}, " in reasons[f"c{n}"]
            assert "did you mean 'unit'?" in reasons[f"c{n}"]
        return len(scans)

    assert scans_with(1) == scans_with(30)
