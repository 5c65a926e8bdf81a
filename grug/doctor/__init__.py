"""`grug doctor`: checks that the nodes and the storage of a run are ready for it.

`process` starts a sidecar, in which `checks` finds the nodes and calls each check on all of them at once. The checks
themselves are in `host`, `devices`, `port` and `storage`, and each gives a `Finding`. None reserves a device or writes
where a run reads, so they are safe beside a live run.
"""
