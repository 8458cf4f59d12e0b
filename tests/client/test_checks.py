import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest

from meterbook import Refused
from meterbook.client import Client
from scenario import catalog, time
from served import eventually, stub

ALLOWED = 200, b'{"allowed": true, "as_of": "2026-03-20T00:00:00Z"}'


def check(client, when_unreachable="raise", **more):
    return client.check("acme", when_unreachable=when_unreachable, timeout=60, **more)


def test_a_reservation_ends_with_its_event_or_its_release(site):
    site.shop.terms(catalog(plan="spend_limit = 10"))
    key = site.key("gateway", "api")
    with Client(
        site.url, key, spool=None, flush_seconds=3_600, clock=lambda: site.shop.now
    ) as client:
        first = check(client, reserve=Decimal(6), request_id="a", expires_in=timedelta(seconds=90))
        assert (first.allowed, first.reserved_until) == (True, time("03-20T00:01:30"))
        second = check(client, reserve="6.00", request_id="b")
        assert (second.allowed, second.reason, second.remaining) == (False, "spend_limit", 4)
        assert site.shop.sources.producers() == []

        client.track("acme", "use", {"units": "2.5"}, request_id="a")
        eventually(lambda: check(client).remaining == Decimal("7.50"))
        assert check(client, reserve="6.00", request_id="b")
        assert [client.release("acme", "b", timeout=60) for _ in range(2)] == [True, False]
        assert check(client).remaining == Decimal("7.50")


def test_a_mistake_is_never_allowed(site):
    for key in ("mb_unknown", site.key("ingest")):
        with Client(site.url, key, spool=None) as client, pytest.raises(Refused, match=r"40[13]"):
            check(client, "allow")


def test_the_choice_for_an_outage_must_be_one_of_the_three():
    with stub(lambda *_: ALLOWED) as url, Client(url, "key", spool=None) as client:
        with pytest.raises(Refused, match="when_unreachable"):
            check(client, "Allow")
        assert check(client, "deny")


def test_a_dropped_connection_is_tried_once_more():
    answers = [None, ALLOWED]
    with stub(lambda *_: answers.pop(0)) as url, Client(url, "key", spool=None) as client:
        assert check(client, "deny")


def test_checks_from_several_threads_do_not_wait_for_each_other():
    together = threading.Barrier(4, timeout=60)

    def answer(*_):
        together.wait()
        return ALLOWED

    with (
        stub(answer) as url,
        Client(url, "key", spool=None) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        assert all(pool.map(check, [client] * 4))
