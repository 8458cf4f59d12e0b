"""The log: an append-only record of events and of decisions about them."""
