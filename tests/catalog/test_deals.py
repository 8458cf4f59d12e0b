"""Each deal in the docs, billed for the month that they describe."""

import re
from itertools import groupby

import pytest
from dateutil.relativedelta import relativedelta

from meterbook.core.decimals import total
from price_lists import assert_proven
from scenario import ROOT, totals, use

PAGE = (ROOT / "docs/deals.md").read_text(encoding="utf-8")


def event(kind, day="01", **data):
    return use(None, f"04-{day}", type=kind, **data)


def monthly(*units):
    return [use(None, f"{month:02}-10", n=n) for month, n in enumerate(units, 1)]


def calls(count, day):
    return [event("call", day) for _ in range(count)]


def requests(customer):
    sent = [("10", 10**5, "standard"), ("20", 10**5, "standard")]
    sent += [("20", 10**6, "standard"), ("20", 200_000, "batch")]
    return [
        event(
            "llm.call",
            day,
            customer=customer,
            model="large",
            tier=tier,
            input_tokens=size,
            output_tokens=10**4,
        )
        for day, size, tier in sent
    ]


def hours(*counts):
    return [
        event("hosts", f"{n // 24 + 1:02}T{n % 24:02}:00", count=count)
        for n, count in enumerate(counts)
    ]


CALLS = [("447700900123", 61), (442071234567, 5), ("12125550100", 600), ("447700900123", 0)]
EXAMPLES = {
    "tokens": (
        [*requests("acme"), *requests("bolt"), *requests("other")],
        ["4.67", "4.71", "5.23"],
    ),
    "calls": ([event("call", to=to, seconds=seconds) for to, seconds in CALLS], ["0.21"]),
    "commit-quarterly": (monthly(5000), ["3000.00", "0.00"]),
    "commit-true-up": (monthly(*[900] * 12), ["900.00"] * 11 + ["2100.00"]),
    "monthly-credit": (monthly(5, 30, 30), ["20.00", "20.00", "25.00"]),
    "workspaces": (
        [
            use(None, "01-10", customer=f"acme-{where}", n=n)
            for where, n in [("eu", 80), ("us", 70)]
        ],
        ["125.00"],
    ),
    "hosts": (hours(*[10] * 700, *[50] * 7, 12, *[10] * 12), ["180.00"]),
    "payments": ([event("payment", amount=amount) for amount in (5, 5, 100, 1000)], ["9.10"]),
    "seats": (
        [event("seats", count=1), use(None, "09-29", type="seats", count=6)],
        ["365.00", "920.00"],
    ),
}
MONTHS = {
    "Seats by": [event("seats", count=10), event("seats", "21", count=16)],
    "Storage": [
        event("bucket.size", bucket="a", bytes=10**12),
        event("bucket.size", bucket="b", bytes=2 * 10**12),
        event("bucket.size", "16", bucket="b", bytes=0),
    ],
    "A free trial": calls(20, "15") + calls(30, "16"),
    "A commitment": calls(150, "10"),
    "A yearly fee": calls(50, "10"),
}


DEALS = PAGE.split("\n## ")[1:]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_shown_whole_and_comes_to_what_the_page_says(lite, tmp_path, name):
    (deal,), (events, owed) = (deal for deal in DEALS if f"deals/{name})" in deal), EXAMPLES[name]
    lite.apply(path := ROOT / f"examples/deals/{name}/billing.toml")
    for _, of_a_month in groupby(events, lambda event: event["occurred_at"][:7]):
        lite.send(*of_a_month)
        lite.close()
    lite.close_on((lite.now + relativedelta(months=1, day=2)).isoformat())
    assert [str(invoice.total) for invoice in lite.invoices.list()] == owed
    assert path.read_text() in deal
    assert all(f"**{amount}**" in deal for amount in owed)
    assert_proven(lite, tmp_path)


def test_forty_models_take_under_forty_lines_and_a_row_each(lite):
    folder = ROOT / "examples/forty-models"
    assert (folder / "billing.toml").read_text().count("\n") < 40
    assert (folder / "models.csv").read_text().count("\n") == 1 + 40
    lite.apply(folder / "billing.toml")
    tokens = {"cached_tokens": 10**6, "cache_write_tokens": 10**6, "output_tokens": 10**6}
    lite.send(event("llm.call", model="aspen-base", tier="batch", input_tokens=3 * 10**6, **tokens))
    # Batch halves each price, and the long context raises it again: 1.00, 0.10, 1.25 and 3.75.
    assert totals(lite.close_on("05-02")) == ["6.10"]


def test_the_price_lists_page_makes_one_catalog(lite):
    page = (ROOT / "docs/price-lists.md").read_text(encoding="utf-8")
    lite.terms("\n".join(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)))
    tokens = {"input_tokens": 10**6, "output_tokens": 10**6}
    lite.send(event("llm.call", model="large", region="ap-south", tier="batch", **tokens))
    # Input is 1.80 x 0.5, and output 15.00 x 0.5 x 1.1, less 20%.
    assert totals(lite.close_on("05-02")) == ["7.50"]


@pytest.mark.parametrize(
    "deal", [deal for deal in DEALS if "examples/deals" not in deal], ids=lambda deal: deal[:12]
)
def test_a_deal_comes_to_what_the_page_says(lite, deal):
    (events,) = (MONTHS[name] for name in MONTHS if deal.startswith(name))
    lite.terms(re.search(r"```toml\n(.*?)```", deal, re.DOTALL)[1])
    lite.send(*events)
    billed = total(invoice.total for invoice in lite.close_on("05-02").issued)
    assert f"**{billed:,}**" in deal
