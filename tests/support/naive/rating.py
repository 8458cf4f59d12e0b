"""What a period costs, before grants and tax."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from fractions import Fraction
from itertools import chain, groupby, pairwise

from naive.arithmetic import percent, rounded, seconds, shared_out
from naive.pricing import Rate, cost, dates_of, factors, override_for, rate_for
from naive.quantities import area, by_series, quantity
from naive.terms import PLACES, Plan

LEVELS = ("max", "min", "avg", "latest", "percentile")


@dataclass(frozen=True)
class Slice:
    start: datetime
    end: datetime
    plan: Plan
    discount: int
    overrides: tuple  # those that hold

    @property
    def length(self):
        return seconds(self.start, self.end)

    def ahead(self):
        return replace(
            self, plan=self.plan.ahead(), overrides=self.overrides * bool(self.plan.seats)
        )

    def rates(self, meter, values):
        """From when, until when, and at what rate a series is priced."""
        steps = cut([self], dates_of(self.plan, [meter]))
        rates = [rate_for(self.plan, self.overrides, meter, values, step.start) for step in steps]
        for rate, pairs in groupby(zip(steps, rates, strict=True), key=lambda pair: pair[1]):
            alike = [step for step, _ in pairs]
            yield alike[0].start, alike[-1].end, rate


def cut(slices, times):
    return [
        replace(part, start=start, end=end)
        for part in slices
        for start, end in pairwise(
            sorted({part.start, part.end, *(at for at in times if part.start < at < part.end)})
        )
    ]


class Rating:
    """`whole` is the length of the calendar's period, which the slices may not fill."""

    def __init__(self, slices, whole, events):
        self.slices, self.whole, self.events = slices, whole, events
        self.start, self.end = slices[0].start, slices[-1].end
        self.places = PLACES[slices[0].plan.currency]
        self.lines = [self.usage_lines(part) for part in slices]
        self.before_discount = [
            self.money(one.plan.fee * self.share(one)) + sum(line[2] for line in lines)
            for one, lines in zip(slices, self.lines, strict=True)
        ]
        self.by_proration = defaultdict(Fraction)  # by slice, after the cap
        self.capped = sum(map(self.cap, {(part.plan.fee, part.plan.prices) for part in slices}))
        by_rate = defaultdict(Fraction)
        for one, amount in zip(slices, self.before_discount, strict=True):
            by_rate[one.discount] += amount
        self.discounts = {rate: self.money(percent(one, rate)) for rate, one in by_rate.items()}
        self.amount = sum(by_rate.values()) - sum(self.discounts.values())
        if least := sum(part.plan.minimum * self.share(part) for part in slices):
            self.amount = max(self.amount, self.money(least))

    def money(self, amount):
        return rounded(amount, self.places)

    @property
    def usage_in_all(self):
        """Charges and credits alike, by their size."""
        return sum(abs(amount) for lines in self.lines for _, _, amount, _ in lines)

    def share(self, one):
        return one.length / self.whole

    def weight(self, one):
        return one.length / seconds(self.start, self.end)

    def measure(self, meter, events, until):
        return quantity(meter, events, self.start, until, self.whole)

    def usage_lines(self, part, whole_allowance=False):
        """Each as its meter, quantity, amount and rate."""
        lines = []
        for meter in part.plan.meters:
            for sharing in self.usage_by_price(part, meter).values():
                for rate, used, amount in self.lines_of(part, meter, sharing, whole_allowance):
                    amount = self.money(amount * rate.factor)
                    lines += [(meter.name, used, amount, rate)] * bool(used or amount)
        return lines

    def priced(self, meter):
        """Usage that has no price in its own slice is left out of the other slices too."""
        events = [*filter(meter.reads, self.events)]
        if meter.is_carried:
            return events
        return [
            event
            for event in events
            for part in self.slices
            if part.start <= event.at < part.end
            and rate_for(part.plan, part.overrides, meter, meter.values_of(event), event.at)
        ]

    def usage_by_price(self, part, meter):
        """By price, then by line, then by the time for which that line prices them: events."""
        own = [price for price in part.plan.prices if price.meter == meter]
        found = defaultdict(dict, {(price, ()): {} for price in own})
        for values, series in by_series(meter, self.priced(meter)).items():
            is_used = any(self.start <= event.at < self.end for event in series)
            if is_used or self.measure(meter, series, self.end):
                for since, until, rate in part.rates(meter, values):
                    if rate:
                        spans = found[rate.price, rate.origin].setdefault(rate, defaultdict(list))
                        spans[since, until] += series
        for price in own:
            if not price.size and not found[price, ()]:  # it may charge for no usage
                applied = factors(
                    [rule for rule in part.plan.multipliers_for(meter) if not rule.by], meter, ()
                )
                rate = Rate(price, (), applied, override_for(part.overrides, meter, ()))
                found[price, ()][rate] = {}
        return found

    def lines_of(self, part, meter, sharing, whole_allowance):
        """The rate, quantity and amount of the lines that share a price, before any factor."""
        used = {rate: self.used_in(part, meter, spans) for rate, spans in sharing.items()}
        events = [event for spans in sharing.values() for event in chain(*spans.values())]
        in_all = sum(used.values())
        for rate in sharing:
            price = rate.agreed
            if meter.is_additive and price.model == "unit" and not price.included:
                yield rate, used[rate], cost(price, used[rate])
                continue
            share = Fraction(used[rate], in_all) if in_all else Fraction(1, len(used))
            together = self.used(meter, events, part.start, part.end)
            amount = self.slice_pays(part, price, events, whole_allowance)
            yield rate, rounded(share * together, 12), share * amount

    def used_in(self, part, meter, spans):
        """Where no tiers run on from an earlier slice, a line's level is rounded only once."""
        tiered = [price.meter for price in part.plan.prices]
        tiered += [override.meter for override in part.overrides if override.tiers]
        if meter in tiered or not meter.is_carried:
            return sum(self.used(meter, events, *span) for span, events in spans.items())
        areas = (
            area(meter, series, *span)
            for span, events in spans.items()
            for series in by_series(meter, events).values()
        )
        return rounded(sum(areas) / self.whole, 12)

    def used(self, meter, events, since, until):
        if meter.aggregation in LEVELS:
            return self.measure(meter, events, self.end)
        return self.measure(meter, events, until) - self.measure(meter, events, since)

    def slice_pays(self, one, price, events, whole_allowance):
        edges, place = [self.start, *(part.end for part in self.slices)], self.slices.index(one)
        running = [self.measure(price.meter, events, edge) for edge in edges]
        if price.meter.aggregation in LEVELS:
            q = max(running[-1] - price.included, 0) if price.included else running[-1]
            return cost(price, q) * self.weight(one)
        brought = [self.brings(part, price) for part in self.slices]
        pool = max(rounded(sum(brought), 12), price.included * whole_allowance)
        drawing, outside, paid = 0, 0, [0]
        for allowance, (before, after) in zip(brought, pairwise(running), strict=True):
            drawing += (after - before) * bool(allowance)
            outside += (after - before) * (not allowance)
            paid.append(max(drawing - pool, 0) + outside)
        before, after = paid[place], paid[place + 1]
        if price.model != "volume":
            return cost(price, after) - cost(price, before) + cost(price, 0) * self.weight(one)
        even = paid[-1] == 0 or paid != sorted(paid)
        part = self.weight(one) if even else Fraction(after - before) / paid[-1]
        return cost(price, paid[-1]) * part

    def brings(self, one, price):
        if price.is_listed:
            return 0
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
        minimum = self.money(last.plan.minimum / percent(1, 100 - last.discount))
        most = last.plan.fee + sum(usage.values())
        most = max(most, minimum) if minimum else most
        over = max(sum(self.before_discount[n] for n in alike) - most, 0)
        for place, part in shared_out(over, lost, self.places).items():
            self.before_discount[place] -= part
            self.by_proration[alike[place]] = lost[place] - part
        return over

    def amounts_by_line(self):
        amounts = {}
        for place, (part, lines) in enumerate(zip(self.slices, self.lines, strict=True)):
            about = place, part.plan.name
            if part.plan.fee:
                amounts[about, part.plan.fee] = self.money(part.plan.fee * self.share(part))
            amounts |= {(about, rate): amount for _, _, amount, rate in lines}
        discounts = [part.discount for part in self.slices]
        for rate, off in self.discounts.items():
            if off:
                amounts["discount", discounts.index(rate)] = off
        return amounts

    def fees_by_plan(self):
        """Of a period that has nothing but fees and seats."""
        parts = defaultdict(Fraction)
        for part, amount in zip(self.slices, self.before_discount, strict=True):
            if part.plan.fee or part.plan.seats:
                parts[part.plan.name] += percent(amount, 100 - part.discount)
        parts = {plan: self.money(amount) for plan, amount in parts.items()}
        is_divisible = any(parts.values()) and min(parts.values()) >= 0
        return shared_out(self.amount, parts, self.places) if is_divisible else parts

    def ahead(self):
        return Rating([part.ahead() for part in self.slices], self.whole, self.events)

    def with_fees(self, plan):
        """By slice, net: what is billed in advance, and the other usage that counts with it."""
        ahead = self.ahead()
        for part, alone, amount in zip(
            self.slices, ahead.slices, ahead.before_discount, strict=True
        ):
            if part.plan.name == plan:
                prorated = self.by_proration[part] - ahead.by_proration[alone]
                net = percent(1, 100 - part.discount)
                yield part.end, amount * net, prorated * net if alone.plan.fee else 0

    def fee_of(self, plan, fee, times, edges):
        """With the usage that only a prorated allowance makes billable, and how it is earned."""
        fee += self.money(sum(prorated for _, _, prorated in self.with_fees(plan)))
        if not (times := [at for at in times if self.start < at < self.end]):
            return fee, {}
        finer = Rating(cut(self.slices, [*times, *edges]), self.whole, self.events)
        parts = {end: amount + prorated for end, amount, prorated in finer.with_fees(plan)}
        whole = sum(parts.values()) or 1
        return fee, {
            at: self.money(fee * sum(parts[end] for end in parts if end <= at) / whole)
            for at in times
        }

    def earned_by(self, times, edges):
        """As if the plan changed to itself at each time. What no slice has goes by time."""
        if not (times := [at for at in times if self.start < at < self.end]):
            return {}
        finer = Rating(cut(self.slices, [*times, *edges]), self.whole, self.events)
        parts = {
            one: percent(amount, 100 - one.discount)
            for one, amount in zip(finer.slices, finer.before_discount, strict=True)
        }
        rest = self.amount - sum(parts.values())
        return {
            at: self.money(
                sum(parts[part] + rest * self.weight(part) for part in parts if part.end <= at)
            )
            for at in times
        }

    def unreadable_levels(self, meter):
        """For each series whose level cannot be carried into the period, an event that is why."""
        earlier = [event for event in self.events if meter.takes(event) and event.at < self.start]
        found = []
        for series in by_series(meter, earlier).values() if meter.is_carried else ():
            series.sort(key=lambda event: (event.at, not meter.reads(event)))
            needed = series if meter.aggregation == "running_level" else series[-1:]
            found += [event for event in needed if not meter.reads(event)][-1:]
        return found

    def unpriced(self, part, meter):
        """Each series that has a quantity and no price, and from when and until when."""
        for values, series in by_series(meter, filter(meter.reads, self.events)).items():
            for since, until, rate in part.rates(meter, values):
                if not rate and quantity(meter, series, since, until, self.whole):
                    yield series, since, until

    def left_out(self):
        """By reason and then by meter: the events that cannot be read, or that need a price."""
        found = {"unreadable": defaultdict(list), "unpriced": defaultdict(list)}
        for part in self.slices:
            for meter in part.plan.meters:
                taken = [event for event in self.events if meter.takes(event)]
                inside = [it for it in taken if part.start <= it.at < part.end]
                for event in (it for it in inside if not meter.reads(it)):
                    found["unreadable"][meter].append(event)
                for series, since, until in self.unpriced(part, meter):
                    found["unpriced"][meter] += [
                        event for event in series if since <= event.at < until
                    ]
        for meter in {meter for part in self.slices for meter in part.plan.meters}:
            if carried := self.unreadable_levels(meter):
                found["unreadable"][meter] += carried
        return {reason: by_meter for reason, by_meter in found.items() if by_meter}
