"""`draft --llm`. Every price written here is made up; real ones come from the package."""

import random
import re
import subprocess
import sys
from collections import defaultdict
from datetime import UTC, date, timedelta
from datetime import time as clock
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data import providers as real_providers
from genai_prices.data_snapshot import DataSnapshot, set_custom_snapshot
from genai_prices.types import (
    ClauseEquals,
    ClauseRegex,
    ClauseStartsWith,
    ConditionalPrice,
    ModelInfo,
    ModelPrice,
    Provider,
    StartDateConstraint,
    Tier,
    TieredPrices,
    TimeOfDateConstraint,
)

from meterbook.accounts import catalog_file
from meterbook.drafting.llm.bands import Bands
from meterbook.ingest.files.rate_card_rows import beside
from meterbook.replay.bill import bill
from scenario import ANY_SIZE, long, time, totals, use, write

MILLION = 1_000_000
CATALOG, CARD = Path("llm/billing.toml"), Path("llm/llm-prices.csv")
REFRESH = "draft --llm --out llm --refresh"


@pytest.fixture(autouse=True)
def _bundled_prices_afterwards():
    yield
    set_custom_snapshot(None)


def publish(*models, provider="lab"):
    set_custom_snapshot(DataSnapshot([Provider(provider, "", "", models=list(models))], False))


def model(name, prices, *later, match=None):
    """`later` has pairs of a constraint and the prices under it."""
    conditional = [ConditionalPrice(rule, prices=its) for rule, its in [(None, prices), *later]]
    return ModelInfo(name, match or ClauseEquals(name), prices=conditional if later else prices)


def costs(fresh, **others):
    prices = {"input_mtok": fresh, **others}
    return ModelPrice(**{k: Decimal(v) if type(v) is int else v for k, v in prices.items()})


def tiered(base, threshold, price):
    return TieredPrices(Decimal(base), [Tier(threshold, Decimal(price))])


def since(day):
    return StartDateConstraint(date.fromisoformat(f"2026-{day}"))


def between(start, end):
    return TimeOfDateConstraint(clock(start, tzinfo=UTC), clock(end, tzinfo=UTC))


def call(name, at="01-10", tokens=MILLION, provider="lab", **more):
    more = {"output_tokens": 0, **more}
    return use(
        None, at, type="llm.call", provider=provider, model=name, input_tokens=tokens, **more
    )


def billed(*events):
    CATALOG.with_name("any.toml").write_text(f"[policy]\n{ANY_SIZE}\n{CATALOG.read_text()}")
    return bill(
        write("usage.jsonl", events), config="llm/any.toml", clock=lambda: time("2028-01-01")
    )


def charges(*events):
    """What each event costs on its own, or None if it is unpriced."""
    result = billed(*({**event, "customer": f"c{n}"} for n, event in enumerate(events)))
    found = defaultdict(Fraction)
    for invoice in result.issued:
        found[invoice.customer] += Fraction(invoice.total)
    unpriced = {entry.customer for entry in result.unbilled if entry.reason == "unpriced"}
    return [None if f"c{n}" in unpriced else found[f"c{n}"] for n in range(len(events))]


def test_the_printed_command_bills_each_kind_of_token_with_the_markup(cli):
    publish(
        model("big", costs(10, cache_read_mtok=1, output_mtok=50)),
        model("search", costs(10, requests_kcount=5)),
        provider="google",
    )
    printed = cli("draft --llm --out llm --markup 20%").stdout
    assert re.search(r"priced: 1\. Unpriced.*: 1\.", printed)
    assert "google,big,,,2025-12-31T00:00:00Z,10,1,10,50\n" in CARD.read_text()
    cached = {"cache_read_tokens": 200_000, "cache_write_tokens": 100_000, "output_tokens": 1_000}
    write("usage.jsonl", [call("Big", provider="Google", **cached), call("big", provider="google")])
    (invoice,) = cli.json(printed.splitlines()[-1].removeprefix("  meterbook "))["issued"]
    assert [(line["description"], line["amount"]) for line in invoice["lines"]] == [
        ("Input tokens (provider: google; model: big)", "20.40"),
        ("Cache read tokens (provider: google; model: big)", "0.24"),
        ("Cache write tokens (provider: google; model: big)", "1.20"),
        ("Output tokens (provider: google; model: big)", "0.06"),
    ]


