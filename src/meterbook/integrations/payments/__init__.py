"""Sends documents to a payment processor, and brings back what has been paid."""
