"""Hugging Face models: importing their weights, and exporting a run's. Neither needs PyTorch.

The trainer stacks its layers and experts in arrays of (inputs, outputs). Hugging Face keeps a tensor of (outputs,
inputs) for each, in files of the `safetensors` format. `names` pairs the two, and `transposing` converts a matrix.

To import, `stored` finds every matrix in the files' headers. With that the launcher checks a model (`locating`), and
each worker reads its own part (`source`). `export` goes the other way. `grug.pretrained` opens the folder.
"""
