"""Invoices and credit notes: their inputs, their lines, their numbers and their storage."""
