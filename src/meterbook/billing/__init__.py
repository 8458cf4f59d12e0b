"""Closing periods, late usage, reviews, and the documents that come of them."""
