"""The books as Parquet tables for a warehouse, kept up to date a file at a time."""
