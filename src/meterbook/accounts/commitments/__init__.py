"""What a customer has promised to spend, and when that is invoiced."""
