"""Reads spreadsheets in bounded memory."""
