"""Training state that lives in pinned host memory instead of on the device.

An offloaded array is an ordinary JAX array whose sharding has the memory kind `pinned_host`, so it is saved and
restored like any other. `memory` moves arrays between the two memories, `pieces` updates them in place a slice at a
time, and `reference` keeps a frozen copy of a model. None of them knows the built-in model.
"""
