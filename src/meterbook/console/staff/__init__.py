"""The pages for staff. The `ROUTES` of each file are served, so a new page is a new file."""
