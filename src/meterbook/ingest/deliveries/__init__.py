"""Takes events that come over HTTP or from a broker into the log."""
