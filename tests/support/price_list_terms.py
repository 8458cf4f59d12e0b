"""Random formulas, rate cards, multipliers, overrides and seats, and how a catalog says them."""

from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

from naive.terms import ALWAYS, NEVER, OVERRIDE_PER, Card, Multiplier, Override, Row
from scenario import time

TIERS = "tiers = [{{ up_to = 3, price = {4}, flat = {3} }}, {{ price = {1}, flat = {1} }}]"
FORMULAS = {
    "ceil": "if(units > 2, ceil(units / 3), units / 7)",
    "round": "if(units < 2, round(units / 4, 1), round(units / 4))",
}
EUROPE, WEST, US = (("region", "eu-*"),), (("region", "eu-west"),), (("region", "us"),)
LARGE = (("size", "large"),)
# Of any two that overlap, one is more specific.
WHERES = [(("region", "e*"),), EUROPE, WEST, WEST + LARGE, US, US + LARGE]
TIMES = [time(at) for at in ("01-09T10:20", "01-20", "01-31", "02-17T15:00", "03-12", "06-18")]
MIDNIGHTS = [(1, 16), (2, 1), (2, 10), (3, 9), (9, 21)]  # on the customer's clock
HALF = Fraction(1, 2)


def dates_in(zone):
    local = (datetime(2026, *day, tzinfo=ZoneInfo(zone)).astimezone(UTC) for day in MIDNIGHTS)
    return sorted({*TIMES, *local})


def varied(chance, plans, dates):
    """The old plan and the new, with other meters, and with cards, multipliers and seats."""
    by_odd = {price.meter for price in plans[0].prices if price.size == "odd"}
    meters = {meter: _varied_meter(chance, meter, meter in by_odd) for meter in plans[0].meters}
    carded = [meter for meter in meters.values() if chance.random() < 0.5]
    own_sizes = chance.choice([(), ("large", "odd")])  # of a meter that a card prices
    on_plan, on_card = _multipliers(chance, [*meters.values()], carded)
    cards = [Card("list", _rows(chance, carded, dates), chance.choice([1, 4]), on_card)]
    if chance.random() < 0.3:
        cards.insert(0, Card("partner", tuple(Row(meter, WEST, 7) for meter in carded), 2))
    levels = [meter for meter in meters.values() if meter.is_carried and meter not in carded]
    seats = tuple(meter for meter in levels if chance.random() < 0.8)
    for plan, scale in zip(plans, [1, chance.choice([1, 3])], strict=True):
        prices = [replace(price, meter=meters[price.meter]) for price in plan.prices]
        prices = [
            replace(price, model="unit", included=0) if price.meter in seats else price
            for price in prices
        ]
        yield replace(
            plan,
            prices=tuple(
                price for price in prices if price.meter not in carded or price.size in own_sizes
            ),
            cards=tuple(_card_of(plan, card, scale) for card in cards if carded),
            multipliers=on_plan,
            seats=seats if chance.random() < 0.85 else (),
        )


def _card_of(plan, card, scale):
    rows = tuple(replace(row, price=row.price * scale) for row in card.rows)
    return replace(card, name=f"{plan.name}-{card.name}", rows=rows)


def _varied_meter(chance, meter, has_odd_price):
    """A derived size is never "odd", and a carried level may not derive one from its own value."""
    aggregations = [meter.aggregation] * 7 + ["sum", "percentile", "running_level"] * 2
    aggregation = chance.choice(aggregations)
    may_derive = not has_odd_price and aggregation not in ("time_weighted", "running_level")
    has_value = aggregation not in ("count", "unique_count")
    return replace(
        meter,
        aggregation=aggregation,
        dimensions=("size", "region"),
        signed=meter.signed or aggregation == "running_level",
        derives_size=chance.random() < 0.3 and may_derive,
        formula=chance.choice([None, None, *FORMULAS]) if has_value else None,
    )


