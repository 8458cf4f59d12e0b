"""Processes, threads, temporary files and the embedded engines. Nothing here knows of billing."""
