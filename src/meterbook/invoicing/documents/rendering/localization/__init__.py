"""A document's words, dates and numbers, in the customer's locale."""
