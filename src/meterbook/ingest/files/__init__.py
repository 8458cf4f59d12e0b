"""Reads usage from JSON Lines, JSON, CSV, Parquet and workbooks."""
