"""Whether the built-in trainer's step fits in a device's memory, answered on a machine with no accelerator.

`verdict` is the entry point. `tpu` and `gpu` take the compiler's figures, through `asking`, which runs `compiling` in a
sidecar process. Where the CUDA compiler is missing or cannot show the step, `estimate` adds up array sizes. The
estimate's items also explain any step that does not fit. Only the sidecar imports JAX.
"""
