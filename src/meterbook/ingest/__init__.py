"""Turns files, requests and brokers' messages into validated batches of events."""
