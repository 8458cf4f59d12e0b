import pytest
from hypothesis import given
from hypothesis import strategies as st

from meterbook.catalog.model import Meter
from meterbook.core import names
from meterbook.core.runtime.duckdb_sessions import duckdb_session
from meterbook.metering import tables, text_sql
from meterbook.rating.usage import MeterUsage
from scenario import ANY_SIZE, catalog, lines, totals, use, write


def quantity(shop, meter, *events, **terms):
    shop.terms(catalog(meter=f"{meter}\nallow_negative = true", policy=ANY_SIZE, **terms))
    if events:
        shop.send(*events)
    billed = shop.close_on("04-02").issued[-1].lines
    return format(billed[0].quantity, "f") if billed else "0"


def of(aggregation, value="units"):
    return f'aggregation = "{aggregation}"\nvalue = "{value}"'


EVENTS = [
    (4, "03-01"),
    ("-1.5", "03-11"),
    ("4.0", "03-11"),
    (7, "03-21"),
    (2, "03-31"),
    (3, "03-31"),
    (99, "04-01"),
]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("meter", "expected"),
    [
        (of("sum"), "18.5"),
        ('aggregation = "count"', "6"),
        (of("unique_count"), "5"),
        (of("max"), "7"),
        (of("min"), "-1.5"),
        (of("avg"), "3.083333333333"),
        (of("latest"), "3"),
        (of("time_weighted"), "4.935483870968"),  # (4 * 20 + 7 * 10 + 3 * 1) / 31
    ],
)
def test_each_aggregation_in_any_order_and_in_parts(lite, monkeypatch, meter, expected, order):
    monkeypatch.setattr(tables, "_ROWS_AT_ONCE", 2)
    monkeypatch.setattr("meterbook.metering.measure._MANY_EVENTS", 2)
    monkeypatch.setattr("meterbook.metering.measure._MOST_HELD_CELLS", 3)
    for event in EVENTS[::order]:
        lite.send(use(*event))
    assert quantity(lite, meter) == expected


@pytest.mark.parametrize(
    "aggregation", ["max", "min", "avg", "latest", "time_weighted", "unique_count"]
)
def test_no_events_is_zero(lite, aggregation):
    assert quantity(lite, of(aggregation)) == "0"


def test_numbers_never_pass_through_a_float(lite, tmp_path):
    line = '{"id":"%d","customer":"acme","type":"use","occurred_at":1772409600,"units":%s}\n'
    numbers = [
        "123456789.123456789123",
        "999999999999999999.999999999999",
        "0.0000000000005",
        "1e3",
        '"+.5"',
    ]
    lite.at("03-03").ingest(
        write(tmp_path / "e.jsonl", "".join(line % number for number in enumerate(numbers)))
    )
    assert quantity(lite, of("sum")) == "1000000000123457789.623456789123"


@pytest.mark.parametrize(
    "value",
    [None, "", "1_000", "NaN", "1,5", True, [1], 10**18, "999999999999999999.9999999999995"],
)
@pytest.mark.parametrize("meter", [of("sum"), 'aggregation = "max"\nformula = "min(units, 1)"'])
def test_what_is_no_number_is_unreadable_and_never_zero(lite, meter, value):
    lite.terms(catalog(meter=meter))
    lite.send(use(value, "03-10"))
    assert "unreadable" in lite.close_on("04-02").blocked[0].reason


def test_an_overflowing_formula_is_an_error(lite):
    lite.terms(catalog(meter='aggregation = "sum"\nformula = "units * units"'))
    lite.send(use(10**9, "03-10"))
    assert "10^18" in lite.close_on("04-02").blocked[0].reason


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("units * units * units", "125"),
        ("max(0, units - usage.cached) + -2 * `odd name`", "-4"),
        ("min(units * 0.029 + 0.30, 0.4, 9)", "0.4"),
        ("(units + absent) * 0.0000000000001", "0.000000000001"),
        ("`a.b` - a.b", "9"),
        ("units * 1e16 * 0.001", "50000000000000"),
    ],
)
def test_formulas(lite, text, expected):
    meter = f'aggregation = "sum"\nformula = "{text}"' + "\ndefault = { absent = 0 }" * (
        "absent" in text
    )
    data = {"usage": {"cached": 3}, "odd name": 3, "a.b": 10, "a": {"b": 1}}
    assert quantity(lite, meter, use(5, "03-10", **data)) == expected


def test_where_and_unless(lite):
    meter = (
        of("sum")
        + """
        where = { status = ["ok", 200] }
        unless = [{ internal = true }, { env = "test", region = "it's" }]"""
    )
    events = [
        use(1, "03-10", status="ok"),
        use(2, "03-10", status="200.0", internal=False, env="test"),
        use(4, "03-10", status="ok", internal="TRUE"),
        use(8, "03-10", status="ok", env="test", region="it's"),
        use("never read", "03-10"),
    ]
    assert quantity(lite, meter, *events) == "3"


