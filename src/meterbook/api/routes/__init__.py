"""The API's own routes, by subject."""
