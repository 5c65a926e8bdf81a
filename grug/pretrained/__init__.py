"""A model's folder in Hugging Face's layout: where it is, and what its config.json means for the built-in trainer.

`folders` opens one on a disk or in a bucket (`stores`), on a web server (`web`) or on the `hub`. `families` translates
its config.json into settings. The config loader needs both for `trainer.model.from`, so they sit below it. The weights
are the job of `grug.huggingface`.
"""
