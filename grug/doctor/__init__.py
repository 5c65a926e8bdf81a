"""Checks that the nodes and the storage of a run are ready for it."""
