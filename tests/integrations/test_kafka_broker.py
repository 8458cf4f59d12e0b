"""What only Apache Kafka itself can show."""

import shutil
from datetime import UTC, datetime, timedelta
from functools import partial
from threading import Lock

import pytest
from confluent_kafka import TopicPartition, admin
from msgspec.structs import replace

import brokers
from brokers import IDLE, consuming, offsets
from certificates import Certificate
from kafka_broker import KafkaBroker
from meterbook import Refused, Unavailable
from meterbook.ingest.deliveries import from_brokers
from meterbook.integrations.brokers.consuming import Consumer
from scenario import catalog, outcomes, time, totals, use
from served import eventually

pytestmark = pytest.mark.streaming

_LOGINS = "org.apache.kafka.common.security"


@pytest.fixture(scope="module")
def apache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kafka")
    own, clients = Certificate(folder, "broker"), Certificate(folder, "meterbook")
    settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": own.both,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": clients.public,
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f'{_LOGINS}.plain.PlainLoginModule required user_meterbook="hunter2";'
        ),
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
            f"{_LOGINS}.scram.ScramLoginModule required;"
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "group.consumer.min.heartbeat.interval.ms": 300,
        "group.consumer.heartbeat.interval.ms": 300,
        "super.users": "User:ANONYMOUS",
        "allow.everyone.if.no.acl.found": "true",
    }
    with KafkaBroker(folder, settings, ["SSL", "SASL_SSL"]) as broker:
        broker.certificate, broker.clients = own, clients
        yield broker


@pytest.fixture
def new_topic(apache):
    return partial(brokers.Kafka, address=apache.address, partitions=2)


@pytest.fixture
def books(lite):
    lite.at("03-20").terms(catalog(more=IDLE))
    return lite


def read(books, kafka):
    return books.kafka.consume(kafka.topic, until_end=True)


def billed(books):
    return totals(books.preview())[0]


def done(futures):
    return [future.result() for future in futures.values()]


def millis(when):
    return int(when.timestamp()) * 1_000


def set_config(kafka, name, value):
    entry = admin.ConfigEntry(name, value, incremental_operation=admin.AlterConfigOpType.SET)
    resource = admin.ConfigResource("topic", kafka.topic.name, incremental_configs=[entry])
    done(kafka.admin.incremental_alter_configs([resource]))


def test_only_committed_transactions_are_billed(books, new_topic):
    kafka = new_topic()
    kafka.begin(0, use(1, "03-10"), use(2, "03-10")).commit_transaction()
    kafka.begin(0, use(100, "03-10")).abort_transaction()
    assert (outcomes(read(books, kafka)), offsets(books)) == ({"accepted": 2}, [5, 0])
    kafka.begin(0, use(200, "03-10")).abort_transaction()
    kafka.begin(0, use(4, "03-10")).commit_transaction()
    result = read(books, kafka)
    assert (outcomes(result), result.lost, billed(books)) == ({"accepted": 1}, [], "7.00")
    assert outcomes(books.kafka.replay(kafka.topic, offset=0)) == {"duplicate": 3}


def test_a_partition_is_not_idle_behind_an_open_transaction(books, new_topic):
    kafka = new_topic()
    kafka.send(0, use(1, "03-10"))
    still_open = kafka.begin(0, use(2, "03-10"))
    kafka.send(0, use(4, "03-10"))
    with consuming(books, kafka):
        eventually(lambda: offsets(books) == [1, 0])
        books.at("04-05")
        eventually(lambda: books.close().waiting_for == ["usage/0"])
        (hidden,) = books.kafka.replay(kafka.topic, offset=0).lost
        assert hidden.startswith("usage/0: an open transaction hides the offsets from 1 on")
        still_open.commit_transaction()
        eventually(lambda: offsets(books) == [4, 0])
        books.at("04-06")
        assert eventually(lambda: totals(books.close())) == ["7.00"]


@pytest.mark.parametrize("policy", ["compact", "compact,delete"])
def test_a_compacted_topic_is_refused(books, new_topic, policy):
    kafka = new_topic(config={"cleanup.policy": policy})
    kafka.send(0, *(use(2**n, "03-10") for n in range(5)), key="acme")
    for attempt in (
        partial(read, books, kafka),
        partial(books.kafka.replay, kafka.topic, offset=0),
    ):
        with pytest.raises(Refused, match=r"is compacted.*set its cleanup.policy to delete"):
            attempt()
    assert (offsets(books), books.at("04-05").close().waiting_for) == ([], ["usage"])


def test_a_consumer_stops_if_its_topic_becomes_compacted(books, new_topic, monkeypatch):
    kafka, commit = new_topic(), from_brokers.commit

    def compacting(*given):
        set_config(kafka, "cleanup.policy", "compact")
        return commit(*given)

    monkeypatch.setattr(from_brokers, "commit", compacting)
    kafka.send(0, use(7, "03-10"), key="acme")
    with pytest.raises(Refused, match="is compacted"):
        books.kafka.consume(kafka.topic)
    assert (billed(books), books.at("04-05").close().issued) == ("7.00", [])


