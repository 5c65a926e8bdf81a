"""Sends metrics to other tools, one in each file."""
