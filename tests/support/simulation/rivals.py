"""Two simpler pipelines on the same history, each right in all but one thing."""

from collections import defaultdict

from naive.model import GRACE


class Rivals:
    def __init__(self, models):
        self._models, self._repeats, self._seen = models, defaultdict(list), set()
        self._known = []  # each step's time, and the events that then stood

    def deliver(self, customer, event):
        keys = {(customer, key) for key in event.keys()}  # noqa: SIM118
        if keys & self._seen:
            self._repeats[customer].append(event)
        self._seen |= keys

    def pass_time(self, now):
        self._known.append(
            (now, {name: model.every_standing() for name, model in self._models.items()})
        )

    def _at_close(self, name, period):
        """The clock closes a period at the first step six hours past its end, on what has come."""
        return next(events[name] for now, events in self._known if period.end + GRACE <= now)

    def misbilled(self):
        """Against what punctual invoices would have charged, before grants and tax."""
        found = dict.fromkeys(["right", "by the clock", "with repeats"], 0)
        for name, model in self._models.items():
            events = model.every_standing()
            for period in model.closed:
                right = period.rate(events).amount
                found["right"] += right
                found["by the clock"] += abs(
                    period.rate(self._at_close(name, period)).amount - right
                )
                found["with repeats"] += abs(
                    period.rate(events + self._repeats[name]).amount - right
                )
        return found
