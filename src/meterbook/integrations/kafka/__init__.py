"""Kafka. Its modules need confluent-kafka."""
