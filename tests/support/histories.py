"""Terms that both the engine and the naive model can bill, and the checks between the two."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from fractions import Fraction
from random import Random

import price_list_terms
from meterbook import Refused
from naive.arithmetic import rounded
from naive.log import Event
from naive.model import Model
from naive.terms import NEVER, PERCENTILE, Contract, Grant, Meter, Plan, Price, Subscription
from scenario import time

PRICES = {
    "unit": "price = {1}, per = 3",
    "package": "size = 5, price = {4}",
    "volume": "tiers = [{{ up_to = 20, price = {2}, flat = {1} }}, {{ price = {1} }}]",
    "graduated": "per = 2, tiers = [{{ up_to = 3, price = {4}, flat = {3} }},"
    " {{ price = {1}, flat = {1} }}]",
}
AGGREGATIONS = ["sum", "count", "unique_count", "time_weighted", "max", "min", "avg", "latest"]
# The `where` of each of a meter's prices. The last leaves the size "odd" with no price.
SIZES = [(None,), ("large", None), ("odd", None), ("large", "small")]
# A meter's allowance under the old plan, and under the new.
ALLOWANCES = [(0, 0), (2, 2), (30, 30), (8, 30), (0, 8), (8, 0)]
INTERVALS = {1: "month", 3: "quarter", 12: "year"}
# Credits against one invoice. The tax on 3.50 is rounded up, and None is all that is left.
CREDITS = [(Fraction(7, 2), Fraction(7, 2), None), (None,), (10,)]
REGIONS = ["eu-west", "us", "eu-north", "eu-west", "us", "egypt"] * 2 + [None]
PRICE_CHOICES = [AGGREGATIONS, [*PRICES], [(None,), *SIZES], ALLOWANCES]
CHOICES = {
    "zone": ["UTC", "America/Los_Angeles", "Asia/Kolkata"],
    "start": [time("01-01"), time("01-11T07:30")],
    "end": [None, None, time("03-01"), time("03-20T12:00"), time("02-25")],
    "change": [time("01-20"), None, time("02-14T09:00")],
    "new_scale": [2, 1],
    "fee": [10, 0, 10],
    "in_advance": [(True, True), (False, False), (False, False), (False, True), (True, False)],
    "prorates": [True, True, False],
    "minimum": [0, 0, 25],
    "discount": [0, 15],
    "new_discount": [time("01-25"), None, time("02-01"), time("02-20T18:00")],
    "announced": [False, True],
    "default": [False, False, False, True],
    "beside": [None, "yearly fee", "quarterly jobs", "monthly jobs"],
    "signed": [True, False],
    "only_ok": [True, False],
    "spare_meter": [False, False, True],
    "tax": [7, 0, 19],
    "max_age": [1, 0, 2, 50],
    "review_above": [20, 5, 100_000],
    "adjustments": ["next_invoice", "amendment"],
    "grant": [60, 0, 300, 5_000],
    "valid_from": [None, time("01-15"), time("02-03T06:00")],
    "expires": [time("02-10"), time("04-10"), time("2040-01-01")],
    "free": [False, True],
}


def family_of(customer):
    """The customers `acme` and `acme-7` have the same meters and plans."""
    return customer.partition("-")[0]


@dataclass(frozen=True)
class Terms:
    """Its meters, plans and event types are named for its family, so several make a catalog."""

    prices: list  # for each meter, one of each of PRICE_CHOICES
    zone: str
    start: datetime
    end: datetime | None
    change: datetime | None  # to the new plan; or from the default subscription to their own
    new_scale: int
    fee: int
    in_advance: tuple  # under the old plan, and under the new
    prorates: bool
    minimum: int
    discount: int
    new_discount: datetime | None  # when it becomes 40%
    announced: bool  # whether the catalog has the changes, or commands make them as they fall due
    default: bool
    beside: str | None  # a second subscription
    signed: bool
    only_ok: bool
    spare_meter: bool  # which no plan prices
    tax: int
    max_age: int
    review_above: int
    adjustments: str
    grant: int
    valid_from: datetime | None
    expires: datetime
    free: bool
    customer: str = "acme"
    price_lists: int | None = None  # the seed of what `price_list_terms` adds
    currency: str = "USD"
    charge_bound: int | None = None

    @classmethod
    def drawn(cls, chance, meters):
        prices = [tuple(map(chance.choice, PRICE_CHOICES)) for _ in range(meters)]
        return cls(prices, **{name: chance.choice(choice) for name, choice in CHOICES.items()})

    @property
    def family(self):
        return family_of(self.customer)

    def meter(self, name, type, aggregation, by_size=False):
        name, dimensions = f"{self.family}_{name}", ("size",) * by_size
        return Meter(name, type, aggregation, self.signed, self.only_ok, dimensions)

    def plan(self, is_new):
        scale = self.new_scale if is_new else 1
        prices = tuple(
            Price(self.meter(n, "use", how, any(sizes)), model, scale + place, free[is_new], size)
            for n, (how, model, sizes, free) in enumerate(self.prices)
            for place, size in enumerate(sizes)
        )
        name, fee, minimum = f"{self.family}-{is_new:d}", self.fee * scale, self.minimum * scale
        timing = self.in_advance[is_new]
        return Plan(name, prices, fee, minimum, self.prorates, timing, currency=self.currency)

    def second_plan(self):
        jobs, name = (Price(self.meter("jobs", "job", "sum"), "unit", 2, 4),), f"{self.family}-2"
        plan = {
            "yearly fee": Plan(name, (), 365, in_advance=True, months=12),
            "quarterly jobs": Plan(name, jobs, 90, in_advance=True, months=3),
            "monthly jobs": Plan(name, jobs),
        }[self.beside]
        return replace(plan, currency=self.currency)


class Deal:
    """Tells the books and the model of the same terms, at the same times."""

    def __init__(self, terms):
        self.terms, self.customer = terms, terms.customer
        self.plans = [terms.plan(False), terms.plan(True)]
        self.dates, overrides = price_list_terms.dates_in(terms.zone), ()
        if terms.price_lists is not None:
            chance = Random(terms.price_lists)
            self.plans = [*price_list_terms.varied(chance, self.plans, self.dates)]
            if terms.customer != terms.family:
                chance = Random(f"{terms.price_lists} {terms.customer}")
            if not terms.default:
                overrides = price_list_terms.overrides(chance, self.plans, self.dates)
        first = _subscription(terms.start, self.plans[0], terms.discount)
        self.subscriptions = [replace(first, is_default=terms.default, overrides=overrides)]
        if terms.beside and not terms.default:
            self.plans.append(terms.second_plan())
            self.subscriptions.append(_subscription(time("01-11T07:30"), self.plans[-1], 0))
        edits = {"plan": terms.change, "discount": terms.new_discount, "end": terms.end}
        if terms.default:  # their own subscription takes over, and only that can be edited
            edits = {what: at for what, at in edits.items() if at and at >= (terms.change or NEVER)}
        self.edits = sorted((at, what) for what, at in edits.items() if at)
        while terms.announced and not terms.default and self.edits:
            self.revise(self.subscriptions[0], *self.edits.pop(0))
        meters = [*self.plans[0].meters, terms.meter("jobs", "job", "sum")]
        meters += [terms.meter("spare", "use", "count")] * terms.spare_meter
        grant = terms.grant and Grant(terms.grant, terms.valid_from, terms.expires, terms.free)
        policy = terms.max_age, terms.review_above, terms.adjustments
        about = terms.customer, terms.zone, terms.tax, *policy, meters, grant, self.subscriptions
        self.model = Model(Contract(*about, terms.currency, terms.charge_bound))

    def revise(self, subscription, at, what):
        if what == "plan":
            subscription.plans[at] = self.plans[1]
        elif what == "discount":
            subscription.discounts[at] = 40
        else:
            subscription.end = at

    def raise_prices(self):
        """In the model. The books must be given the family's new catalog."""
        raised = {
            plan.name: replace(
                plan,
                fee=plan.fee + 3 * bool(plan.fee),
                prices=tuple(replace(price, scale=price.scale + 1) for price in plan.prices),
            )
            for plan in self.plans
        }
        self.plans = [*raised.values()]
        for terms in (running.terms for running in self.model.running):
            terms.plans = {at: raised[plan.name] for at, plan in terms.plans.items()}

    def id_of(self, shop, running):
        """Of one of the customer's own subscriptions."""
        names = {plan.name for plan in running.terms.plans.values()}
        listed = shop.subscriptions.list(self.customer)
        (found,) = (held.id for held in listed if held.plan in names and not held.default)
        return found

    def add_grant(self, shop):
        if grant := self.model.contract.grant:
            how = {"start": grant.start, "expires": grant.expires, "free": grant.free}
            how["currency"] = self.terms.currency
            shop.prepaid.add(self.customer, grant.amount, "deal", **how)

    def commands_until(self, until):
        """Each must be run on the books before the clock reaches its time."""
        while self.edits and self.edits[0][0] <= until:
            at, what = self.edits.pop(0)
            if self.terms.default and what == "plan":
                self.subscriptions = [_subscription(at, self.plans[1], 0)]
                self.model.subscribe(self.subscriptions[0])
            else:
                self.revise(self.subscriptions[0], at, what)
            yield lambda shop, at=at, what=what: self.command(shop, at, what)

    def command(self, shop, at, what):
        new, names = self.plans[1].name, [plan.name for plan in self.plans[:2]]
        if self.terms.default and what == "plan":
            return shop.subscriptions.add(self.customer, new, start=at)
        listed = shop.subscriptions.list(self.customer)
        (which,) = (one.id for one in listed if one.plan in names and not one.default)
        if what == "end":
            return shop.subscriptions.end(self.customer, at=at, subscription=which)
        how = {"plan": new} if what == "plan" else {"discount": "40%"}
        return shop.subscriptions.change(self.customer, at=at, subscription=which, **how)

    def toml(self, is_bounded=True):
        return self.family_toml(is_bounded) + self.customer_toml()

    def family_toml(self, is_bounded=True):
        """The meters, the plans and any default subscription."""
        contract = self.model.contract
        contract = contract if is_bounded else replace(contract, charge_bound='"never"')
        text = "".join(_meter_toml(self.terms.family, meter) for meter in contract.meters)
        text += "".join(_plan_toml(plan, contract) for plan in self.plans)
        default = _subscription(self.terms.start, self.plans[0], self.terms.discount)
        return text + _subscription_toml("[default_subscription]", default) * self.terms.default

    def customer_toml(self):
        own, contract = self.customer, self.model.contract
        text = f'[customers.{own}]\ntimezone = "{contract.zone}"\ntax = "{contract.tax}%"\n'
        return text + "".join(
            _subscription_toml(f"[[customers.{own}.subscriptions]]", subscription)
            + price_list_terms.overrides_toml(subscription.overrides, contract.zone)
            for subscription in self.subscriptions
            if not subscription.is_default
        )


