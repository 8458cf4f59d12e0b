"""The close: finds the periods that are due, rates them, and issues their invoices."""