def test_unique_values_compare_as_text(lite):
    users = [5, "5.0", 5.0, "05", "0e1", "0e2", "Zo\u00eb", "Zoe\u0308", 10**30, 10**30 + 1]
    assert (
        quantity(
            lite, of("unique_count", "user"), *(use(None, "03-10", user=user) for user in users)
        )
        == "7"
    )


def test_a_unique_count_over_dimensions_counts_each_value_once(lite):
    seen = [("a", "x"), ("a", "y"), ("b", "y"), ("c", None)]
    meter = of("unique_count", "user") + '\ndimensions = ["app"]'
    assert (
        quantity(lite, meter, *(use(None, "03-10", user=user, app=app) for user, app in seen))
        == "3"
    )
    breakdown = lite.invoices.list()[0].lines[0].breakdown
    assert [(row.dimensions["app"], row.quantity) for row in breakdown] == [
        (None, 1),
        ("x", 1),
        ("y", 2),
    ]


def test_levels_carry_over_in_one_series_for_each_dimension(lite):
    events = [
        use(50, "01-05", disk="a"),
        use(31, "02-05", disk="a"),
        use(62, "03-22", disk="b"),
        use(0, "03-27", disk="a"),
    ]
    meter = of("time_weighted") + '\ndimensions = ["disk"]'
    assert quantity(lite, meter, *events, subscription="start = 2026-03-17") == "30"


def test_the_largest_level_for_a_year_is_exact(lite):
    most = "999999999999999999.999999999999"
    terms = {"plan": 'interval = "year"', "subscription": "start = 2025-01-01"}
    assert quantity(lite, of("time_weighted"), use(most, "2020-01-01"), **terms) == most


@pytest.mark.parametrize(("broken_at", "blocked"), [("02-04", False), ("02-06", True)])
def test_only_the_level_that_carries_in_must_be_readable(lite, broken_at, blocked):
    lite.terms(catalog(meter=of("time_weighted")))
    lite.send(use(5, "02-05"), use("?", broken_at))
    assert bool(lite.close_on("04-02").blocked) == blocked


NUMBERS = st.one_of(
    st.integers(-20, 20).map(str),
    st.from_regex(r"-?[0-9]{1,18}(\.[0-9]{1,13})?", fullmatch=True),
    st.from_regex(r"-?[0-9]\.[0-9]{1,12}", fullmatch=True),
)


@given(
    st.one_of(
        NUMBERS,
        st.sampled_from(["TRUE", "True", "tRue", "1.0e0", "e\u0301", "10", "0.0", "-0.0", "00.50"]),
    )
)
def test_sql_and_python_compare_values_alike(text):
    with duckdb_session() as session:
        found = session.execute(
            f"SELECT {text_sql.comparable('x')} FROM (VALUES (?)) t(x)", [text]
        ).fetchone()
    assert found == (names.comparable(text),)


def test_unique_users_are_counted_once_over_a_period_that_spans_months(lite):
    meter = 'aggregation = "unique_count"\nvalue = "units"'
    lite.terms(catalog(meter=meter, subscription='start = 2026-03-15\nalign = "start"'))
    lite.send(use("a", "03-20"), use("a", "04-02"), use("b", "04-02"), use("c", "03-21"))
    assert totals(lite.close_on("04-16")) == ["3.00"]


def test_unreadable_events_add_up_and_the_first_is_named():
    usage = MeterUsage(Meter("use", "sum").aggregator)
    for events, seq in [(2, 7), (3, 4), (1, 9)]:
        usage.add_unreadable(events, seq)
    assert (usage.unreadable, usage.first_unreadable) == (6, 4)


UNIQUE = 'aggregation = "unique_count"\nvalue = "user"'


def test_unique_count_split_by_a_plan_change(shop):
    change = 'start = 2026-03-01\nchanges = [{ at = 2026-03-16, plan = "next" }]'
    shop.terms(
        catalog(
            "price = 4", meter=UNIQUE, subscription=change, more='[plans.next]\nextends = "basic"'
        )
    )
    seen = [("a", "03-02"), ("b", "03-03"), ("b", "03-20"), ("c", "03-21")]
    shop.send(*(use(None, at, user=user) for user, at in seen))
    assert lines(shop.invoice_on("04-02")) == [("usage", "8.00"), ("usage", "4.00")]


def test_a_dimension_ignored(lite):
    meter = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["tier"]'
    economy = 'where = { tier = "economy" }, price = 2, per = 1_000_000'
    lite.terms(catalog(economy + ' }, { meter = "units", price = 4, per = 1_000_000', meter=meter))
    lite.send(use(1_000_000, "03-10", tier="standard"), use(1_000_000, "03-10", tier="economy"))
    assert totals(lite.close_on("04-02")) == ["6.00"]
