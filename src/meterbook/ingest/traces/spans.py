"""A span, cut down to what billing reads. Prompts and completions never get this far."""

import re
from collections.abc import Mapping
from decimal import Decimal

from msgspec import Struct

Value = str | int | bool | Decimal

CLIENT_KIND, ERROR_STATUS = 3, 2  # OTLP's codes

# The attributes that may hold each fact. The first that a span has is taken.
_ATTRIBUTES = {
    "customer": ("meterbook.customer",),
    "request_id": ("meterbook.request_id",),
    "billable": ("meterbook.billable",),
    "operation": ("gen_ai.operation.name", "llm.request.type"),
    "agent": ("gen_ai.agent.name",),
    "error": ("error.type",),
    "response_id": ("gen_ai.response.id",),
    "provider": ("gen_ai.provider.name", "gen_ai.system"),
    "real_provider": ("meterbook.provider",),
    "model": ("gen_ai.response.model", "gen_ai.request.model"),
    # Not the request's tier: a call may be served, and charged, at another.
    "service_tier": ("openai.response.service_tier", "gen_ai.openai.response.service_tier"),
    "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    "total_tokens": ("gen_ai.usage.total_tokens", "llm.usage.total_tokens"),
    "cache_read_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.input_tokens.cached",
    ),
    "cache_write_tokens": (
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_write_input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
    ),
    "reasoning_tokens": (
        "gen_ai.usage.reasoning.output_tokens",
        "gen_ai.usage.reasoning_tokens",
        "gen_ai.usage.output_tokens.reasoning",
        "llm.usage.reasoning_tokens",
    ),
}
_OF_A_RESOURCE_TOO = ("customer", "billable", "real_provider")
READ = frozenset(name for names in _ATTRIBUTES.values() for name in names)
# Stands for a list, a map or bytes, whose content is not copied.
NOT_SCALAR = Decimal("NaN")

_OT_ENTRY = re.compile(r"(?:^|,)\s*ot=([^,]*)").search
# A threshold, or the older exponent of a probability. Zero means that every span is kept.
_DROPS_SOME = re.compile(r"(?:^|;)(?:th|p):0*[1-9a-fA-F]").search


class Span(Struct, frozen=True):
    trace_id: str  # the ids are in lower-case hex
    span_id: str
    parent_id: str
    trace_state: str
    end_nanos: int
    is_client: bool
    has_error_status: bool
    dropped_attributes: int
    facts: Mapping[str, Value]

    @property
    def failed(self) -> bool:
        return self.has_error_status or "error" in self.facts

    @property
    def is_sampled(self) -> bool:
        """Whether a sampler says that it drops other spans like this one."""
        entry = _OT_ENTRY(self.trace_state)
        return bool(entry and _DROPS_SOME(entry[1]))


def facts_of(own: Mapping[str, Value], resource: Mapping[str, Value]) -> dict[str, Value]:
    """From a span's attributes, and those of its resource."""
    facts = {
        fact: resource[name]
        for fact in _OF_A_RESOURCE_TOO
        if (name := _ATTRIBUTES[fact][0]) in resource
    }
    for fact, names in _ATTRIBUTES.items() if own else ():
        # A blank customer stays blank, or the resource's would pay for the call.
        given = (own[name] for name in names if name in own)
        if found := [value for value in given if value != "" or fact == "customer"]:
            facts[fact] = found[0]
    return facts
