"""Whether the built-in trainer's step fits in a device's memory."""