def test_tiers_dates_and_hours(cli):
    publish(
        model("long", costs(tiered(10, MILLION, 20)), (since("01-20"), costs(7))),
        model("night", costs(tiered(8, MILLION, 9)), (between(22, 6), costs(4))),
    )
    cli("draft --llm --out llm")
    assert charges(
        call("long"),
        call("long", tokens=MILLION + 1, cache_read_tokens=MILLION),
        call("long", "01-19T23:59:59", 2 * MILLION),
        call("long", "01-20", 2 * MILLION),
        *(call("night", f"01-10T{at}", 2 * MILLION) for at in ("05:59:59", "06:00", "22:00")),
    ) == [10, 20, 40, 14, 8, 18, 8]


def test_what_tokens_cannot_price_is_unpriced(cli):
    publish(
        model("search", costs(1, requests_kcount=5)),
        model("speech", costs(None, audio_hours=1)),
        model("free", ModelPrice()),
    )
    cli("draft --llm --out llm")
    assert charges(*map(call, ("search", "speech", "free", "new"))) == [None, None, 0, None]


def test_a_dated_name_is_priced_only_as_the_package_would(cli):
    publish(
        model("a-20250101", costs(1)),
        model("a", costs(tiered(2, 10, 3)), match=ClauseStartsWith("a")),
        model("b-old", costs(4), match=ClauseStartsWith("b-2025-06")),
        model("b", costs(5), match=ClauseStartsWith("b")),
        model("c", costs(6), match=ClauseRegex(r"^c-\d{8}$")),
    )
    cli.at("01-01")("draft --llm --out llm")
    expected = {"a-20250101": 1, "a-20260202": 3, "a-latest": 3, "b-2025-06-01": None}
    expected |= {"b-2026-06-01": 5, "c-20260202": 6, "c-2026-02-02": None, "c-mini": None}
    assert charges(*map(call, expected)) == [*expected.values()]


def test_a_refresh_changes_no_past_price_and_fills_in_a_new_model(cli, lite):
    dated = ClauseStartsWith("cut")
    publish(
        model("cut", costs(10), (since("03-01"), costs(9)), match=dated), model("gone", costs(3))
    )
    cli.at("01-01")("draft --llm --out llm --markup 100%")
    CATALOG.write_text(edited := f'{CATALOG.read_text()}[seller]\nname = "Mine"\n')
    lite.apply(CATALOG)
    # Rounded together these two are a cent, and on lines of their own they would be nothing.
    lite.send(call("cut-20250101", tokens=200), call("cut-20250202", tokens=200))
    lite.send(call("cut"), call("gone"), call("new"))

    publish(
        model("cut-20250101", costs(1)), model("cut", costs(6), match=dated), model("new", costs(2))
    )
    assert "from 2026-01-16T00:00:00Z" in cli.at("01-15T12:00")(REFRESH).stdout
    assert CATALOG.read_text() == edited
    lite.at("01-15T13:00").apply(CATALOG)
    assert totals(lite.close_on("02-02")) == ["30.01"]
    assert charges(
        *(call("cut", at) for at in ("01-15T23:59:59", "01-16", "03-02")),
        *(call(name, "01-16") for name in ("cut-20250101", "gone")),
    ) == [20, 12, 12, 2, None]

    refreshed = CARD.read_text()
    cli.at("02-20")(REFRESH)
    assert CARD.read_text() == refreshed


def test_a_refresh_leaves_unpriced_what_the_catalogs_bands_cannot_tell_apart(cli):
    publish(model("a", costs(tiered(1, MILLION, 2))), model("b", costs(3)))
    cli("draft --llm --out llm")
    publish(
        model("a", costs(tiered(1, 3 * MILLION, 2))),
        model("b", costs(3), (between(1, 2), costs(1))),
    )
    assert "  lab/a\n  lab/b\n" in cli.at("01-15")(REFRESH, 1).stdout
    assert charges(
        call("a", "01-15", 2 * MILLION),
        call("a", "01-16", 2 * MILLION),
        call("a", "01-16"),
        call("b", "01-15"),
        call("b", "01-16"),
    ) == [4, None, 1, 3, None]


