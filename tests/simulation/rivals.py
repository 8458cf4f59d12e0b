"""Two simpler pipelines on the same history, each right in all but one thing."""

from collections import defaultdict

import naive


class Rivals:
    def __init__(self, models):
        self._models, self._repeats, self._seen = models, defaultdict(list), set()
        self._known_at_close = {}

    def deliver(self, customer, event):
        keys = {(customer, key) for key in event.keys()}  # noqa: SIM118
        if keys & self._seen:
            self._repeats[customer].append(event)
        self._seen |= keys

    def pass_time(self, now):
        """The clock closes a period at the first step six hours past its end, on what has come."""
        for name, model in self._models.items():
            start = model.terms.start
            while start != model.terms.end:
                end = model.month_of(start)[1]
                end = min(end, model.terms.end or end)
                if end + naive.GRACE > now:
                    break
                if (name, start) not in self._known_at_close:
                    self._known_at_close[name, start] = model.every_standing()
                start = end

    def misbilled(self):
        """Against what punctual invoices would have charged, before grants and tax."""
        found = dict.fromkeys(["right", "by the clock", "with repeats"], 0)
        for name, model in self._models.items():
            events = model.every_standing()
            for period in model.closed:
                right = model.rate(period, events)
                found["right"] += right
                in_time = self._known_at_close[name, period.start]
                found["by the clock"] += abs(model.rate(period, in_time) - right)
                found["with repeats"] += abs(
                    model.rate(period, events + self._repeats[name]) - right
                )
        return found
