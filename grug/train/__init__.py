"""The built-in trainer, which is written on `grug.Worker` like any user's trainer.

`loop` is the place to start. `step` holds the state and the jitted step, `optimizer` the update, and `validation` the
pass over held-out files. `data` turns files into batches.

The launcher imports parts of `data` to check the files before a run, so this file imports no JAX.
"""
