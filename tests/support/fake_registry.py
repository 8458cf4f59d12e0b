"""The part of the Schema Registry's HTTP API that serializers and the consumer use."""

import base64
import json
from collections import defaultdict
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit
from uuid import UUID

from served import stub

SIGN_IN = "key:secret"


class FakeRegistry:
    def __init__(self):
        self.schemas, self._subjects = [], defaultdict(list)
        self.outage = None  # what to answer every request with; () hangs up
        self.url = None

    def answer(self, method, path, headers, body):
        if self.outage is not None:
            return self.outage
        if headers.get("authorization") != f"Basic {base64.b64encode(SIGN_IN.encode()).decode()}":
            return _json(401, error_code=401, message="Unauthorized")
        url = urlsplit(path)
        is_serialized = parse_qs(url.query).get("format") == ["serialized"]
        match method, list(map(unquote, url.path.split("/")[1:])):
            case "POST", ["subjects", subject, "versions"]:
                return self._registered(subject, json.loads(body))
            case "POST", ["subjects", subject]:
                return self._registered(subject, json.loads(body))
            case "GET", ["subjects", subject, "versions", version]:
                return self._schema(self._subjects[subject][int(version) - 1], is_serialized)
            case "GET", ["schemas", "ids", number]:
                return self._schema(int(number), is_serialized)
            case "GET", ["schemas", "guids", guid]:
                return self._schema(UUID(guid).int, is_serialized)
        return _json(404, error_code=404, message="HTTP 404 Not Found")

    def _registered(self, subject, schema):
        self.schemas += [schema] * (schema not in self.schemas)
        number, versions = self.schemas.index(schema) + 1, self._subjects[subject]
        versions += [number] * (number not in versions)
        return self._schema(number, True, subject=subject, version=versions.index(number) + 1)

    def _schema(self, number, is_serialized, **more):
        if not 1 <= number <= len(self.schemas):
            return _json(404, error_code=40403, message="Schema not found")
        schema = dict(self.schemas[number - 1])
        if schema.get("schemaType") == "AVRO":
            del schema["schemaType"]
        if schema.get("schemaType") == "PROTOBUF" and not is_serialized:
            schema["schema"] = 'syntax = "proto3"; // the registry gives source text by default'
        return _json(200, **schema, id=number, guid=str(UUID(int=number)), **more)


def _json(status, **body):
    return status, json.dumps(body).encode(), ("Content-Type", "application/json")


@contextmanager
def running():
    registry = FakeRegistry()
    with stub(registry.answer) as registry.url:
        yield registry
