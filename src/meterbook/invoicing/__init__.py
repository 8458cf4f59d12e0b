"""Closes periods, bills late usage, and issues invoices and credit notes."""
