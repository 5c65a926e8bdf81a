"""Whether the built-in trainer's step fits in a device's memory, answered on a machine with no accelerator.

`verdict` is the entry point. For a TPU, `tpu` runs `compiling` in a sidecar process and takes the compiler's figures.
For a GPU, `estimate` adds up array sizes. The estimate's items also explain any step that does not fit. Only the
sidecar imports JAX.
"""
