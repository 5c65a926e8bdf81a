"""Sends a run's metrics to other tools.

It runs as a sidecar of the launcher (`__main__`), so that a slow or failing tool cannot hold up the run. Each tool is
a class with `begin`, `log` and `close`, in a module that is imported only when the config asks for that tool.
"""
