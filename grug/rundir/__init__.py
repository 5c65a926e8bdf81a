"""The run directory, which is all of a run's state.

One launcher at a time holds its lease and writes to it. Every other command only reads it, or leaves a request there.
"""
