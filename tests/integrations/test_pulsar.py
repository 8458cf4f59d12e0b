"""Apache Pulsar itself, through its own client."""

import json
import subprocess
from base64 import b64encode, urlsafe_b64encode
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from hmac import digest
from textwrap import dedent
from threading import Event
from uuid import uuid4

import pulsar
import pytest
from msgspec.structs import replace

import brokers
from brokers import IDLE, consuming, offsets
from certificates import Certificate
from meterbook import Refused, Topic, Unavailable
from meterbook.ingest.deliveries import from_brokers
from meterbook.integrations.pulsar import error_log
from meterbook.integrations.pulsar.subscription import PulsarSubscription
from pulsar_broker import PulsarBroker
from scenario import catalog, outcomes, start, totals, use
from served import eventually

on_a_broker = pytest.mark.streaming

SECRET = bytes(range(32))
TOKENS = "org.apache.pulsar.client.impl.auth.AuthenticationToken"


def token(secret):
    def encoded(part):
        return urlsafe_b64encode(part).rstrip(b"=")

    signed = b".".join(map(encoded, [b'{"alg":"HS256"}', b'{"sub":"meterbook"}']))
    return (signed + b"." + encoded(digest(secret, signed, "sha256"))).decode()


@pytest.fixture(scope="module")
def apache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pulsar")
    settings = {
        "authenticationEnabled": "true",
        "authenticationProviders": (
            "org.apache.pulsar.broker.authentication.AuthenticationProviderToken"
        ),
        "tokenSecretKey": f"data:;base64,{b64encode(SECRET).decode()}",
        "anonymousUserRole": "tests",
        "transactionCoordinatorEnabled": "true",
    }
    certificate = Certificate(folder, "broker")
    with PulsarBroker(folder, settings, certificate) as broker:
        broker.certificate = certificate
        yield broker


class Pulsar:
    """One new topic."""

    def __init__(self, broker, partitions):
        self._broker, self._producers, name = broker, {}, f"usage{uuid4().hex[:8]}"
        self.topic = Topic(broker.address, name, "usage")
        self._path, self._is_partitioned = f"persistent/public/default/{name}", bool(partitions)
        if partitions:
            broker.admin("PUT", f"{self._path}/partitions", partitions)
        self.client = pulsar.Client(broker.address, logger=error_log.logger())

    def close(self):
        self.client.close()

    def _suffix(self, partition):
        return f"-partition-{partition}" * self._is_partitioned

    def admin(self, method, partition, path, body=None):
        suffix = "" if partition is None else self._suffix(partition)
        return self._broker.admin(method, f"{self._path}{suffix}/{path}", body)

    def send(self, partition, *messages, options=(), **how):
        """Several go in one batch, unless the producer's options say otherwise."""
        batching = {"batching_enabled": len(messages) > 1, "batching_max_publish_delay_ms": 60_000}
        name, results = self.topic.name + self._suffix(partition), []
        options = batching | {"block_if_queue_full": True} | dict(options)
        with closing(self.client.create_producer(name, **options)) as producer:
            for message in messages:
                value = brokers.as_bytes(message)
                producer.send_async(value, lambda result, _: results.append(result), **how)
            producer.flush()
        eventually(lambda: results == [pulsar.Result.Ok] * len(messages))

    def ledgers(self, partition):
        return [
            each["ledgerId"] for each in self.admin("GET", partition, "internalStats")["ledgers"]
        ]

    def roll(self, partition):
        """Later messages go in a new ledger."""
        self.admin("PUT", partition, "unload")
        self.ledgers(partition)

    def expire(self, partition):
        """As a time to live would, of all that it has now."""
        self.roll(partition)
        self.admin("POST", partition, "subscription/meterbook/skip_all")
        self.trim_to(partition, 1)

    def trim_to(self, partition, ledgers):
        def is_trimmed():
            self.admin("POST", partition, "trim")
            return len(self.ledgers(partition)) == ledgers

        eventually(is_trimmed)


@pytest.fixture
def new_topic(apache):
    with ExitStack() as stack:
        yield lambda partitions=2: stack.enter_context(closing(Pulsar(apache, partitions)))


@pytest.fixture
def books(lite):
    lite.at("03-20").terms(catalog(more=IDLE))
    return lite


def read(books, topic, **how):
    return books.pulsar.consume(topic.topic, until_end=True, **how)


def billed(books):
    return totals(books.preview())[0]


