"""Writes and reads the arrays of a checkpoint, in a layout that zarr and Orbax can also read.

Processes never communicate here. From the shardings alone, each works out which chunks are its own (`share`, `grid`).
`writer` copies those into bounded host buffers (`transfer`, `staging`), and uploads them while training goes on.
`reader` restores onto any mesh, and `loading` checks every byte on the way. `manifest` holds grug's own records, and
`interop` and `names` what other readers need. The launcher, not this package, commits a checkpoint.
"""
