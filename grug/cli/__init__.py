"""One module for each command, with its `USAGE` and its `main`."""
