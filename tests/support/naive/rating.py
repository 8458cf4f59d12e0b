"""What a period costs, before grants and tax."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from fractions import Fraction
from itertools import pairwise

from naive.arithmetic import percent, rounded, seconds, shared_out
from naive.terms import Plan

LEVELS = ("max", "min", "avg", "latest")


@dataclass(frozen=True)
class Slice:
    start: datetime
    end: datetime
    plan: Plan
    discount: int

    @property
    def length(self):
        return seconds(self.start, self.end)

    def discounted(self, amount):
        return rounded(percent(amount, 100 - self.discount))


def cut(slices, times):
    return [
        replace(part, start=start, end=end)
        for part in slices
        for start, end in pairwise(
            sorted({part.start, part.end, *(at for at in times if part.start < at < part.end)})
        )
    ]


def area(series, start, end):
    times = sorted({start, end, *(one.at for one in series if start < one.at < end)})
    return sum(
        max(((one.at, one.units) for one in series if one.at <= since), default=(0, 0))[1]
        * seconds(since, until)
        for since, until in pairwise(times)
    )


def quantity(meter, events, start, end, whole):
    events = [event for event in events if meter.reads(event)]
    if meter.aggregation == "time_weighted":
        series = defaultdict(list)
        for event in events:
            series[meter.by_size and event.size].append(event)
        return rounded(sum(area(one, start, end) for one in series.values()) / whole, 12)
    if not (inside := [event for event in events if start <= event.at < end]):
        return Fraction(0)
    units = [one.units for one in inside]
    return {
        "sum": lambda: sum(units),
        "count": lambda: len(units),
        "unique_count": lambda: len({one.user for one in inside}),
        "max": lambda: max(units),
        "min": lambda: min(units),
        "avg": lambda: rounded(sum(units) / len(units), 12),
        "latest": lambda: max((one.at, one.units) for one in inside)[1],
    }[meter.aggregation]()


def cost(price, q):
    """The four prices that `histories.PRICES` writes, each times its scale."""
    if price.model == "unit":
        return price.scale * q * Fraction(1, 3)
    q = max(q, 0)
    if price.model == "package":
        return price.scale * 4 * math.ceil(Fraction(q, 5))
    if price.model == "volume":
        return price.scale * (q * 2 + 1 if q <= 20 else q)
    return price.scale * (3 + min(q, 3) * 2 + (1 + (q - 3) * Fraction(1, 2) if q > 3 else 0))


class Rating:
    """`whole` is the length of the calendar's period, which the slices may not fill."""

    def __init__(self, slices, whole, events):
        self.slices, self.whole, self.events = slices, whole, events
        self.start, self.end = slices[0].start, slices[-1].end
        self.lines = [self.usage_lines(part) for part in slices]
        self.before_discount = [
            rounded(one.plan.fee * self.share(one)) + sum(amount for *_, amount in lines)
            for one, lines in zip(slices, self.lines, strict=True)
        ]
        self.by_proration = defaultdict(Fraction)  # by slice, after the cap
        self.capped = sum(map(self.cap, {(part.plan.fee, part.plan.prices) for part in slices}))
        by_rate = defaultdict(Fraction)
        for one, amount in zip(slices, self.before_discount, strict=True):
            by_rate[one.discount] += amount
        self.amount = sum(one - rounded(percent(one, rate)) for rate, one in by_rate.items())
        if least := sum(part.plan.minimum * self.share(part) for part in slices):
            self.amount = max(self.amount, rounded(least))

    def share(self, one):
        return one.length / self.whole

    def weight(self, one):
        return one.length / seconds(self.start, self.end)

    def measure(self, meter, events, until):
        return quantity(meter, events, self.start, until, self.whole)

    def usage_lines(self, one, whole_allowance=False):
        """Each as its meter, quantity and amount."""
        lines = []
        for price in one.plan.prices:
            meter = price.meter
            events = [
                event for event in self.events if one.plan.price_for(meter, event.size) == price
            ]
            matched = any(
                meter.reads(event) and self.start <= event.at < self.end for event in events
            )
            if matched or not price.size or self.measure(meter, events, self.end):
                used, amount = self.slice_pays(one, price, events, whole_allowance)
                lines += [(meter.name, used, rounded(amount))] * bool(used or rounded(amount))
        return lines

    def slice_pays(self, one, price, events, whole_allowance):
        edges, place = [self.start, *(part.end for part in self.slices)], self.slices.index(one)
        running = [self.measure(price.meter, events, edge) for edge in edges]
        if price.meter.aggregation in LEVELS:
            q = max(running[-1] - price.included, 0) if price.included else running[-1]
            return running[-1], cost(price, q) * self.weight(one)
        brought = [self.brings(part, price) for part in self.slices]
        pool = max(rounded(sum(brought), 12), price.included * whole_allowance)
        drawing, outside, paid = 0, 0, [0]
        for allowance, (before, after) in zip(brought, pairwise(running), strict=True):
            drawing += (after - before) * bool(allowance)
            outside += (after - before) * (not allowance)
            paid.append(max(drawing - pool, 0) + outside)
        before, after, used = paid[place], paid[place + 1], running[place + 1] - running[place]
        if price.model != "volume":
            return used, cost(price, after) - cost(price, before) + cost(price, 0) * self.weight(
                one
            )
        even = paid[-1] == 0 or paid != sorted(paid)
        part = self.weight(one) if even else Fraction(after - before) / paid[-1]
        return used, cost(price, paid[-1]) * part

    def brings(self, one, price):
        same = (it for it in one.plan.prices if (it.meter, it.size) == (price.meter, price.size))
        prorated = one.plan.fee and one.plan.prorates and price.meter.aggregation != "unique_count"
        return sum(it.included for it in same) * (self.share(one) if prorated else self.weight(one))

    def cap(self, fee_and_prices):
        """Part of a period on a plan never costs more than the whole. Gives what it takes off."""
        alike = {
            place: part
            for place, part in enumerate(self.slices)
            if (part.plan.fee, part.plan.prices) == fee_and_prices
            and part.plan.fee
            and part.plan.prorates
            and any(price.included for price in part.plan.prices)
            and self.share(part) < 1
        }
        usage = {
            n: sum(line[2] for line in self.usage_lines(one, True)) for n, one in alike.items()
        }
        lost = {n: max(sum(it[2] for it in self.lines[n]) - usage[n], 0) for n in alike}
        if not any(lost.values()):
            return 0
        last = alike[max(alike)]
        minimum = rounded(last.plan.minimum / percent(1, 100 - last.discount))
        most = last.plan.fee + sum(usage.values())
        most = max(most, minimum) if minimum else most
        over = max(sum(self.before_discount[n] for n in alike) - most, 0)
        for place, part in shared_out(over, lost).items():
            self.before_discount[place] -= part
            self.by_proration[alike[place]] = lost[place] - part
        return over

    def fees_by_plan(self):
        """Of a period that has nothing but fees."""
        parts = defaultdict(Fraction)
        for one, fee in zip(self.slices, self.before_discount, strict=True):
            if one.plan.fee:
                parts[one.plan.name] += one.discounted(fee)
        return shared_out(self.amount, parts) if parts else {}

    def fee_of(self, plan, fee, times, month_ends):
        """With the usage that only a prorated allowance makes billable, and how it is earned."""
        own = (part for part in self.slices if part.plan.name == plan)
        fee += rounded(sum(percent(self.by_proration[it], 100 - it.discount) for it in own))
        if not (times := [at for at in times if self.start < at < self.end]):
            return fee, {}
        finer = Rating(cut(self.slices, [*times, *month_ends]), self.whole, self.events)
        parts = {
            part.end: percent(
                rounded(part.plan.fee * self.share(part)) + finer.by_proration[part],
                100 - part.discount,
            )
            for part in finer.slices
            if part.plan.name == plan
        }
        whole = sum(parts.values()) or 1
        return fee, {
            at: rounded(fee * sum(parts[end] for end in parts if end <= at) / whole) for at in times
        }

    def earned_by(self, times, month_ends):
        """As if the plan changed to itself at each time. What no slice has goes by time."""
        if not (times := [at for at in times if self.start < at < self.end]):
            return {}
        finer = Rating(cut(self.slices, [*times, *month_ends]), self.whole, self.events)
        parts = {
            one: percent(amount, 100 - one.discount)
            for one, amount in zip(finer.slices, finer.before_discount, strict=True)
        }
        rest = self.amount - sum(parts.values())
        return {
            at: rounded(
                sum(parts[part] + rest * self.weight(part) for part in parts if part.end <= at)
            )
            for at in times
        }

    def unreadable_levels(self, meter):
        """The last report of each series before the period, where that cannot be read."""
        earlier = [event for event in self.events if meter.takes(event) and event.at < self.start]
        earlier.sort(key=lambda it: (it.at, not meter.reads(it)))
        last = {meter.by_size and it.size: it for it in earlier}.values()
        return [it for it in last if meter.aggregation == "time_weighted" and not meter.reads(it)]

    def left_out(self):
        """By reason and then by meter: the events that cannot be read, or that need a price."""
        found = {"unreadable": defaultdict(list), "unpriced": defaultdict(list)}
        for part in self.slices:
            for meter in part.plan.meters:
                taken = [event for event in self.events if meter.takes(event)]
                inside = [it for it in taken if part.start <= it.at < part.end]
                for event in (it for it in inside if not meter.reads(it)):
                    found["unreadable"][meter].append(event)
                for size in {it.size for it in taken if not part.plan.price_for(meter, it.size)}:
                    series = [it for it in taken if it.size == size]
                    if quantity(meter, series, part.start, part.end, self.whole):
                        found["unpriced"][meter] += [
                            it for it in inside if it.size == size and meter.reads(it)
                        ]
        for meter in {meter for part in self.slices for meter in part.plan.meters}:
            if carried := self.unreadable_levels(meter):
                found["unreadable"][meter] += carried
        return {reason: by_meter for reason, by_meter in found.items() if by_meter}
