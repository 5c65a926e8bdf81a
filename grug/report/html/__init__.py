"""Pages that need nothing but a browser: no script, and nothing to fetch."""
