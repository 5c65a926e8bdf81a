"""The built-in trainer, which is written on `grug.Worker` like any user's trainer.

`loop` is the place to start. `step` holds the state and the jitted step, and `optimizer` the update. Data moves through
`sources` (find the files), `documents` (read them), `tokenizer`, `corpus` (one cached token file on each node) and
`batches`. A batch is a function of the corpus, the seed and the step, so a resume needs no loader state.

The launcher imports `corpus` to check paths before a run, so this file and the data modules up to it import no JAX.
"""
