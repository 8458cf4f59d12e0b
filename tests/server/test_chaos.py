"""Two servers with their schedulers on one PostgreSQL, and SDK producers, through every fault."""

import random
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import psycopg
import pytest

import chaos_producer
import postgres_server
from scenario import Shop, catalog
from served import Process, eventually, free_port, frozen_with_the_lock

EVERYONE = '[default_subscription]\nplan = "basic"\nstart = 2026-03-01'
PRODUCERS = ("north", "south", "west")


class Balancer(socketserver.ThreadingTCPServer):
    """Passes each connection to one of the servers. While `cutting`, it drops many in mid-flow."""

    daemon_threads, block_on_close = True, False

    def __init__(self, ports):
        super().__init__(("127.0.0.1", 0), None)
        self.ports, self.chance, self.cutting, self.cuts = (
            ports,
            random.Random(15),
            False,
            Counter(),
        )

    def finish_request(self, client, _):
        address = "127.0.0.1", self.chance.choice(self.ports)
        with suppress(OSError), socket.create_connection(address) as server:
            # Five seconds of silence end it, as they would at a proxy.
            while ready := select.select([client, server], [], [], 5)[0]:
                if not (data := ready[0].recv(65_536)):
                    return
                is_request = ready[0] is client
                if self.cutting and self.chance.random() < 0.25:
                    self.cuts["request" if is_request else "answer"] += 1
                    (server if is_request else client).sendall(data[:20])
                    return
                (server if is_request else client).sendall(data)


@contextmanager
def balancing(ports):
    with Balancer(ports) as balancer:
        threading.Thread(target=balancer.serve_forever, daemon=True).start()
        try:
            yield balancer
        finally:
            balancer.shutdown()


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="it sets other processes' limits")
def test_the_bill_is_exact_through_kills_freezes_cuts_and_a_full_disk(postgres, tmp_path):
    ports, producers = [free_port(), free_port()], {}
    with ExitStack() as stack:
        database = stack.enter_context(postgres_server.running(postgres.binaries))
        shop = stack.enter_context(Shop(database.url()))
        shop.terms(catalog('price = "0.07"', more=EVERYONE))
        key = shop.at("05-02").keys.create("api", "ingest").key
        balancer = stack.enter_context(balancing(ports))

        def serve(place):
            return stack.enter_context(Process(shop, tmp_path, port=ports[place]))

        def produce(name):
            url = f"http://127.0.0.1:{balancer.server_address[1]}"
            command = [sys.executable, chaos_producer.__file__, url, key, tmp_path, name]
            producers[name] = stack.enter_context(subprocess.Popen(command))
            stack.callback(producers[name].kill)

        def stored():
            with psycopg.connect(database.url()) as direct:
                return direct.execute("SELECT events FROM head").fetchone()[0]

        def more_is_stored():
            before = stored()
            eventually(lambda: stored() > before, 120)

        def readiness():
            return [server.site.with_key(None).get("/readyz").status_code for server in servers]

        servers = [serve(0), serve(1)]
        for name in PRODUCERS:
            produce(name)
        eventually(lambda: len(shop.sources.producers()) == 3)
        (tmp_path / "go").touch()
        more_is_stored()

        for place, name in enumerate(PRODUCERS[:2]):  # kill -9
            servers[place].kill()
            producers[name].kill()
            producers[name].wait()
            produce(name)
            servers[place] = serve(place)
            more_is_stored()

        balancer.cutting = True
        eventually(lambda: min(balancer.cuts["request"], balancer.cuts["answer"]) >= 3, 120)
        balancer.cutting = False
        with psycopg.connect(database.url()) as direct:
            direct.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE application_name LIKE 'meterbook serve%'"
            )
        more_is_stored()

        servers[0].process.send_signal(signal.SIGSTOP)
        more_is_stored()
        servers[0].process.send_signal(signal.SIGCONT)

        with frozen_with_the_lock(shop, tmp_path) as frozen:
            assert readiness() == [503, 503]
            assert f"process {frozen.pid} " in shop.status().cannot_write
            more_is_stored()  # once PostgreSQL has ended its session
            frozen.send_signal(signal.SIGCONT)
            assert frozen.wait(30) == 3  # it must not claim that its unit was stored

        with database.with_no_room():
            assert readiness() == [503, 503]
        eventually(lambda: readiness() == [200, 200])
        more_is_stored()

        (tmp_path / "stop").touch()
        assert [producer.wait(180) for producer in producers.values()] == [0, 0, 0]
        units = Counter({("acme", 3): 0, ("acme", 4): 0})
        tracked = [(tmp_path / f"{name}.tracked").stat().st_size for name in PRODUCERS]
        for count in tracked:
            for customer, month, used in map(chaos_producer.event, range(count)):
                units[customer, month] += used
        eventually(lambda: len(shop.invoices.list()) >= 16, 120)  # only the schedulers close

        issued = shop.invoices.list()
        assert [invoice.number for invoice in issued] == [f"INV-{n:06}" for n in range(1, 17)]
        assert {
            (invoice.customer, invoice.period_start.month): str(invoice.total) for invoice in issued
        } == {period: f"{used * 7 // 100}.{used * 7 % 100:02}" for period, used in units.items()}
        assert (stored(), shop.unbilled()) == (sum(tracked), [])
        assert shop.verify().mismatches == shop.reconcile().diffs == []
        assert not any(server.logged("request failed") for server in servers)
