"""Host memory before, during and after a run. Nothing here imports JAX.

`forecast` predicts a node's peak from the config. `allocator` preloads jemalloc, and reads its settings back from a
real process, because jemalloc ignores a bad one. `process` measures running processes and their node, and `oom`
recognises an out-of-memory error from its text.
"""
