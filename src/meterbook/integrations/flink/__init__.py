"""Streaming. Flink finds repeats and writes the archive; the books take it a commit at a time.

README.md in this folder says why that is exact.
"""
