"""Formulas, and the dimensions that a meter derives with them."""

from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meterbook import InvalidTerms
from meterbook.catalog.model import Meter
from meterbook.core import formula, formula_parser
from meterbook.core.common_divisor import without_divisor
from meterbook.core.formula import Operation
from meterbook.core.runtime.duckdb_sessions import duckdb_session
from meterbook.metering import sql
from price_lists import assert_proven
from scenario import catalog, totals, use

BY_HAND = [
    ("10 - 2 - 3 * a", "1.5", "3.5"),
    ("a / 3 * 3", "1", "1"),
    ("a / 3", "2", "0.666666666667"),
    ("ceil(a / 6) * 6", "31", "36"),
    ("ceil(a / 6) * 6", "30", "30"),
    ("ceil(a / 0.1)", "0.3", "3"),
    ("floor(a / -2)", "7", "-4"),
    ("ceil(a / 2)", "-7", "-3"),
    ("round(a / 2)", "-5", "-3"),
    ("round(a * 2.9 / 100, 2)", "5", "0.15"),
    ("if(a > 1 and a <= 2 or a == 9, 1, 0)", "2", "1"),
    ("if(not(a >= 1) or a != 1.0, 1, 0)", "1", "0"),
    ("if(a == 0, 0, 1 / a)", "0", "0"),
    ("if(a = 'Gold', 2, 1)", "Gold", "2"),
    ("if(lower(left(a, 2)) == 'go', 2, 1)", "GOLD", "2"),
    ("if(a == true, 2, 1)", "TRUE", "2"),
    ("if(a == '', 2, a)", None, "2"),
]


def in_sql(text, a, b=None):
    meter = Meter("use", "max", formula=text, dimensions=("a", "b"))
    fields = sql.Fields([meter])
    row = f"(VALUES (?::TEXT, ?::TEXT)) t({fields['a']}, {fields['b']})"
    query = f"SELECT {sql.MeterSql(meter, fields).value()} FROM {row}"
    with duckdb_session() as session:
        return session.execute(query, [a, b]).fetchone()[0]


@pytest.mark.parametrize(("text", "a", "expected"), BY_HAND)
def test_by_hand(text, a, expected):
    assert formula.evaluate(formula_parser.parse(text), {"a": a}) == Decimal(expected)
    is_left_to_python = text in ("a / 3 * 3", "if(a == 0, 0, 1 / a)") or a is None
    assert in_sql(text, a) == (None if is_left_to_python else Decimal(expected))


NUMBERS = st.one_of(
    st.integers(-20, 20).map(str),
    st.from_regex(r"-?[0-9]{1,18}(\.[0-9]{1,13})?", fullmatch=True),
    st.from_regex(r"-?[0-9]\.[0-9]{1,12}", fullmatch=True),
)
SHAPES = ["({} + {})", "({} - {})", "({} * {})", "({} / {})", "min({}, {})", "max({}, {})"]
SHAPES += ["ceil({} / {})", "floor({} / {})", "round({} / {}, 2)", "round({} * {}, 1)"]
SHAPES += ["floor({} - {})", "if({} > {}, a, 2)", "if({} + 0 == {}, 1, b)"]
FORMULAS = st.recursive(
    st.sampled_from(["a", "b", "a", "b", "2", "7", "0.5", "0.000000000000001", "1e20", "1e40"]),
    lambda inner: st.builds(str.format, st.sampled_from(SHAPES), inner, inner),
    max_leaves=5,
)


@settings(max_examples=500)
@given(FORMULAS, NUMBERS, NUMBERS)
def test_sql_gives_the_exact_value_or_none(text, a, b):
    if (quick := in_sql(text, a, b)) is not None:
        assert quick == formula.evaluate(formula_parser.parse(text), {"a": a, "b": b})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a / 0", "divides by zero"),
        ("a +", "found the end"),
        ("a b", "expected the end"),
        ("ceiling(a)", "did you mean 'ceil'"),
        ("min(a)", r"written min\(a, b\)"),
        ("(" * 500 + "a" + ")" * 500, "deep"),
        ("`a", "expected a number or a field"),
        ("if(tier == batch, 1, 2)", 'write "batch"'),
        ("a > 5", "expected a number but found a condition"),
        ("if(a, 1, 2)", "a is no condition"),
        ("if(1 < a < 5, 1, 2)", "expected a number but found a condition"),
        ("if(a > 'b', 1, 2)", "expected a number but found text"),
        ("if(a > 1, 1, 'b')", "expected a number but found text"),
        ("round(a, b)", "whole number up to 12"),
        ("if(time('UTC') > 8, 1, 2)", "08:30"),
        ("weekday('Mars/Olympus')", "Mars"),
    ],
)
def test_a_bad_formula_says_why(text, problem):
    with pytest.raises(ValueError, match=problem):
        formula_parser.parse(text)


