"""What the books are waiting for, and what needs a person."""
