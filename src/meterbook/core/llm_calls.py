"""The data of an `llm.call` event, from what other programs say of a call."""

from collections.abc import Mapping
from typing import Any

LLM_CALL = "llm.call"

# The conventions' and LiteLLM's names for providers that the list prices know by another.
_PROVIDERS = {
    "aws": ("amazon-bedrock", "bedrock", "bedrock_converse"),
    "azure": ("az", "azure_ai", "azure_text"),
    "cohere": ("cohere_chat",),
    "fireworks": ("fireworks_ai",),
    "google": ("gcp", "gemini", "vertex_ai", "vertex_ai_beta"),
    "mistral": ("mistral_ai", "mistralai"),
    "moonshotai": ("moonshot",),
    "openai": ("text-completion-openai",),
    "together": ("together_ai",),
    "voyageai": ("voyage",),
    "x-ai": ("x_ai", "xai"),
}
_PROVIDER_IDS = {spelling: name for name, its in _PROVIDERS.items() for spelling in its}
_WHOLES = ("input_tokens", "output_tokens")
_PARTS = ("cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
_MOST_DIGITS = 15  # a double holds every such number exactly


class BadCounts(ValueError):
    """A call's tokens cannot be billed as they were reported."""


def provider_id(name: str) -> str:
    """What follows a dot is one of a provider's services, as in `aws.bedrock`."""
    company = name.strip().lower().partition(".")[0]
    return _PROVIDER_IDS.get(company, company)


def token_counts(reported: Mapping[str, Any]) -> dict[str, int]:
    """Counts in which input includes cached tokens, and output includes reasoning.

    `reported` has the event's field names, and may have `total_tokens`.
    """
    counts = {name: _count(name, reported.get(name)) for name in _WHOLES}
    counts |= {name: _count(name, reported.get(name) or 0) for name in _PARTS}
    cached = counts["cache_read_tokens"] + counts["cache_write_tokens"]
    reasoning = counts["reasoning_tokens"]
    total = _count("total_tokens", reported.get("total_tokens") or 0)
    # Some count these apart, as their provider does. Only the total can show that.
    if (surplus := total - counts["input_tokens"] - counts["output_tokens"]) > 0:
        readings = {(cached, 0), (0, reasoning), (cached, reasoning)}
        fitting = [reading for reading in readings if sum(reading) == surplus]
        if len(fitting) != 1:
            raise BadCounts(f"total_tokens: has {surplus:,} tokens that may be input or output")
        counts["input_tokens"] += fitting[0][0]
        counts["output_tokens"] += fitting[0][1]
    if cached > counts["input_tokens"]:
        raise BadCounts("input_tokens: must include the cached tokens, but is less than they are")
    if reasoning > counts["output_tokens"]:
        raise BadCounts("output_tokens: must include the reasoning, but is less than that is")
    return counts


def _count(name: str, value: object) -> int:
    if value is None:
        raise BadCounts(f"{name}: is missing")
    digits = str(value).removesuffix(".0")
    if not (digits.isascii() and digits.isdigit() and len(digits) <= _MOST_DIGITS):
        raise BadCounts(f"{name}: must be a whole number, and not negative")
    return int(digits)
