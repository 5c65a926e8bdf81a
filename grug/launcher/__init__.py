"""From a plan to a running gang: the launcher, its backends, and the supervisor of each worker."""
