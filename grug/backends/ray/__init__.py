"""The Ray backend, and the only code that imports Ray.

The launcher never joins Ray itself. `backend` starts the `driver` as a sidecar process, which opens the
`connection`, reserves nodes in `placement`, and runs each rank's supervisor in an `actor`. `fitting` and `slices`
hold the pure decisions about nodes, and `cluster_state` the queries that feed them. `versions` says which Ray will do.

`grug submit` uses `packaging`, `payload` and `submit` to run the launcher as a Ray job. `grug doctor` uses
`probes` to run its checks on every node.
"""
