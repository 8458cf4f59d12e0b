"""What the books send to other systems."""
