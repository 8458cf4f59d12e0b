"""Calls a provider through LiteLLM's SDK. Each customer is named for what their calls try."""

import asyncio
import sys
from contextlib import suppress

import litellm

from meterbook.client import Client
from meterbook.client.litellm import UsageLogger

url, key, provider, secret = sys.argv[1:]
litellm.callbacks = [UsageLogger(Client(url, key, spool="spool"), customer="metadata")]
PROMPT = [{"role": "user", "content": secret}]
CLAUDE = "anthropic/claude-haiku-4-5"
COUNTED = {"stream": True, "stream_options": {"include_usage": True}}


def of(customer, field="metadata", **more):
    named = {"meterbook_customer": customer, **more}
    return {"api_base": provider, "api_key": "none", "max_retries": 0, field: named}


litellm.completion("gpt-4o", PROMPT, **of("chat", meterbook_request_id="req-1"))
list(litellm.completion("gpt-4o", PROMPT, **COUNTED, **of("stream")))
litellm.completion("azure/deployed", PROMPT, api_version="2024-10-21", **of("azure"))
litellm.completion(CLAUDE, PROMPT, **of("claude"))
list(litellm.completion(CLAUDE, PROMPT, stream=True, **of("claude")))
litellm.embedding("text-embedding-3-small", input=[secret], **of("embedding"))
litellm.responses(model="gpt-4o", input=secret, **of("responses", "litellm_metadata"))
# LiteLLM logs this one twice.
list(litellm.responses(model="gpt-4o", input=secret, stream=True, **of("responses")))
for _ in range(2):
    litellm.completion("gpt-4o", PROMPT, user="ollama", litellm_call_id="same", **of("same-ids"))
litellm.completion("gpt-4o", PROMPT, **{"no-log": True}, **of("no-log"))
litellm.completion("gpt-4o", PROMPT, **of(None))
with suppress(litellm.InternalServerError):
    litellm.completion("openai/broken", PROMPT, **of("failed"))


async def with_a_cache():
    litellm.cache = litellm.Cache()
    answer = await litellm.acompletion("gpt-4o", PROMPT, **of("cache-miss"))
    for _ in range(100):  # the cache is written in the background
        await asyncio.sleep(0.05)
        if litellm.cache.cache.cache_dict:
            break
    assert (await litellm.acompletion("gpt-4o", PROMPT, **of("cache-hit"))).id == answer.id
    litellm.cache = None


asyncio.run(with_a_cache())
# LiteLLM logs this one only as Python exits.
litellm.completion("openai/broken", PROMPT, fallbacks=["gpt-4o"], **of("fallback"))