def test_a_division_by_zero_is_unreadable(lite):
    lite.terms(catalog(meter='aggregation = "sum"\nformula = "6 / units"'))
    lite.send(use(4, "03-10"), use(0, "03-10", "bad"))
    assert "bad, the formula divides by zero" in lite.close_on("04-02").blocked[0].reason
    lite.events.void("acme", "use", "bad", "a slip")
    assert totals(lite.close()) == ["1.50"]


@given(FORMULAS, NUMBERS, NUMBERS)
def test_taking_a_divisor_out_changes_no_result(text, a, b):
    tree, divisor = without_divisor(whole := formula_parser.parse(text))
    with suppress(ValueError):
        again, inputs = Operation("/", (tree, Decimal(divisor))), {"a": a, "b": b}
        assert formula.evaluate(again, inputs) == formula.evaluate(whole, inputs)


def test_three_thirds_make_a_whole(lite, tmp_path):
    meter = 'aggregation = "sum"\nformula = "min(units / 60, 5)"'
    lite.terms(catalog('model = "package", size = 1, price = 10', meter=meter))
    lite.send(*(use(40, "03-10") for _ in range(3)), use(999, "03-10"))
    lite.refresh()
    assert lite.usage()[0].meters[0].quantity == 7
    invoice = lite.invoice_on("04-02")
    values = [event.value for event in lite.explain(invoice.number, 1).lines[0].events]
    assert (str(invoice.total), values) == ("70.00", [*["0.666666666667"] * 3, "5"])
    assert_proven(lite, tmp_path)


@pytest.mark.parametrize(
    ("meter", "price", "problem"),
    [
        ('formula = "min(units, 1,000)"', "", "1,000 would be two numbers; write 1_000"),
        ('value = "units"\nderive.big = "size > 5"', "where.big = 'yes',", "is never 'yes', only"),
        ('value = "units"\nderive.big = "units > 5"', "", "would keep a level of its own"),
    ],
)
def test_a_slip_that_would_bill_wrongly_is_refused(lite, meter, price, problem):
    with pytest.raises(InvalidTerms, match=problem):
        lite.terms(catalog(f"{price} price = 1", meter=f'aggregation = "time_weighted"\n{meter}'))


def derived(text, price="price = 1"):
    return catalog(
        price, meter=f"""aggregation = "sum"\nvalue = "units"\nderive.band = '''{text}'''"""
    )


def bands(lite):
    (line,) = lite.invoice_on("04-02").lines
    return {part.dimensions["band"]: int(part.quantity) for part in line.breakdown}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('if(size > 200, "long", "")', {None: 3, "long": 12}),
        ("size > 200", {"false": 3, "true": 12}),
        ("floor(size / 100) / 2", {"0.5": 1, "1": 6, "5": 8}),
        ("lower(name)", {None: 8, "ab": 3, "é": 4}),
    ],
)
def test_a_meter_derives_a_dimension(lite, text, expected):
    lite.terms(derived(text))
    events = [(1, 100, "Ab"), (2, 200, "aB"), (4, 201, "É"), (8, "1e3", None)]
    lite.send(*(use(units, "03-10", size=size, name=name) for units, size, name in events))
    lite.refresh()
    live = {part.dimensions["band"]: part.quantity for part in lite.usage()[0].meters[0].breakdown}
    assert bands(lite) == live == expected
    assert not lite.verify().mismatches


def test_off_peak_hours_follow_the_clocks_of_their_zone(lite):
    london = '"Europe/London"'
    peak = f'time({london}) >= "08:30" and time({london}) < "18:00" and weekday({london}) < 6'
    lite.terms(derived(f'if({peak}, "peak", "off-peak")'))
    # Summer time begins on Sunday 29 March.
    times = ["03-27T08:29:59", "03-27T08:30", "03-28T12:00", "03-30T07:30", "03-30T17:00"]
    lite.send(*(use(2**n, at) for n, at in enumerate(times)))
    assert bands(lite) == {"off-peak": 1 + 4 + 16, "peak": 2 + 8}


def test_an_event_whose_dimension_cannot_be_derived_is_unreadable(lite):
    lite.terms(derived("size > 200"))
    lite.send(use(1, "03-10", Size=300))
    reason = lite.close_on("04-02").blocked[0].reason
    assert "the field size is missing; did you mean 'Size'?" in reason


def test_a_filter_cannot_read_a_derived_dimension(lite):
    with pytest.raises(InvalidTerms, match="a filter reads only fields"):
        lite.terms(derived("size > 200").replace("derive.", "where.band = true\nderive."))


def test_a_meter_extends_another(lite):
    meter = 'aggregation = "sum"\nformula = "units - cached"\ndefault.cached = 0\nwhere.ok = true'
    more = '''
        [meters.cached]
        extends = "units"
        value = "cached"
        [meters.calls]
        extends = "cached"
        aggregation = "count"'''
    prices = 'price = 1 }, { meter = "cached", price = 10 }, { meter = "calls", price = 100'
    lite.terms(catalog(prices, meter=meter, more=more))
    lite.send(use(5, "03-10", cached=2, ok=True), use(1, "03-10", ok=True), use(9, "03-10"))
    assert totals(lite.close_on("04-02")) == ["224.00"]