def _subscription(start, plan, discount):
    return Subscription(start, {start: plan}, {start: discount})


def _meter_toml(family, meter):
    text = f'[meters.{meter.name}]\nevent = "{family}.{meter.type}"\n'
    text += f'aggregation = "{meter.aggregation}"\n'
    if meter.aggregation == "unique_count":
        text += 'value = "user"\n'
    elif meter.aggregation != "count":
        formula = price_list_terms.FORMULAS.get(meter.formula)
        text += f'formula = "{formula}"\n' if formula else 'value = "units"\n'
        text += "allow_negative = true\n" * meter.signed
    text += f"percentile = {PERCENTILE}\n" * (meter.aggregation == "percentile")
    text += 'where = { status = "ok" }\n' * meter.only_ok
    text += """derive = { size = 'if(units > 5, "large", "small")' }\n""" * meter.derives_size
    return text + f"dimensions = {json.dumps(meter.dimensions)}\n" * bool(meter.dimensions)


def _price_toml(price):
    text = f'meter = "{price.meter.name}", model = "{price.model}", '
    text += PRICES[price.model].format(*range(0, 5 * price.scale, price.scale))
    text += f", included = {price.included}" * bool(price.included)
    return "{ " + text + f', where = {{ size = "{price.size}" }}' * bool(price.size) + " }"


