"""Documents as the customer sees them, in PDF and HTML."""
