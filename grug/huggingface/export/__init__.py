"""Writes a checkpoint of the built-in trainer as a folder that `transformers` loads. No device or JAX is needed.

`model_config` picks the family and `tokenizer` completes the tokenizer's files. `weights` streams the checkpoint into
shards, and `destination` sees to it that a folder is either whole or plainly unfinished. `exporter` joins them.
"""