@pytest.mark.parametrize(
    ("path", "old", "new", "problem"),
    [
        (CATALOG, "<= 10,", "< 10,", "formulas for context and hours"),
        (CATALOG, "per =", 'decimal = "."\nper =', "with no encoding, decimal"),
        (CARD, "over 10", "over 20", "is never"),
        (CARD, "T00:00:00Z", "", "not as it was drafted"),
    ],
)
def test_a_refresh_refuses_edits_that_it_cannot_follow(cli, path, old, new, problem):
    publish(model("a", costs(tiered(1, 10, 2))))
    cli("draft --llm --out llm")
    path.write_text(path.read_text().replace(old, new))
    before = CARD.read_text()
    assert problem in cli(REFRESH, 2).stderr
    assert CARD.read_text() == before


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--llm --out .", "billing.toml exists"),
        ("--llm --out llm --markup 0.2", "--markup: '0.2' needs its percent sign"),
        ("--llm --out llm --refresh", "No such file"),
        ("--llm --out . --refresh --markup 5%", "change `markup` there"),
        ("--llm --out billing.toml", "--out: "),
        ("--llm", "--llm --out DIR"),
        ("usage.csv --markup 5%", "either a FILE"),
    ],
)
def test_a_refused_draft_writes_nothing(cli, options, problem):
    publish(model("a", costs(1)))
    write("billing.toml", "mine")
    assert problem in cli(f"draft {options}", 2).stderr
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"billing.toml": "mine"}


def test_without_the_package_it_names_the_extra(cli):
    program = "import sys; sys.modules['genai_prices'] = None; import meterbook.cli as c; c.main()"
    command = [sys.executable, "-c", program, "draft", "--llm", "--out", "llm"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "install the extra 'llm'" in result.stderr) == (2, True)


