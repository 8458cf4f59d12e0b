"""Each deal in the docs, billed for the month that they describe."""

import re

import pytest

from meterbook.core.decimals import total
from scenario import ROOT, use

PAGE = (ROOT / "docs/deals.md").read_text(encoding="utf-8")


def event(kind, day="01", **data):
    return use(None, f"04-{day}", type=kind, **data)


def calls(count, day):
    return [event("call", day) for _ in range(count)]


MONTHS = {
    "Tokens": [
        event("llm.call", model="large", input_tokens=10**7, cached_tokens=8 * 10**6),
        event("llm.call", model="small", input_tokens=4 * 10**6),
    ],
    "Seats": [event("seats", count=10), event("seats", "21", count=16)],
    "Storage": [
        event("bucket.size", bucket="a", bytes=10**12),
        event("bucket.size", bucket="b", bytes=2 * 10**12),
        event("bucket.size", "16", bucket="b", bytes=0),
    ],
    "A percentage": [event("payment", amount=one) for one in (10, 100, 1000)],
    "A free trial": calls(20, "15") + calls(30, "16"),
    "A commitment": calls(150, "10"),
    "A yearly fee": calls(50, "10"),
}


@pytest.mark.parametrize("deal", PAGE.split("\n## ")[1:], ids=lambda deal: deal[:12])
def test_a_deal_comes_to_what_the_page_says(lite, deal):
    (events,) = (MONTHS[name] for name in MONTHS if deal.startswith(name))
    lite.terms(re.search(r"```toml\n(.*?)```", deal, re.DOTALL)[1])
    lite.send(*events)
    billed = total(invoice.total for invoice in lite.close_on("05-02").issued)
    assert f"**{billed:,}**" in deal
