"""Erases personal data, and leaves every invoice provable."""
