"""A provider of language models on loopback, and books that bill its calls at list prices.

Every answer uses 100,000 input tokens, of which 40,000 are read from a cache, and 10,000 of output.
Anthropic's also write 20,000 of that input to a cache. The input of an embedding is 1,000,000.

At list prices for a million tokens, a call costs:
    GPT       60,000 at 2.50, 40,000 at 1.25 and 10,000 at 10              0.30
    CLAUDE    40,000 at 1, 40,000 at 0.10, 20,000 at 1.25 and 10,000 at 5  0.119
    EMBEDDER  1,000,000 at 0.02                                            0.02
"""

import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from meterbook.drafting.llm.draft import draft_llm
from scenario import Shop
from served import on_a_thread, stub

GPT, CLAUDE, EMBEDDER = "gpt-4o-2024-08-06", "claude-haiku-4-5-20251001", "text-embedding-3-small"
SECRET = "the-secret-recipe"  # in every prompt and completion
_CACHED = {"cached_tokens": 40_000}


@contextmanager
def billing_site(folder):
    """A server whose clock is at the present, since the libraries stamp calls with the real one."""
    draft_llm(folder)
    with Shop(str(folder / "books.db")) as shop:
        shop.apply(folder / "billing.toml")
        with on_a_thread(shop.at(datetime.now(UTC).isoformat()), folder) as site:
            yield site


def invoiced(shop):
    """Each customer's total. Nothing is stored afterwards, since the month is closed."""
    later = shop.now + timedelta(days=40)
    shop.at(later.isoformat()).close(later, force=True, reason="a test")
    return {
        invoice.customer: str(invoice.total) for invoice in shop.invoices.list() if invoice.total
    }


def everything_kept(shop):
    kept = shop.events.list(limit=10_000), shop.events.rejected(), shop.events.conflicts()
    return repr([list(part) for part in kept])


def running():
    return stub(_answer)


def _answer(method, path, headers, body):
    request = json.loads(body)
    if "broken" in request["model"]:
        return 500, json.dumps({"error": {"message": SECRET}}).encode()
    kinds = {"completions": _chat, "responses": _response, "messages": _message}
    answer = kinds.get(path.partition("?")[0].rpartition("/")[2], _embedding)(request)
    if isinstance(answer, dict):
        return 200, json.dumps(answer).encode(), ("Content-Type", "application/json")
    events = (
        (f"event: {part['type']}\n" if "type" in part else "") + f"data: {json.dumps(part)}\n\n"
        for part in answer
    )
    return 200, "".join(events).encode(), ("Content-Type", "text/event-stream")


def _chat(request):
    # For the user `ollama`, ids repeat, as that server's do.
    name = "chatcmpl-7" if request.get("user") == "ollama" else f"chatcmpl-{uuid4().hex}"
    head = {"id": name, "created": 1, "model": GPT, "service_tier": "default"}
    usage = {
        "prompt_tokens": 100_000,
        "completion_tokens": 10_000,
        "total_tokens": 110_000,
        "prompt_tokens_details": _CACHED,
        "completion_tokens_details": {"reasoning_tokens": 4_000},
    }
    message = {"role": "assistant", "content": SECRET}
    if not request.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    head["object"] = "chat.completion.chunk"
    chunks = [
        {**head, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    ]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append({**head, "choices": [], "usage": usage})
    return chunks


def _response(request):
    text = {"type": "output_text", "text": SECRET, "annotations": []}
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    response = {
        "id": f"resp_{uuid4().hex}",
        "object": "response",
        "created_at": 1,
        "model": GPT,
        "status": "completed",
        "output": [{**message, "content": [text]}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "service_tier": "default",
        "usage": {
            "input_tokens": 100_000,
            "output_tokens": 10_000,
            "total_tokens": 110_000,
            "input_tokens_details": _CACHED,
            "output_tokens_details": {"reasoning_tokens": 4_000},
        },
    }
    done = {"type": "response.completed", "sequence_number": 1, "response": response}
    return [done] if request.get("stream") else response


def _message(request):
    usage = {
        "input_tokens": 40_000,
        "cache_read_input_tokens": 40_000,
        "cache_creation_input_tokens": 20_000,
    }
    head = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "model": CLAUDE}
    stop, output = {"stop_reason": "end_turn", "stop_sequence": None}, {"output_tokens": 10_000}
    if not request.get("stream"):
        content = [{"type": "text", "text": SECRET}]
        return {**head, **stop, "content": content, "usage": usage | output}
    start = {**head, "content": [], "usage": usage | {"output_tokens": 1}}
    delta = {"type": "text_delta", "text": SECRET}
    events = [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": output},
        {"type": "message_stop"},
    ]
    if "cut" in request["model"]:
        events[3:] = [{"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}]
    return events


def _embedding(request):
    texts = request["input"] if isinstance(request["input"], list) else [request["input"]]
    data = [{"object": "embedding", "index": at, "embedding": [0.5]} for at in range(len(texts))]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], 1_000_000 * len(texts))
    return {"object": "list", "model": EMBEDDER, "data": data, "usage": usage}