def _plan_toml(plan, contract):
    text = f"""[plans.{plan.name}]
        currency = "{plan.currency}"
        interval = "{INTERVALS[plan.months]}"
        fee = {plan.fee}
        prices = [{", ".join(map(_price_toml, plan.prices))}]
        policy.max_age_periods = {contract.max_age}
        policy.review_above = "{contract.review_above}%"
        policy.adjustments = "{contract.adjustments}"
    """
    text += f"policy.review_charge_above = {contract.charge_bound}\n" * bool(contract.charge_bound)
    text += 'fee_timing = "advance"\n' * bool(plan.in_advance and plan.fee)
    text += "prorate_included = false\n" * (not plan.prorates)
    text += f"minimum = {plan.minimum}\n" * bool(plan.minimum)
    text += f"in_advance = {[meter.name for meter in plan.seats]}\n" * bool(plan.seats)
    text += f"rate_cards = {[card.name for card in plan.cards]}\n" * bool(plan.cards)
    text += price_list_terms.multipliers_toml(plan.multipliers)
    cards = (price_list_terms.card_toml(card, contract.zone, plan.currency) for card in plan.cards)
    return text + "".join(cards)


def _subscription_toml(heading, one):
    plan, discount = one.at(one.start)
    text = f'{heading}\nplan = "{plan.name}"\nstart = {one.start.isoformat()}\n'
    text += f'discount = "{discount}%"\n'
    changes = [(at, f'plan = "{plan.name}"') for at, plan in one.plans.items()]
    changes += [(at, f'discount = "{discount}%"') for at, discount in one.discounts.items()]
    later = [
        f"{{ at = {at.isoformat()}, {what} }}" for at, what in sorted(changes) if at > one.start
    ]
    text += f"changes = [{', '.join(later)}]\n" * bool(later)
    return text + (f"end = {one.end.isoformat()}\n" if one.end else "")


