"""From OpenTelemetry spans to `llm.call` events."""
