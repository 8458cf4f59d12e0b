"""Takes whole books to another database."""