# Events


def new_event(chance, name, at):
    kind = chance.choice(["use"] * 12 + ["job"] * 3 + ["noise"])
    request_id, region = chance.choice([None, f"r-{name}"]), Random(f"{name} {at}").choice(REGIONS)
    return Event(name, request_id, at, kind, region=region, **content(chance))


def content(chance):
    return {
        "units": Fraction(chance.choice([-6, 0, *[1, 2, 4, 9, 40, 160] * 2]), 4),
        "user": chance.choice("abcdefg"),
        "size": chance.choice(["large", "small"] * 7 + ["odd"]),
        "ok": chance.random() < 0.9,
    }


def as_record(event, customer="acme"):
    data = {"units": f"{event.units * 4 * 25}e-2", "user": event.user, "size": event.size}
    return {
        "id": event.id,
        "request_id": event.request_id,
        "customer": customer,
        "type": f"{family_of(customer)}.{event.type}",
        "occurred_at": event.at.isoformat(),
        "data": data | {"status": "ok" if event.ok else "failed", "region": event.region},
    }


def void(shop, record, customer="acme"):
    event = record.versions[0][0]
    shop.events.void(customer, f"{family_of(customer)}.{event.type}", event.id, "wrong")


def left_out(model, periods):
    """The events to void, for all the usage of these periods to be readable and to have a price."""
    wrong = []
    for rating in map(model.rating, periods):
        for by_meter in rating.left_out().values():
            for meter, events in by_meter.items():
                wrong += events or [  # a level that was carried over
                    event
                    for part in rating.slices
                    for series, _, _ in rating.unpriced(part, meter)
                    for event in series
                ]
    return [record for record in model.records if model.standing(record) in wrong]


# Checks


def amounts_by_period(invoice):
    amounts = defaultdict(Fraction)
    for line in invoice.lines:
        if line.kind not in ("tax", "prepaid", "manual"):
            start = line.adjustment_for_period or line.advance_for_period or invoice.period_start
            amounts[start] += Fraction(line.amount)
    return {start: amount for start, amount in amounts.items() if amount}


def in_arrears(model, invoice):
    """Its usage lines. Those of seats are net of earlier documents, so only their sum counts."""
    seats = _seats(model, invoice.period_end)
    usage = (line for line in invoice.lines if line.kind == "usage" and not line.advance_for_period)
    return [line for line in usage if line.meter not in seats]


def _seats(model, until):
    """A later change of plan must not alter how an earlier document is read."""
    steps = (step for running in model.running for step in running.terms.plans.items())
    plans = (plan for since, plan in steps if since < until)
    return {meter.name for plan in plans for meter in plan.seats}


