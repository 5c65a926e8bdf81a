"""Checkpoints that other libraries wrote, for `run.init_from`.

The launcher pins one step with `layouts`, which needs neither JAX nor Orbax. Each worker then opens it with `opening`.
Orbax and Levanter both keep zarr arrays in TensorStore, so `from_orbax` and `from_levanter` only say where each array
lies, and `zarr_source` has Orbax read its shards. On object storage the bytes come through `gateway`.
"""
