"""How the log is stored, read and checked."""
