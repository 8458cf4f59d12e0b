"""Billing files on throwaway books, with their arrivals replayed on a test clock."""
