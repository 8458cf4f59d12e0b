"""Requests to Stripe: throttled, retried, and made once."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import cached_property
from itertools import count
from threading import Lock
from typing import Any

import stripe

from meterbook.core.instants import system_clock, to_micros
from meterbook.integrations.payments.processor import Failed, Unreachable
from meterbook.invoicing.documents.invoice import Invoice

KEY, URL = "METERBOOK_STRIPE_KEY", "METERBOOK_STRIPE_URL"
# Left to the SDK, the version would change with each upgrade, and with it what amounts mean.
API_VERSION = "2026-12-16.endive"
# The keys of our metadata.
NUMBER, CHECKSUM, LINE = "meterbook_number", "meterbook_checksum", "meterbook_line"
TURN, HELD, ADJUSTMENT = "meterbook_turn", "meterbook_held", "meterbook_adjustment"

_BETWEEN_REQUESTS = 0.05  # seconds; a sandbox, and any one endpoint, takes 25 a second
_BACKOFF = (0.5, 1, 2, 4, 8)

Object = dict[str, Any]


class _KeyUsed(Exception):
    """Stripe did nothing: it had seen the idempotency key before."""


class Client:
    def __init__(self, key: str, url: str | None) -> None:
        self._key, self._url, self._turn, self._next_at = key, url, Lock(), 0.0
        self.now = system_clock()  # by Stripe's clock, once it has answered

    @cached_property
    def api(self) -> Any:
        # The SDK has a host of its own for each of these.
        hosts = ("api", "connect", "files", "meter_events")
        addresses: Any = dict.fromkeys(hosts, self._url) if self._url else {}
        return stripe.StripeClient(
            self._key, base_addresses=addresses, stripe_version=API_VERSION, max_network_retries=0
        ).v1

    def once(
        self,
        name: str,
        look: Callable[[], Object | None],
        create: Callable[..., Object],
        has_looked: bool = False,
    ) -> Object:
        """Stripe forgets keys, so look first. It replays failures, so go on to the next key.

        Every run tries the same keys in the same order, which keeps two at once from both creating.
        """
        attempts = count()
        while True:
            if ((attempt := next(attempts)) or not has_looked) and (found := look()):
                return found
            try:
                return create(key=f"meterbook-{name}-{attempt}")
            except _KeyUsed:
                continue

    def invoice(self, invoice_id: str, **asked: object) -> Object | None:
        return self.call(self.api.invoices.retrieve, invoice_id, asked, may_be_missing=True) or None

    def listed(self, api: Any, *parent: str, **wanted: object) -> Iterator[Object]:
        """The newest first. The SDK's own paging would go round the throttle."""
        while True:
            page = self.call(api.list, *parent, {**wanted, "limit": 100})
            yield from page["data"]
            if not page["has_more"]:
                return
            wanted["starting_after"] = page["data"][-1]["id"]

    def call(
        self,
        method: Any,
        *arguments: object,
        key: str | None = None,
        may_be_missing: bool = False,
    ) -> Object:
        pauses = iter(_BACKOFF)
        while True:
            self._wait_for_turn()
            try:
                answer = method(*arguments, options={"idempotency_key": key} if key else {})
            except stripe.StripeError as error:
                is_used = isinstance(error, stripe.IdempotencyError) and error.http_status != 409
                if key and (is_used or _header(error.headers, "idempotent-replayed")):
                    raise _KeyUsed from None
                if may_be_missing and error.http_status == 404:
                    return {}
                if error.http_status not in (None, 409, 429) or not (pause := next(pauses, 0)):
                    raise _explained(error) from None
                time.sleep(pause * random.uniform(0.5, 1))
                continue
            headers = answer.last_response.headers
            # What it made may since have been deleted.
            if key and _header(headers, "idempotent-replayed"):
                raise _KeyUsed
            if date := _header(headers, "date"):
                self.now = parsedate_to_datetime(date)
            return dict(answer.last_response.data)

    def _wait_for_turn(self) -> None:
        with self._turn:
            time.sleep(max(self._next_at - time.monotonic(), 0))
            self._next_at = time.monotonic() + _BETWEEN_REQUESTS


def _header(headers: Mapping[str, str] | None, name: str) -> str | None:
    return next((value for its, value in (headers or {}).items() if its.lower() == name), None)


def _explained(error: stripe.StripeError) -> Failed:
    if error.http_status is None:
        return Unreachable("Stripe cannot be reached")
    if error.http_status == 401:  # its message would quote the key
        return Unreachable(f"Stripe does not take the key in {KEY}")
    kind = Unreachable if error.http_status in (403, 429) else Failed
    return kind(f"Stripe answered {error.http_status}: {str(error.user_message)[:300]}")


def marks(invoice: Invoice) -> dict[str, str]:
    return {NUMBER: str(invoice.number), CHECKSUM: invoice.checksums.basis}


def mark(stripe_object: Object, name: str) -> str:
    return str((stripe_object.get("metadata") or {}).get(name, ""))


def step_of(invoice: Invoice, step: str) -> str:
    return f"{invoice.checksums.basis[:32]}-{step}"


def seconds(instant: datetime) -> int:
    return to_micros(instant) // 1_000_000


def made(since: datetime | None) -> dict[str, Any]:
    """With a day to spare, for clocks that differ."""
    return {"created": {"gte": seconds(since - timedelta(days=1))}} if since else {}
