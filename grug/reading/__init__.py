"""`grug.restore`: a run's checkpoint in any script, with no launcher.

`entry` finds the checkpoint. `as_numpy` reads it without importing JAX, and `onto_devices` into a given tree.
"""
