"""The database under the books: SQLite or PostgreSQL, through one code path."""
