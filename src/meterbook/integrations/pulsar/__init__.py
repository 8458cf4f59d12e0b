"""Pulsar. Its modules need pulsar-client; this one does not."""
