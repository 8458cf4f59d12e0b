"""Stripe, as a payment processor."""