def _rows(chance, meters, dates):
    rows = []
    for meter in meters:
        for where in [()] * (chance.random() < 0.9) + chance.sample(WHERES, 3):
            starts = [ALWAYS] * (not where or chance.random() < 0.6)
            starts += chance.sample(dates, chance.randint(not starts, 2))
            rows += [Row(meter, where, chance.choice([1, 1, 2, 5]), since) for since in starts]
    return tuple(chance.sample(rows, len(rows)))


def _multipliers(chance, meters, carded):
    """Those of the plan, and those of its card."""
    table = (("large", Fraction(5, 4)), ("small", 1), *chance.choice([(), [("*", 3)]]))
    on_plan, on_card = [], []
    for multiplier in [
        Multiplier(HALF, EUROPE),
        Multiplier(Fraction(11, 10), chance.choice([(), US, WEST + LARGE])),
        Multiplier(table, by="size"),
    ]:
        place, choice = chance.choice([(on_plan, meters), (on_card, carded)])
        if chance.random() < 0.45:
            place.append(replace(multiplier, meter=chance.choice([None, None, *choice])))
    return tuple(on_plan), tuple(on_card)


def overrides(chance, plans, dates):
    drawn, meters = {}, plans[0].meters
    for n in range(chance.choice([0, 1, 2, 4])):
        meter, where = chance.choice(meters), chance.choice([(), (), (), *WHERES])
        since = chance.choice([ALWAYS, chance.choice(dates)])
        until = chance.choice([NEVER, chance.choice([at for at in [*dates, NEVER] if at > since])])
        terms = chance.choice([{"price": 7 + n}, {"tiers": 3 + n}, {"discount": 10 + 9 * n}])
        if "tiers" in terms and any(meter in plan.seats for plan in plans):
            terms = {"price": 7 + n}
        if "discount" in terms and not where and chance.random() < 0.5:
            meter = None
        drawn[meter, where, since] = Override(meter, where, since, until, **terms)
    return tuple(drawn.values())


# TOML


def _table(keys):
    return "{ " + ", ".join(filter(None, keys)) + " }"


def _values(where):
    return [f'{name} = "{wanted}"' for name, wanted in where]


def _scope(rule):
    meter = rule.meter and f'meter = "{rule.meter.name}"'
    return [meter, rule.where and f"where = {_table(_values(rule.where))}"]


def _dated(key, at, zone):
    if at in (ALWAYS, NEVER):
        return None
    local = at.astimezone(ZoneInfo(zone))
    return f"{key} = {at.isoformat() if at in TIMES else local.date()}"


def _factor(factor):
    return Decimal(f"{factor * 100}e-2")


def multipliers_toml(multipliers):
    tables = []
    for multiplier in multipliers:
        if multiplier.by:
            factors = _table(f'"{value}" = {_factor(factor)}' for value, factor in multiplier.times)
            times = f'by = "{multiplier.by}", times = {factors}'
        else:
            times = f"times = {_factor(multiplier.times)}"
        tables.append(_table([*_scope(multiplier), times]))
    return f"multipliers = [{', '.join(tables)}]\n" * bool(tables)


def card_toml(card, zone, currency):
    rows = ",\n".join(
        _table(
            [
                *_values(row.where),
                f"{row.meter.name} = {row.price}",
                _dated("from", row.since, zone),
            ]
        )
        for row in card.rows
    )
    text = f'[rate_cards.{card.name}]\ncurrency = "{currency}"\nper = {card.per}\nrows = [{rows}]\n'
    return text + multipliers_toml(card.multipliers)


def overrides_toml(overrides, zone):
    tables = [
        _table(
            [
                *_scope(override),
                override.price and f"price = {override.price}",
                override.tiers and TIERS.format(*range(0, 5 * override.tiers, override.tiers)),
                not override.discount and f"per = {OVERRIDE_PER}",
                override.discount and f'discount = "{override.discount}%"',
                _dated("from", override.since, zone),
                _dated("until", override.until, zone),
            ]
        )
        for override in overrides
    ]
    return f"overrides = [{', '.join(tables)}]\n" * bool(tables)
