"""Checkpoints that other libraries wrote, for `run.init_from`."""
