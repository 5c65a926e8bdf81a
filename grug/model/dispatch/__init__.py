"""Ways of taking tokens to their experts and back, one in each file.

Each has a `dispatch` that runs inside `shard_map`. It takes one device's [tokens, width], their routes and its own
experts' weights, and returns the weighted sum of each token's experts, and how many of the choices it dropped.
"""
