"""Confluent's Schema Registry. Messages in its framing are made JSON, with exact numbers."""
