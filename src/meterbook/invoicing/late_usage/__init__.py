"""Usage that arrives after its period has closed, and the decisions on it."""