def powers(start_at, stop):
    return [use(2**n, "03-10") for n in range(start_at, stop)]


@on_a_broker
def test_one_partition_that_is_behind_holds_the_close(lite, new_topic):
    lite.at("04-02").terms(catalog(more="[sources.usage]"))
    topic = new_topic()
    topic.send(0, use(10, "03-10"), use(1, "04-01T07:00"))
    topic.send(1, use(5, "03-20"))
    with consuming(lite, topic):
        eventually(lambda: offsets(lite) == [2, 1])
        assert lite.close().waiting_for == ["usage/1"]
        topic.send(1, use(7, "03-31"), use(1, "04-01T07:00"))
        assert eventually(lambda: totals(lite.close())) == ["22.00"]
    assert lite.reconcile().diffs == []


@on_a_broker
def test_a_partition_is_idle_only_while_a_live_consumer_is_at_its_end(books, new_topic):
    topic = new_topic(3)
    topic.send(0, use(1, "03-10"))
    topic.send(1, *powers(1, 3))
    assert read(books, topic).accepted == 3
    assert books.at("04-05").close().waiting_for == ["usage/0", "usage/1", "usage/2"]
    with consuming(books, topic):
        assert eventually(lambda: totals(books.close())) == ["7.00"]


@on_a_broker
def test_the_command_reads_a_topic_that_is_not_partitioned(books, new_topic, cli):
    topic = new_topic(0)
    said = {"specversion": "1.0", "id": "c", "source": "s", "type": "use", "subject": "acme"}
    properties = {f"ce_{name}": value for name, value in said.items()}
    topic.send(0, use(1, "03-10"), b"{", None, use(2, "03-10"))
    topic.send(0, {"units": 4}, properties=properties | {"ce_time": "2026-03-10T00:00:00Z"})
    name = f"persistent://public/default/{topic.topic.name}"
    command = f"consume --brokers {topic.topic.brokers} --topic {name} --books {books.location}"
    result = cli.at("03-20").json(f"{command} --until-end", 1)
    assert (result["accepted"], result["rejected"], billed(books)) == (3, 1, "7.00")
    (reject,) = books.events.rejected()
    assert (reject.file.partition(",")[0], reject.row) == (f"{topic.topic.name}/0", 1)
    assert cli(f"{command} --until-end").stdout == "Nothing new.\n"


@on_a_broker
def test_it_goes_on_from_the_middle_of_a_batch_after_an_outage_of_the_books(
    books, new_topic, monkeypatch
):
    topic, store, turns = new_topic(), from_brokers.commit, iter([False, True])

    def failing(*given):
        if next(turns, False):
            raise Unavailable("the books are down")
        return store(*given)

    monkeypatch.setattr(from_brokers, "commit", failing)
    topic.send(0, *powers(0, 7))
    with consuming(books, topic, batch=2) as warnings:
        eventually(lambda: offsets(books) == [7, 0])
    assert (warnings, billed(books)) == (["the books are down; trying again"], "127.00")
    assert sum(record.counts.duplicate for record in books.events.imports()) == 0


@on_a_broker
@pytest.mark.parametrize("shop", ["postgresql"], indirect=True)
def test_another_consumer_takes_over_from_one_that_is_killed_in_mid_batch(
    shop, new_topic, tmp_path
):
    shop.at("04-02").terms(catalog())
    topic, events = new_topic(), [use(n, "03-10") for n in range(1, 2_001)]
    dies = dedent("""
        import itertools, os
        from meterbook.ingest.deliveries import from_brokers
        take, turns = from_brokers._take, itertools.count()

        def dying(*given):  # with a batch's events and position stored, and not yet committed
            if (counts := take(*given)).accepted and next(turns) == 3:
                os.kill(os.getpid(), 9)
            return counts

        from_brokers._take = dying
    """)
    command = ["consume", *brokers.arguments(topic.topic, tmp_path), "--batch", "70"]
    for partition in (0, 1):
        topic.send(partition, use(0, "03-10"))
    with start(shop, *command, prelude=dies) as doomed:
        try:
            eventually(lambda: offsets(shop) == [1, 1])
            with consuming(shop, topic) as warnings:
                assert eventually(lambda: warnings) == [
                    "another consumer has the subscription meterbook; waiting"
                ]
                topic.send(0, *events[:1_200], use(0, "04-01T07:00"))
                topic.send(1, *events[1_000:], use(0, "04-01T07:00"))
                assert doomed.wait(90) == -9
                eventually(lambda: offsets(shop) == [1_202, 1_002])
        finally:
            doomed.kill()
    assert totals(shop.close()) == ["2001000.00"]
    counts = [record.counts for record in shop.events.imports()]
    assert (sum(it.accepted for it in counts), sum(it.duplicate for it in counts)) == (2_004, 200)


