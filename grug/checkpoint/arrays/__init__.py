"""Writing and reading the arrays of a checkpoint."""
