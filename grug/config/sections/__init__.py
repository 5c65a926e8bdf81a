"""The dataclasses of the config's sections."""
