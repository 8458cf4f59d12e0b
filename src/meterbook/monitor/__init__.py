"""Watching arrivals: status, lateness, alerts, and the choice of a policy."""
