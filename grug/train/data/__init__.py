"""From files to batches. A batch depends on the corpus, the seed and the step, so a resume needs no loader state.

`sources` finds the files. Text goes through `documents` and `tokenizer` into parts in the `cache`, and `building`
shares that work among the ranks. `token_files` are read where they are. An `index` joins both kinds into a `corpus`,
and `opening` makes the corpora of a run. `mixture` picks the corpus of each row, and `batches` reads the rows.

`checks` runs before the workers start. Only `batches` imports JAX.
"""
