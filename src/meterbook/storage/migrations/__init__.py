"""Alembic's migrations, one for each stored format."""
