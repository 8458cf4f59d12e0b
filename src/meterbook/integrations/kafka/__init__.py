"""Kafka. Its modules need confluent-kafka; this one does not."""

from meterbook.integrations.brokers import Topic

__all__ = ["Topic"]
