"""The conditions that raise alerts, and the alerts that are firing."""
