"""Turns quantities into invoice lines. It is pure: it has no I/O and no clock."""
