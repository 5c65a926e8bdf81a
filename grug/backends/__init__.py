"""Where supervisors run: on this machine, or on Ray."""
