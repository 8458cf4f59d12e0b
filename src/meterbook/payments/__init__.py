"""What customers have paid, and what they still owe."""
