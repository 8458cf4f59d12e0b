"""Customers, their subscriptions, and the terms that each period is billed under."""
