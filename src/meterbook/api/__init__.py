"""The HTTP API: a thin skin on `Books`."""
