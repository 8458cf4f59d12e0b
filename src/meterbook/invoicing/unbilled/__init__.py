"""Usage that is known but not billed, with the reason and its worth."""
