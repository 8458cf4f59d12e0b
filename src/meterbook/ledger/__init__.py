"""The double-entry journal, revenue by month, and locked months."""
