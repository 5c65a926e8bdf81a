"""From files and overrides to checked values."""
