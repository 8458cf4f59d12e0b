"""What the OpenAPI document needs beyond the routes' own types."""

from decimal import Decimal
from importlib.metadata import version
from typing import Any

from litestar.openapi import OpenAPIConfig
from litestar.openapi.spec import Components, OpenAPIType, Schema, SecurityScheme
from litestar.plugins import OpenAPISchemaPlugin

from meterbook.api.problems import PROBLEM_JSON

_TEXT = {"type": "string"}
_SCHEMAS = {
    "Event": {
        "type": "object",
        "description": "It needs an `id`, a `request_id` or both.",
        "required": ["customer", "type", "occurred_at"],
        "properties": {
            **dict.fromkeys(["id", "request_id", "customer", "type"], _TEXT),
            "occurred_at": {**_TEXT, "format": "date-time"},
            "data": {"type": "object"},
        },
    },
    "ProblemDetails": {
        "type": "object",
        "required": ["status", "title", "detail"],
        "properties": {"status": {"type": "integer"}, "title": _TEXT, "detail": _TEXT},
    },
}


class DecimalsAreText(OpenAPISchemaPlugin):
    @staticmethod
    def is_plugin_supported_type(value: Any) -> bool:
        return value is Decimal

    def to_openapi_schema(self, field_definition: Any, schema_creator: Any) -> Schema:
        return Schema(type=OpenAPIType.STRING, description="An exact decimal number.")


def config() -> OpenAPIConfig:
    return OpenAPIConfig(
        "Meterbook",
        version("meterbook"),
        use_handler_docstrings=True,
        operation_id_creator=lambda handler, *_: handler.handler_name,
        components=Components(
            security_schemes={"key": SecurityScheme("http", scheme="bearer")},
        ),
        security=[{"key": []}],
    )


def finished(document: dict[str, Any]) -> dict[str, Any]:
    """With the shape of errors, and of the events that a route reads for itself."""
    document["components"]["schemas"] |= _SCHEMAS
    event, problem = ({"$ref": f"#/components/schemas/{name}"} for name in _SCHEMAS)
    failure = {"description": "A problem", "content": {PROBLEM_JSON: {"schema": problem}}}
    for operations in document["paths"].values():
        for operation in operations.values():
            done = {
                status: response
                for status, response in operation["responses"].items()
                if status < "300"
            }
            operation["responses"] = {**done, "default": failure}
    either = {"schema": {"anyOf": [event, {"type": "array", "items": event}]}}
    body = {"required": True, "content": {"application/json": either}}
    document["paths"]["/v1/events"]["post"]["requestBody"] = body
    return document
