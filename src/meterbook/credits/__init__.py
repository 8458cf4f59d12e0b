"""Prepaid credit: grants, what usage draws on them, their expiry and their balances."""
