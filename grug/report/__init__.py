"""Reading a run directory, for people and for programs."""
