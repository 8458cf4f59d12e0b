"""Messages are written by Confluent's own serializers. The registry is a stand-in."""

import decimal
import json
from decimal import Decimal

import pytest
from confluent_kafka import schema_registry
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from msgspec.structs import replace

import brokers
import fake_registry
from brokers import IDLE, consuming, offsets, streaming
from kafka_broker import KafkaBroker
from meterbook import Refused, Unavailable
from meterbook.core import codec
from meterbook.ingest.deliveries import from_brokers
from meterbook.ingest.deliveries.from_brokers import Decoded, OffsetRange
from meterbook.integrations.kafka.registry.decoder import Decoder, split_settings
from scenario import ANY_SIZE, catalog, outcomes, time, totals, use
from served import eventually

DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 12}
LARGE = Decimal("123456789.123456789123")  # as a float it would end in 79


def record(name, **fields):
    listed = [{"name": key, "type": kind} for key, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def avro_event(data):
    at = {"type": "long", "logicalType": "timestamp-micros"}
    return record("Event", id="string", customer="string", type="string", occurred_at=at, data=data)


def proto_file(name, text, *imports):
    file = text_format.Parse(text, FileDescriptorProto(name=name, package="billing"))
    file.syntax = "proto3"
    file.dependency.extend(imports)
    return descriptor_pool.Default().AddSerializedFile(file.SerializeToString())


proto_file(
    "billing/data.proto",
    """
    enum_type { name: "Tier" value { name: "FREE" number: 0 } value { name: "PAID" number: 1 } }
    message_type {
      name: "Data"
      field { name: "units" number: 1 type: TYPE_INT64 }
      field { name: "gpu_share" number: 2 type: TYPE_FLOAT }
      field { name: "ratio" number: 3 type: TYPE_DOUBLE }
      field { name: "tier" number: 4 type_name: ".billing.Tier" }
      field { name: "cost" number: 5 type_name: ".confluent.type.Decimal" }
      field { name: "took" number: 6 type_name: ".google.protobuf.Duration" }
      field { name: "cached" number: 7 type_name: ".google.protobuf.Int64Value" }
      field { name: "more" number: 8 type_name: ".google.protobuf.Struct" }
      field { name: "sizes" number: 9 type: TYPE_UINT64 label: LABEL_REPEATED }
      field { name: "seats" number: 10 type: TYPE_INT32 proto3_optional: true oneof_index: 0 }
      oneof_decl { name: "_seats" }
    }
    """,
    "confluent/type/decimal.proto",
    *(f"google/protobuf/{name}.proto" for name in ("duration", "wrappers", "struct")),
)
EVENTS = proto_file(
    "billing/event.proto",
    """
    message_type { name: "Other" }
    message_type {
      name: "Usage"
      nested_type {
        name: "Event"
        field { name: "id" number: 1 type: TYPE_STRING }
        field { name: "customer" number: 2 type: TYPE_STRING }
        field { name: "type" number: 3 type: TYPE_STRING }
        field { name: "occurred_at" number: 4 type_name: ".google.protobuf.Timestamp" }
        field { name: "data" number: 5 type_name: ".billing.Data" }
      }
    }
    """,
    "google/protobuf/timestamp.proto",
    "billing/data.proto",
)
ProtoEvent = message_factory.GetMessageClass(
    EVENTS.message_types_by_name["Usage"].nested_types_by_name["Event"]
)


class Producer:
    """Each method gives a message's value and its headers."""

    def __init__(self, registry, in_header=False):
        self.settings = {
            "schema.registry.url": registry.url,
            "basic.auth.credentials.source": "USER_INFO",
            "basic.auth.user.info": fake_registry.SIGN_IN,
        }
        own = {"url": registry.url, "basic.auth.user.info": fake_registry.SIGN_IN}
        self.client = SchemaRegistryClient(own)
        self._how = {"subject.name.strategy": schema_registry.topic_subject_name_strategy}
        if in_header:
            self._how["schema.id.serializer"] = schema_registry.header_schema_id_serializer

    def _written(self, serializer, event):
        context = SerializationContext("usage", MessageField.VALUE, [])
        with decimal.localcontext(decimal.DefaultContext):
            return serializer(event, context), context.headers

    def json(self, event):
        schema = '{"title": "Event", "type": "object"}'
        return self._written(JSONSerializer(schema, self.client, conf=self._how), event)

    def avro(self, data, schema, at="03-10", references=()):
        event = use(None, at) | {"occurred_at": time(at), "data": data}
        return self.bare_avro(event, avro_event(schema), references)

    def bare_avro(self, value, schema, references=()):
        whole = Schema(json.dumps(schema), "AVRO", list(references))
        return self._written(AvroSerializer(self.client, whole, conf=self._how), value)

    def protobuf(self, at="03-10", **data):
        event = ProtoEvent(**use(None, at) | {"occurred_at": time(at), "data": data})
        return self._written(ProtobufSerializer(ProtoEvent, self.client, self._how), event)


@pytest.fixture
def registry():
    with fake_registry.running() as running:
        yield running


@pytest.fixture
def producer(registry):
    return Producer(registry)


@pytest.fixture(params=["mock", streaming("apache")])
def kafka(request, tmp_path):
    if request.param == "mock":
        yield brokers.Kafka()
    else:
        with KafkaBroker(tmp_path / "kafka") as broker:
            yield brokers.Kafka(address=broker.address)


def chunk_of(settings, *written):
    messages = [Decoded(offset, *message) for offset, message in enumerate(written)]
    decoded = Decoder(split_settings(settings)[1])(messages)
    ((_, chunk),) = from_brokers.validated([OffsetRange(0, 0, 0, decoded)], time("04-02"))
    return chunk


def data_of(producer, *written):
    chunk = chunk_of(producer.settings, *written)
    assert chunk.rejects == []
    return [codec.decode_exact(data) for data in chunk.events["data"].to_pylist()]


def test_each_format_is_billed_exactly_and_so_is_its_replay(lite, kafka, registry):
    lite.at("04-02").terms(catalog("price = 1_000_000_000_000", policy=ANY_SIZE))
    for partition, producer in enumerate([Producer(registry), Producer(registry, in_header=True)]):
        for value, headers in (
            producer.json(use(1, "03-10")),
            producer.avro({"units": LARGE}, record("Data", units=DECIMAL)),
            producer.protobuf(units=20),
            producer.protobuf(units=0),
            producer.protobuf("04-01", units=1),
            producer.avro({"units": 3}, record("Data", units="int"), "03-31T23:59:59.999999"),
        ):
            kafka.send(partition, value, headers=headers)
    kafka.send(2, use(100, "03-10"))
    topic = replace(kafka.topic, settings={**kafka.topic.settings, **producer.settings})
    assert outcomes(lite.kafka.consume(topic, until_end=True)) == {"accepted": 13}
    assert totals(lite.preview())[0] == "246913726246913578246.00"
    assert outcomes(lite.kafka.replay(topic, offset=0)) == {"duplicate": 13}


def test_framed_json_needs_no_registry_and_keeps_its_digits(producer):
    value, _ = producer.json(use(1, "03-10"))
    exact = value[:5] + json.dumps(use("N", "03-10")).replace('"N"', str(LARGE)).encode()
    for settings in ({}, producer.settings):
        (data,) = chunk_of(settings, (exact, [])).events["data"].to_pylist()
        assert Decimal(json.loads(data)["units"]) == LARGE


def test_avros_numbers_are_exact(producer):
    fixed = DECIMAL | {"type": "fixed", "name": "Fixed", "size": 16}
    kinds = {"single": "float", "double": ["null", {"type": "double"}], "large": "long"}
    kinds |= {"fixed": fixed, "again": "Fixed", "by_name": {"type": "map", "values": "float"}}
    kinds |= {"whole": "double", "broken": "double"}
    data = {"single": 0.1, "double": 0.3, "large": 2**63 - 1, "fixed": LARGE.copy_negate()}
    data |= {"again": LARGE, "by_name": {"a": 16.7}, "whole": 5.0, "broken": float("nan")}
    assert data_of(producer, producer.avro(data, record("Data", **kinds))) == [
        {
            "single": "0.1",
            "double": "0.3",
            "large": 9223372036854775807,
            "fixed": "-123456789.123456789123",
            "again": "123456789.123456789123",
            "by_name": {"a": "16.7"},
            "whole": 5,
            "broken": "nan",
        }
    ]


def test_an_avro_schema_may_refer_to_another(producer):
    inner = Schema(json.dumps(record("billing.Data", units="float")), "AVRO")
    producer.client.register_schema("data", inner)
    refers = [SchemaReference("billing.Data", "data", 1)]
    written = producer.avro({"units": 0.7}, "billing.Data", references=refers)
    assert data_of(producer, written) == [{"units": "0.7"}]


def test_protobufs_numbers_are_exact_and_its_zeros_are_there(producer):
    full = producer.protobuf(
        units=2**63 - 1,
        gpu_share=0.1,
        ratio=0.3,
        tier="PAID",
        cost={"value": (-123456789123456789123).to_bytes(9, signed=True), "scale": 12},
        took={"seconds": 86_400_000_000, "nanos": 1},
        cached={"value": 0},
        more={"tokens": 7, "tags": ["a", None, 0.5]},
        sizes=[2**64 - 1],
        seats=0,
    )
    assert data_of(producer, full, producer.protobuf()) == [
        {
            "units": 9223372036854775807,
            "gpu_share": "0.1",
            "ratio": "0.3",
            "tier": "PAID",
            "cost": "-123456789.123456789123",
            "took": "86400000000.000000001",
            "cached": 0,
            "more": {"tokens": 7, "tags": ["a", None, "0.5"]},
            "sizes": [18446744073709551615],
            "seats": 0,
        },
        {"units": 0, "gpu_share": 0, "ratio": 0, "tier": "FREE", "sizes": []},
    ]


def test_a_cloud_events_data_may_be_in_avro_or_be_any_bytes(producer):
    said = {"specversion": "1.0", "source": "s", "type": "use", "subject": "acme"}
    said["time"] = "2026-03-10T00:00:00Z"
    headers = [(f"ce_{name}", value.encode()) for name, value in said.items()]
    value, _ = producer.bare_avro({"units": 4}, record("Data", units="long"))
    assert data_of(
        producer,
        (value, [*headers, ("ce_id", b"1"), ("content-type", b"application/avro")]),
        (bytes(6), [*headers, ("ce_id", b"2"), ("content-type", b"application/octet-stream")]),
    ) == [{"units": 4}, {"data_base64": "AAAAAAAA"}]


def test_a_message_that_does_not_fit_is_rejected_alone(producer):
    (avro, _), (proto, _) = (
        producer.avro({"units": 1}, record("Data", units="long")),
        producer.protobuf(units=1),
    )
    bad = {
        avro[:-3]: "does not fit its Avro schema",
        avro + b"\0": "it has bytes left over",
        proto[:-1]: "does not fit its Protobuf schema",
        proto[:5]: "does not fit its Protobuf schema",
        proto[:5] + b"\2\x10": "it has no message at [8]",
        b"\0\0\0\0\x63" + avro[5:]: "names the schema 99, which the registry lacks",
        b"\0\0": "not valid JSON",
    }
    chunk = chunk_of(producer.settings, *((value, []) for value in (*bad, avro, proto)))
    assert chunk.events["row"].to_pylist() == [7, 8]
    for reject, (value, reason) in zip(chunk.rejects, bad.items(), strict=True):
        assert reason in reject.reason
        assert reject.content == value.decode(errors="backslashreplace").encode()


@pytest.mark.parametrize(
    "outage",
    [(), (503, b"down"), (404, b"<html>"), (200, b"<html>"), (401, b'{"error_code": 401}')],
    ids=["hangs up", "503", "a proxy's 404", "not JSON", "401"],
)
def test_a_fault_of_the_registry_rejects_nothing(producer, registry, outage):
    written, registry.outage = producer.protobuf(units=1), outage
    with pytest.raises(Unavailable, match="the Schema Registry cannot be used"):
        chunk_of(producer.settings, written)


def test_a_consumer_waits_for_the_registry(lite, producer, registry):
    lite.at("03-20").terms(catalog(more=IDLE))
    kafka = brokers.Kafka()
    kafka.topic = replace(kafka.topic, settings=producer.settings)
    kafka.send(0, use(1, "03-10"), producer.protobuf(units=20)[0], use(300, "03-10"))
    registry.outage = 503, b"down"
    with consuming(lite, kafka) as warnings:
        assert "the Schema Registry cannot be used" in eventually(lambda: warnings)[0]
        assert "usage/0" in lite.at("04-05").close().waiting_for
        registry.outage = None
        eventually(lambda: offsets(lite) == [3, 0, 0, 0])
        lite.at("04-06")
        assert eventually(lambda: totals(lite.close())) == ["321.00"]
    assert lite.events.rejected() == []


def test_avro_without_a_registry_says_what_to_set(producer):
    (reject,) = chunk_of({}, producer.avro({"units": 1}, record("Data", units="long"))).rejects
    assert reject.reason.endswith("set schema.registry.url in the consumer's settings")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"basic.auth.user.info": "key:hunter2"}, "Missing required configuration property url"),
        ({"schema.registry.url": "key:hunter2@registry"}, "Invalid url"),
        ({"schema.registry.url": "http://127.0.0.1:1", "schema.registry.ulr": ""}, "ulr"),
    ],
)
def test_a_slip_in_the_registrys_settings_is_refused(settings, cause):
    with pytest.raises(Refused, match=cause) as refusal:
        chunk_of(settings)
    assert "hunter2" not in str(refusal.value)


def test_a_schema_that_cannot_be_used_stops_the_consumer(producer, registry):
    registry.schemas.append({"schema": '{"type": "nonsense"}'})
    with pytest.raises(Refused, match="the Avro schema 1 cannot be used"):
        chunk_of(producer.settings, (b"\0\0\0\0\1\2", []))
