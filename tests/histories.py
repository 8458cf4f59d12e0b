"""Terms that both the engine and the naive model can bill, and the checks between the two."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction

from scenario import time

PRICES = {
    "unit": "price = {1}, per = 3",
    "package": "size = 5, price = {4}, included = 2",
    "volume": "tiers = [{{ up_to = 20, price = {2}, flat = {1} }}, {{ price = {1} }}]",
    "graduated": "per = 2, tiers = [{{ up_to = 3, price = {4}, flat = {3} }},"
    " {{ price = {1}, flat = {1} }}]",
}
AGGREGATIONS = ["sum", "count", "unique_count", "time_weighted", "max", "min", "avg", "latest"]


@dataclass(frozen=True)
class Terms:
    zone: str
    start: datetime
    end: datetime | None
    change: datetime | None
    new_scale: int
    prices: list
    fee: int
    minimum: int
    discount: int
    tax: int
    max_age: int
    review_above: int
    adjustments: str
    grant: int
    expires: datetime
    free: bool
    customer: str = "acme"

    def toml(self):
        """Its meters and plans are named for its customer, so that several make one catalog."""
        own, text = self.customer, ""
        for n, (aggregation, _) in enumerate(self.prices):
            field = "user" if aggregation == "unique_count" else "units"
            text += f'[meters.{own}{n}]\nevent = "use"\naggregation = "{aggregation}"\n'
            text += f'value = "{field}"\n' * (aggregation != "count")
        for name, scale in (("old", 1), ("new", self.new_scale)):
            multiples = range(0, 5 * scale, scale)
            prices = ", ".join(
                f'{{ meter = "{own}{n}", model = "{model}", {PRICES[model].format(*multiples)} }}'
                for n, (_, model) in enumerate(self.prices)
            )
            text += f"""[plans.{own}-{name}]
                currency = "USD"
                fee = {self.fee * scale}
                prices = [{prices}]
                policy.max_age_periods = {self.max_age}
                policy.review_above = "{self.review_above}%"
                policy.adjustments = "{self.adjustments}"
            """
            text += f"minimum = {self.minimum * scale}\n" if self.minimum else ""
        text += f"""[customers.{own}]
            timezone = "{self.zone}"
            tax = "{self.tax}%"
            [[customers.{own}.subscriptions]]
            plan = "{own}-old"
            start = {self.start.isoformat()}
            discount = "{self.discount}%"
        """
        if self.change:
            text += f'changes = [{{ at = {self.change.isoformat()}, plan = "{own}-new" }}]\n'
        return text + (f"end = {self.end.isoformat()}\n" if self.end else "")


CHOICES = {
    "zone": ["UTC", "America/Los_Angeles", "Asia/Kolkata"],
    "start": [time("01-01"), time("01-11T07:30")],
    "end": [None, None, time("03-01"), time("03-20T12:00")],
    "change": [time("01-20"), None, time("02-14T09:00")],
    "new_scale": [2, 1],
    "fee": [0, 10],
    "minimum": [0, 0, 25],
    "discount": [0, 15],
    "tax": [0, 7],
    "max_age": [1, 0, 2, 50],
    "review_above": [20, 5, 100_000],
    "adjustments": ["next_invoice", "amendment"],
    "grant": [60, 0, 300, 5_000],
    "expires": [time("02-10"), time("04-10"), time("2040-01-01")],
    "free": [False, True],
}


def as_record(event, customer="acme"):
    data = {"units": f"{event.units * 4 * 25}e-2", "user": event.user}
    return {
        "id": event.id,
        "request_id": event.request_id,
        "customer": customer,
        "type": "use",
        "occurred_at": event.at.isoformat(),
        "data": data,
    }


def amounts_by_period(invoice):
    amounts = defaultdict(Fraction)
    for line in invoice.lines:
        if line.kind not in ("tax", "prepaid"):
            amounts[line.adjustment_for_period] += Fraction(line.amount)
    return dict(amounts)


def as_the_model_says(invoice):
    amounts = amounts_by_period(invoice)
    return invoice.period_start, bool(invoice.amends), amounts, Fraction(invoice.total)


def check_nothing_is_dropped(model, invoices, entries):
    """Invariants 2 and 3. Gives each period's money that no line and no figure accounts for."""
    billed, unbilled = defaultdict(Fraction), defaultdict(dict)
    for invoice in invoices:
        for period, amount in amounts_by_period(invoice).items():
            billed[period or invoice.period_start] += amount
    for entry in (one for one in entries if one.amount):
        unbilled[entry.period_start][entry.reason] = Fraction(entry.amount)
    known = model.every_standing() + model.staged_events()
    assert [unbilled[one.start] for one in model.closed] == [*map(model.unbilled, model.closed)]
    return [
        model.rate(one, known) - billed[one.start] - sum(unbilled[one.start].values())
        for one in model.closed
    ]


def check_ledger(model, invoices, journal):
    """Invariant 6."""
    by_document, by_period = defaultdict(Fraction), defaultdict(Fraction)
    booked = {one.number: one.issued_at for one in invoices}
    for entry in journal:
        if entry.origin == "expiry":
            booked[entry.document] = entry.booked_at
        assert entry.booked_at == booked[entry.document]
        by_document[entry.document] += Fraction(entry.amount)
        if entry.origin == "rating":
            by_period[entry.period_start] -= Fraction(entry.amount)
    assert by_document == dict.fromkeys(booked, 0)
    assert [by_period[one.start] for one in model.closed] == [one.billed for one in model.closed]
