"""An app with real instrumentations, set up by the environment as docs/llm-usage.md says."""

import re
import sys
from contextlib import suppress
from pathlib import Path

import anthropic
import openai
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.genai.anthropic import AnthropicInstrumentor
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
from opentelemetry.instrumentation.openai import OpenAIInstrumentor as OpenLLMetry
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider, secret, *chosen = sys.argv[1:]
tracer_provider = TracerProvider()
tracer_provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), None, 60_000))
page = (Path(__file__).parents[2] / "docs/llm-usage.md").read_text("utf-8")
exec(re.findall(r"(?s)```python\n(.*?)```", page)[0], example := {**globals()})
customer = example["customer"]

AnthropicInstrumentor().instrument(tracer_provider=tracer_provider)
for name in chosen:
    instrumentor = {"official": OpenAIInstrumentor, "openllmetry": OpenLLMetry}[name]
    instrumentor().instrument(tracer_provider=tracer_provider)

gpt = openai.OpenAI(base_url=provider, api_key="none", max_retries=0)
claude = anthropic.Anthropic(base_url=provider, api_key="none")
prompt = [{"role": "user", "content": secret}]

customer.set("chat")
gpt.chat.completions.create(model="gpt-4o", messages=prompt)
customer.set("stream")
for options in ({"include_usage": True}, {}):
    list(
        gpt.chat.completions.create(
            model="gpt-4o", messages=prompt, stream=True, stream_options=options
        )
    )
customer.set("responses")
gpt.responses.create(model="gpt-4o", input=secret)
customer.set("embedding")
gpt.embeddings.create(model="text-embedding-3-small", input=secret)
customer.set("failed")
with suppress(openai.InternalServerError):
    gpt.chat.completions.create(model="broken", messages=prompt)
customer.set("claude")
claude.messages.create(model="claude-haiku-4-5", messages=prompt, max_tokens=9)
list(claude.messages.create(model="claude-haiku-4-5", messages=prompt, max_tokens=9, stream=True))
