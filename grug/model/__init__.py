"""The built-in trainer's model: a decoder with a mixture of experts in every layer.

It is plain functions over a dict of arrays, whose shapes and shardings come from `grug.shapes`. `transformer` is the
place to start: it runs the layers inside one `shard_map`, so every other module here is written for a single device.
In `moe`, `routing` picks each token's experts, and a strategy from `dispatch` takes the tokens there and back.
`attention` hands its heads to one of `kernels`.
"""