@on_a_broker
def test_pulsar_drops_what_the_books_have_and_keeps_the_rest(books, new_topic):
    topic = new_topic(1)
    read(books, topic)
    for n in range(3):
        topic.send(0, *powers(n, n + 1))
        topic.roll(0)
    assert read(books, topic).accepted == 3
    topic.send(0, *powers(3, 5))
    topic.roll(0)
    topic.trim_to(0, 3)  # the last that was stored, the one that is unread, and an empty one
    result = read(books, topic)
    assert (outcomes(result), result.lost, billed(books)) == ({"accepted": 2}, [], "31.00")


@on_a_broker
@pytest.mark.parametrize("more", [[], [use(200, "03-10")]], ids=["the last", "and more came"])
def test_expired_messages_stop_their_partition_and_hold_the_close(books, new_topic, more):
    topic = new_topic()
    topic.send(1, use(1, "03-10"))
    assert read(books, topic).accepted == 1
    topic.send(1, use(10, "03-10"))
    topic.expire(1)
    topic.send(1, *more)
    topic.send(0, use(100, "03-10"))
    with consuming(books, topic) as warnings:
        eventually(lambda: warnings and offsets(books) == [1, 1])
        assert "usage/1 has stopped: the last message that was read is gone" in warnings[0]
        books.at("04-04")
        eventually(lambda: books.close().waiting_for == ["usage/1"])
        assert "offsets_lost" in [alert.kind for alert in books.alerts()]
        books.pulsar.accept_loss("usage/1", "written off")
        eventually(lambda: offsets(books) == [1, 1 + len(more)])
        books.at("04-05")
        assert eventually(lambda: totals(books.close())) == ["301.00" if more else "101.00"]


@on_a_broker
def test_a_reader_that_is_moved_past_dropped_messages_notices(books, new_topic):
    topic = new_topic(1)
    with closing(PulsarSubscription(topic.topic, print)) as subscription:
        known = subscription.declare(books.log)
        subscription.join(known, Event().set)
        subscription.start(known.values())
        topic.send(0, use(1, "03-10"))
        batch = from_brokers.validated(eventually(lambda: subscription.read(9, 0.1)), books.now)
        from_brokers.commit(books.log, "usage", batch, from_brokers.Consumed())
        topic.expire(0)
        topic.send(0, use(2, "03-10"))
        taken = []
        eventually(lambda: taken.extend(subscription.read(9, 0.1)) or not subscription.cursors)
        assert (taken, subscription.inspect(subscription.declare(books.log)[0]).lost_to) == ([], 1)


@on_a_broker
def test_a_topic_that_was_made_again_is_not_read_as_the_old_one(books, new_topic):
    topic = new_topic(1)
    topic.send(0, use(1, "03-10"))
    assert read(books, topic).accepted == 1
    topic.admin("DELETE", None, "partitions?force=true")
    topic.admin("PUT", None, "partitions", 1)
    topic.send(0, *powers(1, 3))
    (loss,) = read(books, topic).lost
    assert loss.startswith("usage/0 has stopped")
    books.pulsar.accept_loss("usage/0", "made again")
    assert (read(books, topic).accepted, billed(books)) == (2, "7.00")


@on_a_broker
def test_a_new_partition_is_read_by_a_consumer_that_is_running(books, new_topic):
    topic = new_topic(1)
    topic.send(0, use(1, "03-10"))
    with consuming(books, topic):
        eventually(lambda: offsets(books) == [1])
        topic.admin("POST", None, "partitions", 2)
        topic.send(1, use(2, "03-10"))
        eventually(lambda: offsets(books) == [1, 1])
    assert billed(books) == "3.00"


