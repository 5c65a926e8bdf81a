"""The layers of a worker's environment."""