def as_issued(model, invoice):
    usage = [
        (line.meter, Fraction(line.quantity), Fraction(line.amount))
        for line in in_arrears(model, invoice)
        if not line.adjustment_for_period
    ]
    about = invoice.purpose, invoice.period_start, invoice.period_end
    money = Fraction(invoice.subtotal), Fraction(invoice.tax)
    return *about, _comparable(model, usage), amounts_by_period(invoice), *money


def as_modelled(model, document):
    """Straight after the close that gave it."""
    period, is_own = document.period, document.purpose == "period"
    usage = [line[:3] for lines in model.rating(period).lines for line in lines] if is_own else []
    usage = [line for line in usage if line[0] not in _seats(model, period.end)]
    about = document.purpose, period.start, period.end
    return *about, _comparable(model, usage), document.amounts, document.subtotal, document.tax


def _comparable(model, usage):
    """A price list leaves open the order of its lines, and the last digit of a row's level."""
    if not any("region" in meter.dimensions for meter in model.contract.meters):
        return usage
    return sorted((meter, rounded(quantity, 6), amount) for meter, quantity, amount in usage)


def period_of(model, review, subscriptions):
    (its,) = (
        subscription for subscription in subscriptions if subscription.id == review.subscription_id
    )
    (period,) = (
        period
        for one in model.running
        for period in one.closed
        if period.start == review.period_start
        and its.plan in (plan.name for plan in one.terms.plans.values())
    )
    return period


def credit(shop, number, amount, run=None):
    """Against an invoice. Gives the credit note's subtotal and tax; None if it is refused."""

    def work(shop):
        shop.one_offs.credit(None, amount and f"{amount * 100}e-2", "goodwill", invoice=number)

    try:
        run(work) if run else work(shop)
    except Refused:
        return None
    note = shop.invoices.list()[-1]
    assert (note.amends, note.purpose) == (number, "one_off")
    return Fraction(note.subtotal), Fraction(note.tax)


def cases(model, documents):
    """Which rules a close has put to the test, so that a test can tell a dull history."""
    found = {*model.documents.seen, *["blocked"] * bool(model.blocked)}
    model.documents.seen.clear()
    for document in documents:
        period, rating = document.period, model.rating(document.period)
        prices = [price for part in period.slices for price in part.plan.prices]
        events = [event for event in rating.events if period.takes(event)]
        met = {
            document.purpose: True,
            "adjustment": any(start < period.start for start in document.amounts),
            "change of a fee in advance": document.purpose == "advance" and len(period.slices) > 1,
            "two discounts": len({part.discount for part in period.slices}) > 1,
            "two allowances": len({(price.meter, price.included) for price in prices})
            > len({price.meter for price in prices}),
            "cap": rating.capped,
            model.contract.currency: model.contract.currency != "USD",
            "unmatched flat": any(
                price.size
                and price.model == "graduated"
                and all(e.size != price.size for e in events)
                for price in prices
            ),
            "default": any(it.terms.is_default and period in it.closed for it in model.running),
            "ended beside a fee": [(it.finished, bool(it.plan.meters)) for it in model.running]
            == [(True, True), (False, False)],
        }
        found |= {case for case, is_met in met.items() if is_met}
        found |= _price_list_cases(document, rating)
    return found


def _price_list_cases(document, rating):
    has_seats = any(part.plan.seats for part in rating.slices)
    if document.purpose == "advance":
        amount = sum(document.amounts.values())
        return (
            {"seats added" if amount > 0 else "seats credited"} if has_seats and amount else set()
        )
    found = {"seats settled"} if has_seats else set()
    for lines in rating.lines:
        rates = [rate for _, _, amount, rate in lines if amount]
        rows = [rate.origin[1] for rate in rates if rate.origin and rate.price.scale]
        for rate in rates:
            meter, override = rate.price.meter, rate.override
            is_shared = (
                sum((other.price, other.origin) == (rate.price, rate.origin) for other in rates) > 1
            )
            met = {
                meter.aggregation: meter.aggregation not in AGGREGATIONS,
                "formula": meter.formula,
                "derived size": meter.derives_size and rate.price.size,
                "two multipliers": len(rate.multipliers) > 1,
                "shared tiers": is_shared and rate.agreed.model != "unit",
                "shared level": is_shared and not meter.is_additive,
                "price override": override and override.price,
                "tiers override": override and override.tiers,
                "discount override": override and override.discount,
                "override of a card": override and rate.origin,
                "dated row": len({(row.meter, row.where) for row in rows}) < len(set(rows)),
            }
            found |= {case for case, is_met in met.items() if is_met}
    return found