def test_offsets_lost_to_retention_stop_their_partition_and_hold_the_close(books, new_topic):
    kafka, long_ago = new_topic(), millis(datetime.now(UTC) - timedelta(days=30))
    for partition in (0, 1):
        kafka.send(partition, use(1, "03-10"), timestamp=long_ago)
    assert read(books, kafka).accepted == 2
    kafka.send(1, use(10, "03-10"), use(20, "03-10"), timestamp=long_ago)
    set_config(kafka, "retention.ms", str(86_400_000))
    eventually(lambda: [kafka.earliest(0), kafka.earliest(1)] == [1, 3])
    kafka.send(0, use(100, "03-10"))  # this one has lost only what had been read
    kafka.send(1, use(200, "03-10"))
    with consuming(books, kafka) as warnings:
        eventually(lambda: warnings and offsets(books) == [2, 1])
        assert "usage/1 has stopped: Kafka no longer has offsets 1 to 2" in warnings[0]
        books.at("04-04")
        eventually(lambda: books.close().waiting_for == ["usage/1"])
        assert "offsets_lost" in [alert.kind for alert in books.alerts()]
        books.kafka.accept_loss("usage/1", "written off")
        eventually(lambda: offsets(books) == [2, 4])
        books.at("04-05")
        assert eventually(lambda: totals(books.close())) == ["302.00"]


def test_a_replay_from_a_time_says_if_retention_may_have_cut_it_short(books, new_topic):
    kafka = new_topic(partitions=1)
    for day in range(1, 5):
        kafka.send(0, use(2**day, "03-10"), timestamp=millis(time(f"03-0{day}")))

    def replayed(since):
        result = books.kafka.replay(kafka.topic, since=time(since))
        return result.accepted + result.duplicate, len(result.lost), billed(books)

    assert replayed("03-04") == (1, 0, "16.00")
    done(kafka.admin.delete_records([TopicPartition(kafka.topic.name, 0, 2)]))
    assert replayed("03-03T12:00") == (1, 0, "16.00")
    assert replayed("03-09") == (0, 0, "16.00")
    assert replayed("03-01") == (2, 1, "24.00")
    done(kafka.admin.delete_records([TopicPartition(kafka.topic.name, 0, 4)]))
    assert replayed("03-01") == (0, 1, "24.00")
    assert books.kafka.replay(kafka.topic, offset=1).lost == [
        "usage/0: Kafka has nothing before offset 4"
    ]


def test_a_new_partition_is_read_by_a_consumer_that_is_running(books, new_topic):
    kafka = new_topic(partitions=1)
    kafka.send(0, use(1, "03-10"))
    with consuming(books, kafka):
        eventually(lambda: offsets(books) == [1])
        done(kafka.admin.create_partitions([admin.NewPartitions(kafka.topic.name, 2)]))
        kafka.wait_for_partitions(2)
        kafka.send(1, use(2, "03-10"))
        eventually(lambda: offsets(books) == [1, 1], seconds=120)  # librdkafka would take 300
    assert billed(books) == "3.00"


@pytest.mark.parametrize(
    "how",
    [{"partition.assignment.strategy": "cooperative-sticky"}, {"group.protocol": "consumer"}],
    ids=["cooperative", "consumer"],
)
def test_partitions_move_between_members_even_if_one_has_stopped(books, new_topic, how):
    kafka = new_topic(partitions=4)
    kafka.topic = replace(kafka.topic, settings=how)
    assert read(books, kafka).accepted == 0
    for partition in range(4):
        kafka.send(partition, use(2**partition, "03-10"))
    done(kafka.admin.delete_records([TopicPartition(kafka.topic.name, n, 1) for n in (0, 1, 2)]))
    with consuming(books, kafka) as first:
        eventually(lambda: len(first) == 3 and offsets(books) == [0, 0, 0, 1])
        with consuming(books, kafka) as second:
            eventually(lambda: second)
            for partition in range(4):
                kafka.send(partition, use(100, "03-10"))
            books.kafka.accept_loss("usage/0", "written off")
            eventually(lambda: offsets(books) == [2, 0, 0, 2])
        for name in ("usage/1", "usage/2"):
            books.kafka.accept_loss(name, "written off")
        eventually(lambda: offsets(books) == [2] * 4)
    assert billed(books) == "408.00"
    assert [warning for warning in first + second if "has stopped" not in warning] == []


def test_a_topic_that_was_made_again_is_not_read_from_the_old_offsets(books, new_topic):
    kafka = new_topic()
    kafka.send(0, use(1, "03-10"))
    assert read(books, kafka).accepted == 1
    kafka.make_again()
    with pytest.raises(Refused, match="deleted and made again"):
        read(books, kafka)


