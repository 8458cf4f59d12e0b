"""A first catalog, worked out from a usage file."""
