"""Tells other systems what happens in the books."""
