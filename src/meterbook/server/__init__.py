"""`meterbook serve`: the process, and the work that it does by itself."""
