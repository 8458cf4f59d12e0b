"""A random contract, both as a catalog and as the naive model has it."""

from datetime import UTC, datetime
from fractions import Fraction
from zoneinfo import ZoneInfo

import tomli_w
from dateutil.relativedelta import relativedelta

from naive.contracts import Contract, Credit, Period, Price

MONTHS = 9
CHILDREN = ("eu", "us")
ZONES = ["UTC", "America/Los_Angeles", "Asia/Kolkata", "Australia/Sydney"]


def month(number, days=0, zone="UTC"):
    first = datetime(2026, 1, 1, tzinfo=ZoneInfo(zone))
    return (first + relativedelta(months=number, days=days)).astimezone(UTC)


class ContractTerms:
    def __init__(self, chance):
        self.chance, pick = chance, chance.choice
        self.zone, self.currency = pick(ZONES), pick(["USD", "USD", "JPY", "KWD"])
        self.minimum = pick([0, 0, 45, 90])
        self.children = CHILDREN[: pick([0, 1, 2, 2])]
        shared = ("tiers", "allowances", "credit")
        self.pooled = tuple(its for its in shared if not self.children or chance.random() < 0.6)
        self.price = Price(Fraction(pick([1, 2])), pick([None, 40]), pick([0, 0, 10]))
        self.discount, self.fee = pick([0, 0, 10]), pick([0, 30])
        self.is_in_advance = bool(self.fee) and pick([False, True])
        self.has_support, self.in_credits = pick([False, True]), pick([False, False, True])
        # A line is divided either by time or by usage, since both at once is a convention.
        is_even = self.price.bound is None and not self.price.included
        self.is_cut = (is_even or len(self.pooled) == 3) and pick([False, True])
        narrow = [("model", "a"), *(("child", name) for name in self.children[:1])]
        self.limits = [(), (), ("usage",)] + [("usage", pick(narrow))] * (
            is_even or not self.is_cut
        )
        self.moves_at = self.month(pick([3, 5])) if "us" in self.children and pick([0, 1]) else None
        self.priorities = chance.sample([10, 20, 50, 70, 90], 5)
        self.credits, self.sold, self.commitments = [], Fraction(0), []
        self.plan_credit = pick([None, 0, 1, 2])
        self._add_plan_credit()
        for number in range(pick([0, 1, 1, 2])):
            self._add_commitment(f"c{number}")
        self.grants = [self._grant() for _ in range(pick([0, 1, 2, 3]))]
        self.customer = {"tax": pick(["0%", "19%"]), "combine_invoices": pick([False, True])}
        self.customer["timezone"] = self.zone
        self.policy = {"max_age_periods": 14, "adjustments": pick(["next_invoice", "amendment"])}

    def month(self, number, days=0):
        return month(number, days, self.zone)

    def month_of(self, use):
        """On the payer's clock, with January as 1."""
        return use.at.astimezone(ZoneInfo(self.zone)).month

    def contracts(self):
        """Acme's, and that of the parent whom a child may move to."""
        kept = 1 - Fraction(self.discount, 100)
        terms = self.price, self.fee, self.is_in_advance, kept, self.minimum
        periods = [Period("use", self.month(n), self.month(n + 1), *terms) for n in range(MONTHS)]
        quarters = range(0, MONTHS, 3) if self.has_support else ()
        periods += (
            Period("ticket", self.month(n), self.month(n + 3), Price(Fraction(3))) for n in quarters
        )
        plain = [
            Period("use", self.month(n), self.month(n + 1), Price(Fraction(1)))
            for n in range(MONTHS)
        ]
        return Contract("acme", periods, self.credits, self.pooled), Contract("globex", plain)

    def payer_of(self, use):
        has_moved = use.customer == "us" and self.moves_at and use.at >= self.moves_at
        return "globex" if has_moved else "acme"

    def _add_plan_credit(self):
        own = () if "credit" in self.pooled else self.children
        for n in range(MONTHS if self.plan_credit is not None else 0):
            for child in (None, *own):
                if not (child == "us" and self.moves_at and self.month(n) >= self.moves_at):
                    limit = ("usage", ("child", child)) if child else ("usage",)
                    span = self.month(n), self.month(n + 1 + self.plan_credit)
                    self.credits.append(Credit(Fraction(20), *span, limit=limit, only_type="use"))

    def _limit(self):
        limit = self.chance.choice(self.limits)
        keys = {"usage_only": True} if limit else {}
        for kind, name in limit[1:]:
            keys |= {"where": {"model": name}} if kind == "model" else {"child": name}
        return limit, keys

    def _add_commitment(self, name):
        pick = self.chance.choice
        shift = pick([0, 9]) * self.is_cut  # days
        per, length, count = pick([("quarter", 3, 2), ("month", 1, 4), (None, 6, 1)])
        first, amounts = pick([0, 1, 2]), [length * pick([5, 20, 90]) for _ in range(count)]
        edges = [self.month(first + n * length, shift) for n in range(count + 1)]
        (limit, keys), overage = self._limit(), pick([None, None, 150, 120])
        table = {"name": name, "start": edges[0], "end": edges[-1], "amount": amounts, **keys}
        table |= {"per": per} if per else {}
        table |= {"overage": f"{overage}%"} if overage else {}
        terms = {"limit": limit, "overage": overage and Fraction(overage, 100), "is_free": False}
        terms["is_commitment"] = True
        table["invoice"] = pick(["as_used", "as_used", "upfront", "monthly", "quarterly"])
        if table["invoice"] == "as_used":
            # Of two, the one that ends sooner counts first, so their ends must differ.
            if any(credit.is_postpaid for credit in self.credits):
                return
            terms["is_postpaid"] = True
        else:
            table["priority"] = terms["priority"] = self.priorities.pop()
            table["price"] = sum(amounts) - pick([0, 0, 7])
            table["rollover"] = f"{pick([0, 10, 10, 100])}%"
            self.sold += table["price"]
        steps = [Credit(Fraction(n), *edges[k : k + 2], **terms) for k, n in enumerate(amounts)]
        share = Fraction(int(table.get("rollover", "0%")[:-1]), 100)
        if self.commitments and share:  # the other might pass for its renewal
            share, table["rollover"] = 0, "0%"
        others = (its for its in self.commitments if its.get("rollover", "0%") != "0%")
        if any(other["end"] == table["start"] for other in others):
            self.sold -= table.get("price", 0)
            return
        for step, later in zip(steps, steps[1:] if share else (), strict=False):
            rolling = terms | {"overage": None, "is_rollover": True}
            step.rolls_into = Credit(Fraction(0), later.start, later.end, **rolling)
            step.most_rolled = step.amount * share
            self.credits.append(step.rolls_into)
        self.credits += steps
        self.commitments.append(table)

    def _grant(self):
        """With the options of `prepaid.add`. It comes, and may go, just after a month's close."""
        pick, (limit, keys) = self.chance.choice, self._limit()
        added, size = pick(range(6)), pick([25, 60, 200])
        end = self.month(added + pick([2, 4, 9]), days=pick([0, 14]) * self.is_cut)
        credit = Credit(Fraction(size), self.month(added), end, self.priorities.pop(), limit)
        credit.is_free, credit.added = pick([False, True]), self.month(added)
        if credit.priority != 50 and pick([False, True]):
            credit.revoked = self.month(added + 1)
        options = {"amount": size, "start": credit.start, "expires": end, "free": credit.is_free}
        options |= {"children" if key == "child" else key: value for key, value in keys.items()}
        if self.in_credits and credit.is_free and not self.has_support:
            credit.in_credits, credit.limit = True, limit or ("usage",)
            credit.amount *= 1 - Fraction(self.discount, 100)
            options |= {"amount": None, "credits": size * 4}
        self.credits.append(credit)
        return credit, options | {"priority": credit.priority}

    def toml(self):
        unit = int(self.price.unit) * (4 if self.in_credits else 1)
        price = {"meter": "units", "price": unit}
        if self.price.bound:
            tiers = [{"up_to": self.price.bound, "price": unit}, {"price": str(unit / 2)}]
            price = {"meter": "units", "model": "graduated", "tiers": tiers}
        price |= {"included": self.price.included} if self.price.included else {}
        plan = {"prices": [price]}
        plan |= {"minimum": self.minimum} if self.minimum else {}
        plan |= {"fee": self.fee} if self.fee else {}
        plan |= {"fee_timing": "advance"} if self.is_in_advance else {}
        plan |= {"credit_rate": "0.25"} if self.in_credits else {}
        if self.plan_credit is not None:
            plan["credit"] = {"amount": 20, "rollover": self.plan_credit}
        term = {"start": self.month(0), "end": self.month(MONTHS)}
        held = [{"plan": "main", "discount": f"{self.discount}%", **term}]
        held += [{"plan": "support", **term}] * self.has_support
        acme = {"subscriptions": held, "commitments": self.commitments, "pooled": self.pooled}
        customers = {name: {"parent": "acme"} for name in self.children}
        if self.moves_at:
            customers["us"]["parent_changes"] = [{"at": self.moves_at, "parent": "globex"}]
            customers["globex"] = {"subscriptions": [{"plan": "plain", **term}]}
        meter = {"aggregation": "sum", "value": "units", "dimensions": ["model"]}
        support = {"interval": "quarter", "prices": [{"meter": "tickets", "price": 3}]}
        plans = {"main": plan, "support": support}
        plans["plain"] = {"prices": [{"meter": "units", "price": 1}]}
        return tomli_w.dumps(
            {
                "policy": self.policy,
                "meters": {
                    "units": {"event": "use", **meter},
                    "tickets": {"event": "ticket", **meter},
                },
                "plans": {
                    name: {"currency": self.currency, **keys} for name, keys in plans.items()
                },
                "customers": {"acme": acme | self.customer, **customers},
            }
        )
