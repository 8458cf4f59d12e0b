"""The event for a call that LiteLLM logs. It copies named fields only, and so never a prompt."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from meterbook.client.events import derived_id
from meterbook.core import llm_calls
from meterbook.core.instants import to_micros

# The `kwargs` that LiteLLM gives a callback.
Logged = Mapping[str, Any]
CustomerOf = Callable[[Logged], str | None]

# For usage that cannot be billed as it is. No meter reads this type, so `unbilled` lists it.
SET_ASIDE, NOBODY = "llm.set_aside", "unattributed"

_CALLS = {
    prefix + name
    for name in (
        *("completion", "text_completion", "embedding", "responses", "anthropic_messages"),
        *("generate_content", "generate_content_stream"),
    )
    for prefix in ("", "a")
}
_PASS_THROUGH = "pass_through_endpoint"
# A caller may choose it, and must not be able to get their own event rejected.
_IS_REQUEST_ID = re.compile(r"[\w.:@/|=-]{1,256}", re.ASCII).fullmatch


@dataclass(frozen=True)
class Usage:
    id: str
    customer: str
    type: str
    occurred_at: datetime
    data: dict[str, object]
    request_id: str | None


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _metadata(logged: Logged, *path: str) -> Any:
    """Where a provider's API has a `metadata` of its own, LiteLLM's is under another name."""
    given = logged.get("litellm_params")
    return _at(given, "litellm_metadata", *path) or _at(given, "metadata", *path)


def _requested(logged: Logged, name: str) -> Any:
    """On some routes, the proxy keeps the request's metadata apart from its own."""
    return _metadata(logged, name) or _metadata(logged, "requester_metadata", name)


def _standard(*path: str) -> CustomerOf:
    return lambda logged: _at(logged, "standard_logging_object", *path)


CUSTOMERS: dict[str, CustomerOf] = {
    "team": _standard("metadata", "user_api_key_team_id"),
    "organization": _standard("metadata", "user_api_key_org_id"),
    "key_owner": _standard("metadata", "user_api_key_user_id"),
    "key_metadata": lambda logged: _metadata(logged, "user_api_key_metadata", "meterbook_customer"),
    # Whoever makes the call chooses these two.
    "metadata": lambda logged: _requested(logged, "meterbook_customer"),
    "end_user": lambda logged: _standard("end_user")(logged) or logged.get("user"),
}


def usage_of(logged: Logged, customer_of: CustomerOf, bill_cache_hits: bool) -> Usage | None:
    """None if the call used nothing."""
    call = logged["standard_logging_object"]
    failed, kind = call["status"] != "success", call.get("call_type")
    has_tokens = any(call.get(f"{part}_tokens") for part in ("prompt", "completion", "total"))
    is_free = not (has_tokens or call.get("response_cost")) and (failed or kind not in _CALLS)
    if is_free or (call.get("cache_hit") and not bill_cache_hits):
        return None
    counts, problem = _counts(call)
    if not has_tokens:
        problem = "the call reports no tokens; a stream may need `include_usage`"
    if kind not in _CALLS and not (kind == _PASS_THROUGH and has_tokens):
        # Such as an image, or a batch, whose tokens come again each time that it is fetched.
        problem = f"calls of the kind {kind} are not billed"
    customer, no_customer = _customer(logged, customer_of)
    problem = no_customer or problem
    notes = {
        "service_tier": _at(call, "response", "service_tier"),
        "failed": failed,
        "cache_hit": bool(call.get("cache_hit")),
        "reason": problem,
    }
    # The start, since one call may be logged twice, with two ends.
    at = datetime.fromtimestamp(call["startTime"], UTC)
    request_id = _requested(logged, "meterbook_request_id")
    # After a failure, a fallback may yet serve the request.
    ends_request = not failed and isinstance(request_id, str) and _IS_REQUEST_ID(request_id)
    return Usage(
        # Neither id will do alone: a caller can set the first, and a provider can repeat the other.
        derived_id(to_micros(at), call.get("litellm_call_id"), call.get("id"), failed),
        customer,
        SET_ASIDE if problem else llm_calls.LLM_CALL,
        at,
        _model(logged, call) | counts | {name: note for name, note in notes.items() if note},
        request_id if ends_request else None,
    )


def _customer(logged: Logged, customer_of: CustomerOf) -> tuple[str, str | None]:
    try:
        customer = customer_of(logged)
    except Exception as error:  # its message may quote a prompt
        return NOBODY, f"the function that names the customer raised {type(error).__name__}"
    name = str(customer).strip() if type(customer) in (str, int) else ""
    return (name, None) if name and name.isprintable() else (NOBODY, "the call names no customer")


def _model(logged: Logged, call: Mapping[str, Any]) -> dict[str, object]:
    """The model that LiteLLM prices. The proxy rewrites the response's to the caller's alias."""
    provider = call.get("custom_llm_provider") or ""
    called = logged.get("model") or call.get("model") or ""
    priced = _at(call, "model_map_information", "model_map_key") or called
    model = priced.removeprefix(f"{provider}/")
    if model.endswith(f"/{called}"):  # a region is in front
        model = called
    return {"provider": llm_calls.provider_id(provider), "model": model}


def _counts(call: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """LiteLLM gives every provider's counts in OpenAI's form."""
    usage = _at(call, "metadata", "usage_object")
    prompt = _at(usage, "prompt_tokens_details")
    reported = {
        "input_tokens": call.get("prompt_tokens"),
        "output_tokens": call.get("completion_tokens") or 0,
        "total_tokens": call.get("total_tokens"),
        "cache_read_tokens": _at(prompt, "cached_tokens") or _at(usage, "cache_read_input_tokens"),
        "cache_write_tokens": _at(prompt, "cache_write_tokens")
        or _at(prompt, "cache_creation_tokens")
        or _at(usage, "cache_creation_input_tokens"),
        "reasoning_tokens": _at(usage, "completion_tokens_details", "reasoning_tokens"),
    }
    try:
        return llm_calls.token_counts(reported), None
    except llm_calls.BadCounts as error:
        return {name: str(count)[:40] for name, count in reported.items() if count}, str(error)