# As the providers' APIs give them.
REAL_NAMES = [
    ("anthropic", "claude-sonnet-4-5-20250929"),
    ("anthropic", "claude-sonnet-4-20250514"),
    ("anthropic", "claude-3-5-haiku-latest"),
    ("anthropic", "claude-opus-5-20260601"),
    ("OpenAI", "gpt-4o-2024-08-06"),
    ("openai", "gpt-4o-20240806"),
    ("openai", "gpt-5-nano-2025-08-07"),
    ("openai", "gpt-5.6-sol-2026-07-09"),
    ("azure", "gpt-4.1-2025-04-14"),
    ("bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
    ("bedrock", "anthropic.claude-3-5-sonnet-20240620-v1:0"),
    ("bedrock", "eu.amazon.nova-pro-v1:0"),
    ("vertex_ai", "claude-sonnet-4-5@20250929"),
    ("gemini", "gemini-2.0-flash-001"),
    ("google", "gemini-2.5-pro"),
    ("xai", "grok-4.3-20260430"),
    ("deepseek", "deepseek-v4-pro"),
    ("deepseek", "deepseek-r1"),
]
FIELDS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")


def listed_cost(provider, name, at, **tokens):
    """None if the package does not know the name, or does not price it by the token."""
    try:
        found = calc_price(Usage(**tokens), name, provider_id=provider, genai_request_timestamp=at)
    except LookupError:
        return None
    keys = {key for key, price in vars(found.model_price).items() if price is not None}
    by_the_token = "requests_kcount" not in keys and (not keys or "input_mtok" in keys)
    return Fraction(found.total_price) if by_the_token else None


def random_request(rng, bands, provider, name):
    """Half of its days, times and sizes are at the edge of a price."""
    found = calc_price(Usage(), name, provider_id=provider).model.prices
    rules = [each.constraint for each in found] if isinstance(found, list) else []
    days = [rule.start_date for rule in rules if isinstance(rule, StartDateConstraint)]
    days = [day for day in days if date(2026, 1, 1) < day < date(2027, 1, 1)]
    day = date(2026, 1, 2) + timedelta(rng.randrange(364))
    day = rng.choice(days) if days and rng.random() < 0.5 else day
    edge = rng.choice([clock(), clock(), *bands.times])
    at = time(f"{day}T{edge}") - timedelta(
        seconds=rng.choice([0, 1, *rng.sample(range(86_400), 2)])
    )
    size = rng.choice([rng.choice(bands.thresholds) + rng.randint(0, 1), rng.randrange(700_000)])
    tokens = {"input_tokens": size, "output_tokens": rng.randrange(200_000)}
    return at, tokens | {
        key: rng.randint(0, size // 2) for key in FIELDS[1:3] if rng.random() < 0.6
    }


def drafted(cli):
    cli.at("2027-01-01")("draft --llm --out llm")
    catalog = catalog_file.load(CATALOG, beside(CATALOG)).catalog
    return catalog.rate_cards["llm"], Bands.derived_by(catalog.meters["input"].derive)


@pytest.mark.parametrize(
    ("only", "requests", "customers"),
    [(("anthropic", "deepseek"), 200, 2), long(None, 6_000, 60)],
)
def test_the_bill_agrees_with_the_package(cli, only, requests, customers):
    providers = [each for each in real_providers if not only or each.id in only]
    set_custom_snapshot(DataSnapshot(providers, False))
    rng, (_, bands) = random.Random(1), drafted(cli)
    every = [(each.id, its.id) for each in providers for its in each.models]
    every = [name for name in every if listed_cost(*name, time("01-01")) is not None]
    changing = [
        (provider, name)
        for provider, name in every
        if re.search(
            "Tier|Constraint", repr(calc_price(Usage(), name, provider_id=provider).model.prices)
        )
    ]
    real = [name for name in REAL_NAMES if not only or name[0] in only]
    events, expected = [], defaultdict(Fraction)
    for number in range(requests):
        provider, name = rng.choice(rng.choice([every, changing, real]))
        at, tokens = random_request(rng, bands, provider, name)
        customer = f"c{number % customers}"
        events.append(
            use(
                None,
                at.isoformat(),
                None,
                customer,
                "llm.call",
                provider=provider,
                model=name,
                **tokens,
            )
        )
        expected[customer, at.month] += listed_cost(provider, name, at, **tokens)
    result = billed(*events)
    assert [*result.blocked, *result.unbilled, *result.held] == []
    for invoice in result.issued:
        cost = expected.pop((invoice.customer, invoice.period_start.month))
        assert abs(Fraction(invoice.total) - cost) <= Fraction(len(invoice.lines), 200)
    assert not any(expected.values())


@pytest.mark.long
def test_every_name_is_either_unpriced_or_exactly_right(cli):
    rng, (card, bands) = random.Random(2), drafted(cli)
    names = {row.pattern[:2] for row in card.table.rows if not row.pattern[1].endswith("*")}
    endings = ["-20260709", "-2025-09-29", "@20251001", "-20240620", "-latest", "-mini", ":free"]
    undated = [name for name in names if not re.search(r"[-@]20[2-9]\d", name[1])]
    names |= {(provider, name + ending) for provider, name in undated for ending in endings}
    priced = 0
    for provider, name in sorted(names):
        if not any(card.table.matching("input", (provider, name, "", ""))):
            continue
        at, tokens = random_request(rng, bands, provider, name)
        context = next(k for k, sizes in bands.contexts.items() if tokens["input_tokens"] in sizes)
        hours = next(
            k for k, its in bands.hours(provider).items() if at.hour * 60 + at.minute in its
        )
        prices = [
            card.table.rate(meter, (provider, name, context, hours), at, UTC).price
            for meter in card.per
        ]
        total, read, written, output = (tokens.get(field, 0) for field in FIELDS)
        counts, cost = (total - read - written, read, written, output), None
        if None not in prices:
            cost = (
                sum(n * Fraction(price) for n, price in zip(counts, prices, strict=True)) / MILLION
            )
            priced += 1
        assert cost == listed_cost(provider, name, at, **tokens), (provider, name, at, tokens)
    assert priced > 4_000
