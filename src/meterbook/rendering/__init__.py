"""Documents as the customer sees them."""
