"""Decides whether an event is new, a duplicate, a conflict or a correction."""