def secured(apache, kafka, how, **more):
    settings = {"ssl.ca.location": str(apache.certificate.public)}
    if how == "certificate":
        settings["security.protocol"] = "SSL"
        settings["ssl.certificate.location"] = str(apache.clients.public)
        settings["ssl.key.location"] = str(apache.clients.key)
    else:
        settings |= {"security.protocol": "SASL_SSL", "sasl.mechanism": how}
        settings |= {"sasl.username": "meterbook", "sasl.password": "hunter2"}
    settings |= {key.replace("_", "."): str(value) for key, value in more.items()}
    address = apache.addresses[settings["security.protocol"]]
    return replace(kafka.topic, brokers=address, settings=settings)


@pytest.mark.parametrize("how", ["certificate", "PLAIN", "SCRAM-SHA-512"])
def test_signing_in_over_tls(books, apache, new_topic, cli, tmp_path, how):
    kafka = new_topic()
    scram = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4_096)
    user = admin.UserScramCredentialUpsertion("meterbook", scram, b"hunter2")
    done(kafka.admin.alter_user_scram_credentials([user]))
    kafka.send(1, use(5, "03-10"))
    kafka.topic = secured(apache, kafka, how)
    command = f"consume {' '.join(kafka.arguments(tmp_path))} --books {books.location} --until-end"
    assert (cli.at("03-20")(command).stdout, billed(books)) == ("1 accepted.\n", "5.00")


@pytest.mark.parametrize("slip", ["password", "authority"])
def test_a_failed_sign_in_names_its_cause(books, apache, new_topic, slip):
    wrong, cause = {
        "password": ({"sasl_password": "hunter3"}, "Invalid username or password"),
        "authority": ({"ssl_ca_location": apache.clients.public}, "certificate verify failed"),
    }[slip]
    with pytest.raises(Unavailable, match=cause) as failure:
        books.kafka.consume(secured(apache, new_topic(), "PLAIN", **wrong), until_end=True)
    assert "hunter" not in str(failure.value)


def test_a_user_who_may_not_see_whether_a_topic_is_compacted_is_refused(books, apache, new_topic):
    kafka = new_topic()
    kafka.send(0, use(5, "03-10"))
    kafka.topic = secured(apache, kafka, "PLAIN")

    def allow(operation):
        rule = ("topic", kafka.topic.name, "literal", "User:meterbook", "*", operation, "allow")
        done(kafka.admin.create_acls([admin.AclBinding(*rule)]))
        wanted = admin.AclBindingFilter(*rule)
        eventually(lambda: kafka.admin.describe_acls(wanted).result())

    allow("read")
    with pytest.raises(Refused, match="allow this user DescribeConfigs"):
        read(books, kafka)
    allow("describe_configs")
    assert (read(books, kafka).accepted, billed(books)) == (1, "5.00")


@pytest.mark.parametrize("is_running", [True, False])
def test_an_unclean_election_stops_only_the_partition_that_it_cut_short(
    books, apache, new_topic, tmp_path, monkeypatch, is_running
):
    """The broker comes back with an older copy of one log, as a replica that had lagged would."""
    kafka, gate, look = new_topic(), Lock(), Consumer._round
    kafka.topic = replace(kafka.topic, settings={"session.timeout.ms": "300000"})
    kafka.send(0, use(1, "03-10"))
    shutil.copytree(log := apache.data / f"{kafka.topic.name}-0", tmp_path / "replica")
    kafka.send(0, use(2, "03-10"), use(4, "03-10"))
    kafka.send(1, use(100, "03-10"))
    still_open = kafka.begin(1, use(200, "03-10"))

    def elect():
        apache.kill()
        shutil.rmtree(log)
        shutil.copytree(tmp_path / "replica", log)
        apache.start()
        kafka.send(0, use(8, "03-10"), use(16, "03-10"))  # so the offsets look as they did
        still_open.commit_transaction()

    def gated(consumer):
        with gate:
            return look(consumer)

    monkeypatch.setattr(Consumer, "_round", gated)
    if not is_running:
        with consuming(books, kafka):
            eventually(lambda: offsets(books) == [3, 1])
        elect()
    with consuming(books, kafka) as warnings:
        if is_running:
            eventually(lambda: offsets(books) == [3, 1])
            with gate:
                elect()
        eventually(lambda: any("usage/0 has stopped: it was cut short" in it for it in warnings))
        eventually(lambda: offsets(books) == [3, 3])
        books.at("04-04")
        eventually(lambda: books.close().waiting_for == ["usage/0"])
        books.kafka.accept_loss("usage/0", "the producers have sent it all again")
        eventually(lambda: billed(books) == "331.00")
        books.at("04-05")
        assert eventually(lambda: totals(books.close())) == ["331.00"]
