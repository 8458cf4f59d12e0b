"""What usage is worth: spend so far, revenue by month, and other prices."""
