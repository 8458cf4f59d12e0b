"""From files and records to validated batches of events."""
