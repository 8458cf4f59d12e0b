"""The append-only log of events and decisions. Only this package knows of segments."""
