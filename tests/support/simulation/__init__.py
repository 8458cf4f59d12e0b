"""A year of a company from one seed, with faults, judged by the naive model."""
