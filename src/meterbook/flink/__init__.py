"""Runs Flink SQL. What the SQL says is up to `intake` and `metering`."""