@on_a_broker
def test_a_replay_from_a_time(books, new_topic):
    topic = new_topic(1)
    read(books, topic)
    topic.send(0, use(1, "03-10"))
    sent_by = datetime.now(UTC)
    since = eventually(lambda: (now := datetime.now(UTC)).second != sent_by.second and now)
    topic.send(0, *powers(1, 3))
    result = books.pulsar.replay(topic.topic, since=since)
    assert (outcomes(result), result.lost, billed(books)) == ({"accepted": 2}, (), "6.00")
    result = books.pulsar.replay(topic.topic, since="2020-01-01")
    assert (outcomes(result), offsets(books)) == ({"accepted": 1, "duplicate": 2}, [0])
    assert result.lost[0].startswith("usage/0: Pulsar has nothing before")
    with pytest.raises(Refused, match="use --from-time"):
        books.pulsar.replay(topic.topic, offset=0)


@on_a_broker
def test_a_message_that_is_encrypted_or_in_chunks_is_rejected_and_not_passed_over(
    books, new_topic, tmp_path
):
    topic, own = new_topic(1), Certificate(tmp_path, "encryption")
    extract = ["openssl", "rsa", "-in", own.key, "-pubout", "-out", own.public]
    subprocess.run(extract, check=True, capture_output=True)
    keys = pulsar.CryptoKeyReader(str(own.public), str(own.key))
    topic.send(0, use(1, "03-10"), options={"encryption_key": "k", "crypto_key_reader": keys})
    assert outcomes(read(books, topic)) == {"rejected": 1}
    topic.send(0, use(2, "03-10", padding="x" * 6_000_000), options={"chunking_enabled": True})
    assert outcomes(read(books, topic)) == {"rejected": 1}
    topic.send(0, use(4, "03-10"))
    result = read(books, topic)
    assert (outcomes(result), result.lost, billed(books)) == ({"accepted": 1}, [], "4.00")


@on_a_broker
def test_only_committed_transactions_are_billed(books, apache, new_topic):
    topic = new_topic(0)
    sent = {"commit": powers(0, 2), "abort": powers(2, 3)}
    apache.transact(topic.topic.name, [(end, *map(json.dumps, sent[end])) for end in sent])
    assert (outcomes(read(books, topic)), billed(books)) == ({"accepted": 2}, "3.00")
    with consuming(books.at("04-05"), topic) as warnings:
        assert eventually(lambda: totals(books.close())) == ["3.00"]
        topic.send(0, use(8, "04-02"))
        eventually(lambda: offsets(books) == [3])
    assert warnings == []


@on_a_broker
def test_signing_in_with_a_token_over_tls(books, apache, new_topic, tmp_path):
    topic = new_topic(1)
    topic.send(0, use(5, "03-10"))
    (tmp_path / "token").write_text(token(SECRET))
    settings = {"authPlugin": TOKENS, "authParams": f"file://{tmp_path}/token"}
    settings["tlsTrustCertsFilePath"] = str(apache.certificate.public)
    secure = replace(topic.topic, brokers=apache.secure_address, settings=settings)
    wrong = replace(secure, settings=settings | {"authParams": f"token:{token(bytes(32))}"})
    with pytest.raises(Unavailable, match="a refused sign-in"):
        books.pulsar.consume(wrong, until_end=True)
    with pytest.raises(Unavailable, match="certificate verify failed"):
        books.pulsar.consume(replace(secure, settings={}), until_end=True)
    assert (books.pulsar.consume(secure, until_end=True).accepted, billed(books)) == (1, "5.00")


@on_a_broker
def test_a_broker_that_is_killed_loses_and_doubles_nothing(books, apache, new_topic):
    topic = new_topic()
    topic.send(0, *powers(0, 3))
    with consuming(books, topic) as warnings:
        eventually(lambda: offsets(books) == [3, 0])
        apache.kill()
        apache.start()
        topic.send(0, *powers(3, 5))
        topic.send(1, *powers(5, 6))
        eventually(lambda: offsets(books) == [5, 1], seconds=180)
        books.at("04-05")
        assert eventually(lambda: totals(books.close())) == ["63.00"]
    assert [warning for warning in warnings if not warning.endswith("trying again")] == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "non-persistent://public/default/usage"}, "a non-persistent topic drops"),
        ({"settings": {"authParam": "token:x"}}, "did you mean 'authParams'"),
        ({"settings": {"authParams": "token:x"}}, "authPlugin must be one of"),
        ({"settings": {"tlsTrustCertsFilePath": "absent.pem"}}, "there is no file absent.pem"),
    ],
)
def test_a_mistake_is_refused(lite, change, cause):
    with pytest.raises(Refused, match=cause):
        lite.pulsar.consume(replace(Topic("pulsar://127.0.0.1:1", "usage"), **change))
