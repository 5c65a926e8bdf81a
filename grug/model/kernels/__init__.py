"""Ways of computing causal attention, one in each file. In each, memory grows with the sequence and not its square.

Each has an `attend` that runs inside `shard_map`. Queries are [batch, sequence, heads, head_dim], as is the result, and
keys and values have kv_heads. `documents` is None or [batch, sequence], and a token sees only those of its own number.
The fused kernels know nothing of padding, which therefore has to follow a row's real tokens.
"""