def check_reviews(model, reviews):
    found = [(review.period_start, Fraction(review.amount)) for review in reviews]
    expected = [(period.start, period.review[0]) for period in model.closed if period.review]
    large = (running.large for running in model.running if running.large)
    expected += [(charge.period.start, charge.shown[0]) for charge in large]
    assert sorted(found) == sorted(expected), (model.contract.customer, found, expected)


def check_nothing_is_dropped(model, invoices, entries):
    """Invariants 2 and 3. Gives the money that no line and no figure accounts for, by period."""
    rest, found, expected = defaultdict(Fraction), defaultdict(Fraction), defaultdict(Fraction)
    known = model.every_standing() + model.staged_events()
    for period in model.closed:
        rest[period.start] += period.rate(known).amount
        for reason, amount in model.unbilled(period).items():
            expected[period.start, reason] += amount
    for period in model.every_open(max(rest, default=time("2000-01-01")) + timedelta(days=366)):
        if period.start in rest:  # a backfill is priced in open periods too
            worth = period.rate(known).amount - model.rating(period).amount
            expected[period.start, "backfill"] += worth
            rest[period.start] += worth
    billable = set(rest)
    for period in model.held_whole():
        expected[period.start, "held"] += model.rating(period).amount
        rest[period.start] += model.rating(period).amount
    for entry in entries:
        if entry.amount and (entry.period_start in billable or entry.reason != "backfill"):
            found[entry.period_start, entry.reason] += Fraction(entry.amount)
            rest[entry.period_start] -= Fraction(entry.amount)
    assert _without_zeros(found) == _without_zeros(expected), (found, expected)
    for period in (one.ahead for one in model.running if one.ahead):
        rest[period.start] += period.fees_ahead().rate(period.known).amount
    for invoice in invoices:
        for start, amount in amounts_by_period(invoice).items():
            rest[start] -= amount
    return [*rest.values()]


def check_every_event_is_rated_or_listed(model, entries, now):
    """Invariant 7. Gives the reasons."""
    counts = Counter()
    for entry in entries:
        if entry.reason not in ("backfill", "conflict"):  # these do not stand
            counts[entry.reason] += entry.events
    expected = model.not_rated(now + timedelta(days=1))
    assert +counts == expected, (model.contract.customer, counts, expected)
    return [*+counts]


def check_ledger(model, invoices, journal):
    """Invariant 6. Gives what became of each month of a fee in advance that was released."""
    balances, rated, fees, released = (defaultdict(Fraction) for _ in range(4))
    booked = {invoice.number: invoice.issued_at for invoice in invoices}
    assert {entry.document for entry in journal} >= booked.keys()
    for entry in journal:
        is_release = entry.document.startswith("release for subscription")
        assert is_release or entry.origin == "expiry" or entry.booked_at == booked[entry.document]
        balances[entry.document, entry.booked_at] += (amount := Fraction(entry.amount))
        if entry.origin == "rating":
            rated[entry.period_start] -= amount
        elif entry.account == "deferred" and entry.origin not in ("grant", "expiry"):
            fees[entry.subscription_id, entry.period_start] -= amount
        elif entry.origin == "advance":
            released[entry.subscription_id, entry.period_start, entry.usage_month] -= amount
    for period in model.closed:
        rated[period.start] -= period.bill.amount
    assert _without_zeros(balances) == _without_zeros(rated) == {}
    # Nothing stays deferred, or released, of a period that has closed.
    still_open = Counter(one.ahead.start for one in model.running if one.ahead)
    for amounts in (fees, released):
        periods = {key[:2] for key in _without_zeros(amounts)}
        assert Counter(start for _, start in periods) <= still_open
    return ["release" if amount else "release reversed" for amount in released.values()]


def _without_zeros(amounts):
    return {key: amount for key, amount in amounts.items() if amount}
