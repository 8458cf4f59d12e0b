"""Whether a request may go ahead, and what is done as customers spend."""
