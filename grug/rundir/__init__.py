"""The run directory, which is all of a run's state."""
